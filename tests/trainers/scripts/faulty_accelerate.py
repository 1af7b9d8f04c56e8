"""A script for accelerate, in which rank 0 commits the fault that the argument names."""

import torch
from accelerate import Accelerator
from common import Model, batches, is_faulty

accelerator, model = Accelerator(cpu=True), Model()
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.05))
for step, batch in enumerate(batches()):
    loss = model(**batch)["loss"]
    accelerator.backward(loss)  # training
    optimizer.step()
    if step == 2 and is_faulty("evaluation"):
        accelerator.gather_for_metrics(loss.detach())  # evaluation
    if step == 2 and is_faulty("checkpoint"):
        accelerator.wait_for_everyone()  # checkpoint
        accelerator.save_state("saved")
    if step == 2 and is_faulty("early stop"):
        break
accelerator.gather(loss.detach())  # afterwards
