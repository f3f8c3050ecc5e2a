"""A small regression task, and the weights that plain training on the CPU reaches."""

import torch
from torch import nn

STEPS = 3


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8))


def optimizer_for(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def batch(step, rank=0, ranks=1):
    rows = torch.randn(8, 8, generator=torch.Generator().manual_seed(step))
    return rows.chunk(ranks)[rank]


def loss(model, rows):
    return (model(rows) - rows.sin()).square().mean()


def train(model, optimizer, device, rank=0, ranks=1, backward=torch.Tensor.backward, steps=range(STEPS)):
    for step in steps:
        optimizer.zero_grad()
        backward(loss(model, batch(step, rank, ranks).to(device)))
        optimizer.step()


def assert_trained(state):
    model = network()
    train(model, optimizer_for(model), "cpu")
    torch.testing.assert_close(dict(state), dict(model.state_dict()), check_device=False)
