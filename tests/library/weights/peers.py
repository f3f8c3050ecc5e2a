"""A model in which a mix of versions shows, and processes that publish it or follow it."""

import contextlib
import os
import sys
import time

import pytest
import torch
from torch import nn

from devsafe import WeightPublisher, WeightSubscriber
from tests.processes import CONTEXT, PRELOADED

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals, fork or limits")


def sync(source, target, *, dtype=None, copy=True):
    with WeightPublisher(source, dtype=dtype) as publisher:
        subscriber = WeightSubscriber(publisher.name, target, copy=copy)
        assert publisher.publish() == subscriber.pull() == 1
        subscriber.verify()


def step(publisher, model):
    """Publish a version that is filled with its own number."""
    fill(model, model.step + 1)
    assert publisher.publish() == model.step


class Counted(nn.Module):
    """Has every kind of state: large and small parameters, a tie, an integer buffer and extra state."""

    def __init__(self, width=300, depth=4):
        super().__init__()
        self.embed, self.head = nn.Embedding(width, width), nn.Linear(width, width)
        self.head.weight = self.embed.weight
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(depth))
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        fill(self, 0)

    def get_extra_state(self):
        return {"step": self.step}

    def set_extra_state(self, state):
        self.step = state["step"]


def fill(model, number):
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.detach().fill_(number)
    model.step = number


def held(model):
    """The one number that fills the model."""
    values = {model.step}
    for tensor in (*model.parameters(), *model.buffers()):
        values.update(bound.item() for bound in tensor.detach().aminmax())
    assert len(values) == 1, f"torn between {sorted(values)}"
    return model.step


def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.002)


def is_emptied(folder):
    """While its files may still be in use, which on Windows keeps them there. test_systems.py covers that."""
    return sys.platform == "win32" or not os.listdir(folder)


def slots(folder):
    return [file for file in os.listdir(folder) if "." in file]


CONTEXT.set_forkserver_preload([*PRELOADED, __name__, "torch.distributed.tensor", "torch._dynamo"])


def _enter(folder, function, *arguments):
    os.environ["DEVSAFE_SHM_DIR"] = folder
    torch.set_num_threads(1)
    function(*arguments)


def start(function, *arguments):
    process = CONTEXT.Process(target=_enter, args=(os.environ["DEVSAFE_SHM_DIR"], function, *arguments))
    process.start()
    return process


@contextlib.contextmanager
def child(function, *arguments):
    """Run `function(pipe, *arguments)` in another process. Gives the process and the pipe's other end."""
    ours, theirs = CONTEXT.Pipe()
    process = start(function, theirs, *arguments)
    theirs.close()
    try:
        yield process, ours
    finally:
        process.kill()
        process.join()
        ours.close()


def receive(pipe):
    assert pipe.poll(60), "the other process is silent"
    return pipe.recv()
