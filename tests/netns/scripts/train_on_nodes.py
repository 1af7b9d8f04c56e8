"""Trains one model with DDP on hangless and again on Gloo, and prints both results."""

import json
import socket
import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def train(group):
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(16, 256), torch.nn.Tanh(), torch.nn.Linear(256, 1))
    model = DistributedDataParallel(layers, process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    torch.manual_seed(1 + dist.get_rank())
    for _ in range(10):
        batch = torch.randn(32, 16)
        optimizer.zero_grad()
        (model(batch) - batch.sum(1, keepdim=True)).square().mean().backward()
        optimizer.step()
    return layers[-1].weight.flatten()[:32].tolist()


dist.init_process_group("hangless")
result = {"host": socket.gethostname(), "ours": train(None), "gloo": train(dist.new_group(backend="gloo"))}
sys.stdout.write(json.dumps(result) + "\n")
dist.destroy_process_group()
