"""What the programs that test sharded weights share. Each of them runs as several ranks."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor


def join(nodes=1, backend="gloo"):
    """Start the process group. Ranks are dealt over `nodes` shared-memory folders, as over machines."""
    dist.init_process_group(backend)
    node = dist.get_rank() * nodes // dist.get_world_size()
    use_folder(f"node{node}")
    return dist.get_rank()


def use_folder(name):
    os.makedirs(name, exist_ok=True)
    os.environ["DEVSAFE_SHM_DIR"] = os.path.abspath(name)


class Awkward(nn.Module):
    """Has a tie, rows that divide unevenly or not at all, a buffer and extra state."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(11, 8)
        self.up, self.down = nn.Linear(8, 12), nn.Linear(12, 8)
        self.value = nn.Linear(8, 1)
        self.head = nn.Linear(8, 11, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("count", torch.tensor(seed))
        self.note = seed

    def forward(self, tokens):
        hidden = self.down(self.up(self.embed(tokens)).relu())
        return self.head(hidden).square().mean() + self.value(hidden).mean()

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


def gathered(model, dtype=None):
    """The model's state by torch's own collectives, on the host."""
    state = {}
    for name, value in model.state_dict().items():
        if isinstance(value, DTensor):
            value = value.to(value.device_mesh.device_type).full_tensor()
        if isinstance(value, torch.Tensor):
            value = value.to("cpu", dtype if value.is_floating_point() else None, copy=True)
        state[name] = value
    return state


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def train(model, device="cpu"):
    model(torch.arange(11, device=device)).backward()
    torch.optim.SGD(model.parameters(), 0.1, foreach=False).step()
    model.zero_grad()
