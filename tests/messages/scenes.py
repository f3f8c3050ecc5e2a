"""The names that the calls in wording.txt can use."""

# ruff: noqa: F401
import argparse
import contextlib
import os
import pickle
import shlex
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from safetensors.torch import save_file
from torch import nn, ones

import devsafe
from devsafe import (
    WeightPublisher,
    WeightSubscriber,
    check_device,
    explain_device,
    load,
    move,
    move_async,
    share,
)
from devsafe._tools import cli
from devsafe.sanitizer import sanitize
from tests.checkpoints import INDEX, write_distributed, write_shards

_open = contextlib.ExitStack()


@contextlib.contextmanager
def staged():
    """One case has its own shared memory and variables, and what it opens is closed."""
    os.mkdir("shm")
    with mock.patch.dict(os.environ, DEVSAFE_SHM_DIR=os.path.abspath("shm")), _open:
        yield


def publisher(source=None, **options):
    if source is None:
        source = {"w": ones(2)}
    return _open.enter_context(WeightPublisher(source, name="policy", **options))


def subscriber(target=None, **options):
    return _open.enter_context(WeightSubscriber("policy", target, **options))


def place(backend="cuda", ray_ids=None, **env):
    return explain_device(env=env, backend=backend, physical_count=4, ray_ids=ray_ids)


def write(name, text):
    Path(name).write_text(text)
    return name


def shards():
    return write_shards(Path(), {"embed.weight": ones(2), "head.weight": ones(2)}, count=2)[1]


def freed():
    tensor = ones(2)
    tensor.untyped_storage().resize_(0)
    return tensor


class Stateful(nn.Linear):
    def __init__(self, state):
        super().__init__(2, 2)
        self.state = state

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


def command(line):
    """Runs `devsafe LINE`, and prints its last line: argparse's usage text differs between Pythons."""
    with open("said", "w+") as said:
        with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
            try:
                status = cli.main(shlex.split(line))
            except SystemExit as error:
                status = error.code
        said.seek(0)
        print(f"{said.read().splitlines()[-1]} [exit status {status}]")
