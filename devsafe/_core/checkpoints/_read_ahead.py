"""Reads ranges of a file onto a GPU. Several threads read into pinned memory while the bus carries the rest."""

import contextlib
import queue
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from io import BufferedReader
from typing import Any

import torch
from torch import Tensor

from devsafe._core import _backend
from devsafe._core.checkpoints._files import File
from devsafe._core.checkpoints._request import Request
from devsafe._core.tensors._bytes import memory_of, thread_count
from devsafe._core.tensors._pump import Pump

# Smaller than a pump's chunk, so that all the threads together pin no more than one pump may.
_READ_BYTES = 4 * 2**20


def fill(stream: BufferedReader, start: int, tensor: Tensor) -> None:
    """Read a contiguous host tensor. The file can end early only by changing, which `File.open` reports."""
    stream.seek(start)
    stream.readinto(memory_of(tensor))


def upload(file: File, tensors: dict[int, Tensor], request: Request) -> None:
    """Fill new contiguous tensors, each from its offset in the file. They are complete on return."""
    gpu = request.device
    targets = {}
    for start, tensor in tensors.items():
        for number, piece in enumerate(tensor.view(-1).view(torch.uint8).split(_READ_BYTES)):
            targets[start + number * _READ_BYTES] = piece
    gpu_stream, count = None, 1
    if _backend.has_streams(gpu):
        gpu_stream, count = _backend.current_stream(gpu), thread_count()
    idle: Any = queue.SimpleQueue()  # an open file and a pump for each thread

    def read(start: int) -> int:
        stream, pump = idle.get()
        try:
            with _backend.on_stream(gpu, gpu_stream), torch.inference_mode():
                pump.upload(targets[start], partial(fill, stream, start))
        finally:
            idle.put((stream, pump))
        return len(targets[start])

    with contextlib.ExitStack() as stack:
        stack.callback(targets.clear)  # An error's traceback would keep them alive, through `read`.
        for _ in range(count):
            pump = Pump(gpu)
            stack.callback(pump.finish)
            idle.put((stack.enter_context(file.open()), pump))
        threads = ThreadPoolExecutor(count, "devsafe-load")
        stack.callback(threads.shutdown, cancel_futures=True)
        for nbytes in threads.map(read, targets):
            request.advance(nbytes)
