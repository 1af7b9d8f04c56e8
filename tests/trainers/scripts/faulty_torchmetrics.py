"""A script with torchmetrics, in which rank 0 commits the fault that the argument names."""

import torch
import torch.distributed as dist
import torchmetrics
from common import Model, batches, is_faulty

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(Model())
metric = torchmetrics.MeanMetric()
for step, batch in enumerate(batches()):
    loss = model(**batch)["loss"]
    loss.backward()  # training
    metric.update(loss.detach())
    if step == 2 and is_faulty("evaluation"):
        metric.compute()  # evaluation
    if step == 2 and is_faulty("checkpoint"):
        with metric.sync_context():  # checkpoint
            torch.save(metric.state_dict(), "saved")
    if step == 2 and is_faulty("early stop"):
        break
metric.compute()  # afterwards
