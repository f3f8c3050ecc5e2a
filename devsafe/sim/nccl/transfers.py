"""One call on its way: its inputs taken from the GPU, carried by gloo, and its results not yet landed."""

import functools
import os
import sys
import sysconfig
import threading
import time
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import typing_extensions
from torch import Tensor

from devsafe.sim.model.timeline import Stream
from devsafe.sim.nccl.calls import Call
from devsafe.sim.runtime.copies import copy_on, on_host

# An asynchronous call reads its input when it is waited for. Should that never be, the other ranks still get it.
_READ_AFTER_SECONDS = 0.5


@dataclass
class Header:
    """What a rank tells the others before any data moves. NCCL checks none of it."""

    name: str
    text: str  # the call and its line, for messages
    card: str
    sends: list[int]  # bytes, by rank
    receives: list[int]


class Transfer:
    """It holds host views only, so that the GPU's memory is the program's to free."""

    def __init__(self, call: Call, stream: Stream, tick: int, card: str, size: int) -> None:
        self.stream, self.tick = stream, tick
        self.done = False
        self.serial = 0  # its place in its lane, from 1
        self.header = Header(
            call.name,
            f"{call.name}{_sizes(call)} at {_callers_line()}",
            card,
            [call.sends[rank].nbytes if rank in call.sends else 0 for rank in range(size)],
            [call.receives[rank].nbytes if rank in call.receives else 0 for rank in range(size)],
        )
        views = functools.cache(on_host)  # a tensor that goes to every rank is read once
        self.call = Call(
            call.name,
            {rank: views(tensor) for rank, tensor in call.sends.items()},
            {rank: views(tensor) for rank, tensor in call.receives.items()},
            [views(tensor) for tensor in call.terms],
            None if call.result is None else views(call.result),
            call.offset,
            call.reduction,
            call.factor,
        )
        self._results: list[Tensor] = []  # one for each of the call's outputs
        self._taken: dict[Tensor, Tensor] = {}
        self._taking = threading.Lock()
        self._was_read = threading.Event()
        self._read_by = time.monotonic() + _READ_AFTER_SECONDS

    def read_inputs(self) -> None:
        with self._taking:
            if self._was_read.is_set():
                return
            for tensor in set(self.call.inputs):
                self._taken[tensor] = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
                copy_on(self.stream, self._taken[tensor], tensor, tick=self.tick, final=True)
            self._was_read.set()

    def await_inputs(self) -> None:
        if self.call.inputs:
            self._was_read.wait(self._read_by - time.monotonic())
        self.read_inputs()

    def land(self, output: int) -> None:
        copy_on(self.stream, self.call.outputs[output], self._results[output], tick=self.tick)

    def carry(self, gloo: Any) -> None:
        """Move the data. Every rank of `gloo` is doing the same."""
        self._results = self._reduce(gloo) if self.call.terms else self._exchange(gloo)
        self._taken = {}

    def _exchange(self, gloo: Any) -> list[Tensor]:
        sent = {rank: self._taken[tensor] for rank, tensor in self.call.sends.items()}
        received = {rank: torch.empty(to.shape, dtype=to.dtype) for rank, to in self.call.receives.items()}
        if gloo.rank() in received:
            _bytes(received[gloo.rank()]).copy_(_bytes(sent[gloo.rank()]))
        under_way = [
            move([_bytes(tensor)], rank, 0)
            for move, tensors in ((gloo.recv, received), (gloo.send, sent))
            for rank, tensor in tensors.items()
            if rank != gloo.rank() and tensor.numel()
        ]
        for work in under_way:
            work.wait()
        return list(received.values())

    def _reduce(self, gloo: Any) -> list[Tensor]:
        call = self.call
        whole = torch.cat([self._taken[term].flatten() for term in call.terms])
        dtype, operation = whole.dtype, call.reduction
        if dtype == torch.bool and operation == "SUM":
            operation = "MAX"
        if dtype.is_floating_point and dtype.itemsize == 1:
            whole = whole.float()
        if dtype in (torch.uint32, torch.uint64):
            whole = whole.long()
        if operation == "PREMUL_SUM":
            whole *= call.factor
        carried = "SUM" if operation in ("AVG", "PREMUL_SUM") else operation
        gloo.allreduce(whole, getattr(dist.ReduceOp, carried)).wait()
        if operation == "AVG":
            whole.div_(
                gloo.size(), rounding_mode=None if dtype.is_floating_point or dtype.is_complex else "trunc"
            )
        return [whole.narrow(0, call.offset, output.numel()).to(dtype) for output in call.outputs]


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)


def _sizes(call: Call) -> str:
    if call.terms:
        return ""  # its name has them
    parts = []
    for verb, tensors in (("sending", call.sends), ("receiving", call.receives)):
        if tensors:
            counts = [tensor.numel() for tensor in tensors.values()]
            shown = counts[0] if len(set(counts)) == 1 else counts
            parts.append(f"{verb} {shown} x {next(iter(tensors.values())).dtype}")
    return f" ({', '.join(parts)})" if parts else ""


@functools.cache
def _is_plumbing(file: str) -> bool:
    devsafe = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    if file.startswith((os.path.join(devsafe, ""), os.path.join(os.path.dirname(torch.__file__), ""))):
        return True
    # torch's decorators come from these.
    return os.path.dirname(file) == sysconfig.get_path("stdlib") or file == typing_extensions.__file__


def _callers_line() -> str:
    frame = sys._getframe()
    while frame.f_back and _is_plumbing(frame.f_code.co_filename):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
