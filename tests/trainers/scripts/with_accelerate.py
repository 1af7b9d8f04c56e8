"""A training script for accelerate that knows nothing of hangless."""

import torch
from accelerate import Accelerator
from common import Model, report, samples

accelerator, model = Accelerator(cpu=True), Model()
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
model, optimizer, loader = accelerator.prepare(model, optimizer, torch.utils.data.DataLoader(samples(), 8))
for batch in loader:
    optimizer.zero_grad()
    loss = model(**batch)["loss"]
    accelerator.backward(loss)
    optimizer.step()
    accelerator.gather(loss.detach())
report(model)
accelerator.end_training()
