"""Reads ranges of a file onto a card. Several threads read into pinned memory while the bus carries the rest."""

import contextlib
import io
import queue
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from devsafe._core import _backend
from devsafe._core._errors import CheckpointError
from devsafe._core.checkpoints._files import FETCH_AGAIN
from devsafe._core.tensors._bytes import memory_of, thread_count
from devsafe._core.tensors._pump import Pump, pieces

# Smaller than a pump's chunk, so that all the threads together pin no more than one pump may.
_READ_BYTES = 4 * 2**20


class _Read(NamedTuple):
    """Adjacent bytes of the file, for part of a large tensor or for several small ones."""

    start: int
    targets: list[Tensor]  # flat uint8 views
    sizes: list[int]


def read_into(path: Path, tensors: dict[int, Tensor], advance: Callable[[int], None] | None) -> None:
    """Fill new contiguous tensors on one card, each from its offset in the file. They are complete on return."""
    reads = list(_plan(tensors))
    if not reads:
        return
    card, stream, count = reads[0].targets[0].device, None, 1
    if _backend.has_streams(card):
        stream, count = _backend.current_stream(card), min(thread_count(), len(reads))
    idle: queue.SimpleQueue[tuple[io.FileIO, Pump]] = queue.SimpleQueue()
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            pump = Pump(card)
            stack.callback(pump.finish)
            idle.put((stack.enter_context(io.FileIO(path)), pump))
        threads = ThreadPoolExecutor(count, "devsafe-load")
        stack.callback(threads.shutdown, cancel_futures=True)
        for sizes in threads.map(partial(_carry_out, idle, stream), reads):
            if advance:
                for nbytes in sizes:
                    advance(nbytes)


def _plan(tensors: dict[int, Tensor]) -> Iterator[_Read]:
    read, end = _Read(0, [], []), 0
    for start, tensor in tensors.items():
        whole = tensor.view(-1).view(torch.uint8)
        for target in pieces(whole, _READ_BYTES):
            if start != end or start + len(target) - read.start > _READ_BYTES:
                if read.targets:
                    yield read
                read = _Read(start, [], [])
            read.targets.append(target)
            read.sizes.append(len(target))
            start = end = start + len(target)
    if read.targets:
        yield read


def _carry_out(idle: Any, stream: Any, read: _Read) -> list[int]:
    file, pump = idle.get()
    try:
        with _backend.on_stream(pump.card, stream), torch.inference_mode():
            fill = partial(_fill, file, read.start)
            if len(read.targets) == 1:
                pump.upload(read.targets[0], fill)
            else:
                bundle = torch.empty(sum(read.sizes), dtype=torch.uint8, device=pump.card)
                pump.upload(bundle, fill)
                torch.split_with_sizes_copy(bundle, read.sizes, out=read.targets)
    finally:
        idle.put((file, pump))
    return read.sizes


def _fill(file: io.FileIO, start: int, stage: Tensor) -> None:
    file.seek(start)
    left = memory_of(stage)
    while left:
        count = file.readinto(left)
        if not count:
            raise CheckpointError(f"{file.name} was truncated while it was being read. {FETCH_AGAIN}")
        left = left[count:]
