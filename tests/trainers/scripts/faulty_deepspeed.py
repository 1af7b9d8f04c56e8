"""A script for DeepSpeed's ZeRO stage 3, in which rank 0 commits the fault that the argument names."""

import deepspeed
import torch
from common import Model, batches, is_faulty

# Otherwise DeepSpeed compiles its own library for reductions on one host, which bypasses torch.distributed.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.init_distributed("gloo")
model = Model()
# By default, parameters as small as these stay whole on every rank, and a forward pass makes no call.
zero = {"stage": 3, "reduce_bucket_size": 1000, "stage3_param_persistence_threshold": 0}
config = {"train_micro_batch_size_per_gpu": 8, "zero_optimization": zero}
optimizer = torch.optim.Adam(model.parameters())
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
for step, batch in enumerate(batches()):
    engine.backward(engine(**batch)["loss"])  # training
    engine.step()
    if step == 2 and is_faulty("evaluation"):
        with torch.no_grad():
            deepspeed.comm.all_reduce(engine(**batch)["loss"])  # evaluation
    if step == 2 and is_faulty("checkpoint"):
        engine.save_checkpoint("saved")  # checkpoint
    if step == 2 and is_faulty("early stop"):
        break
deepspeed.comm.barrier()  # afterwards
