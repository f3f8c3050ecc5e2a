"""Copies tensors bit for bit, in any dtype and strides."""

import contextlib
import ctypes
import functools
import os
import threading

import torch
from torch import Tensor

# Host memory is copied in spans of this size, which several threads can share.
_SPAN = 2**23
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_WRITABLE = 0x200
_view_memory = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)

# A copy on the host: the target's address, the source's, and the number of bytes.
Move = tuple[int, int, int]


def memory_of(tensor: Tensor) -> memoryview:
    """The bytes of a contiguous host tensor. The view does not keep the tensor alive."""
    return _memory_at(tensor.data_ptr(), tensor.nbytes)


@functools.lru_cache(maxsize=64)
def _memory_at(address: int, nbytes: int) -> memoryview:
    # A view is only an address and a length, and making one costs as much as copying a small model.
    return _view_memory(address, nbytes, _WRITABLE)


def is_lazy(tensor: Tensor) -> bool:
    """Whether torch has yet to conjugate or negate what the tensor's memory holds."""
    return tensor.is_conj() or tensor.is_neg()


def is_raw(tensor: Tensor) -> bool:
    """Whether the tensor's memory holds just its values, in order."""
    return tensor.is_contiguous() and not is_lazy(tensor)


def move_memory(moves: list[Move]) -> None:
    """Carry out `moves`. One core cannot fill the memory bus, so threads share those of a large model."""
    spans = iter(
        [
            (to + done, source + done, min(_SPAN, nbytes - done))
            for to, source, nbytes in moves
            for done in range(0, nbytes, _SPAN)
        ]
    )

    def work() -> None:
        for span in spans:
            ctypes.memmove(*span)

    total = sum(nbytes for _, _, nbytes in moves)
    helpers = [threading.Thread(target=work) for _ in range(min(thread_count(), total // _SPAN) - 1)]
    try:
        with contextlib.suppress(RuntimeError):  # No thread can start while Python exits.
            for helper in helpers:
                helper.start()
        work()
        _join(helpers)
    except BaseException:
        # Nothing may write after the caller has given the memory away.
        list(spans)
        _join(helpers)
        raise


def _join(threads: list[threading.Thread]) -> None:
    for thread in threads:
        if thread.is_alive():
            thread.join()


def thread_count() -> int:
    """How many threads copy at once. Launchers set torch's count to 1, whatever the machine has."""
    cores = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    return min(cores, 8)


def copy_into(to: Tensor, source: Tensor, non_blocking: bool = False) -> None:
    if to.dtype != source.dtype or is_lazy(to) or is_lazy(source):
        to.copy_(source, non_blocking=non_blocking)
    elif to.is_cpu and source.is_cpu and to.is_contiguous() and source.is_contiguous():
        move_memory([(to.data_ptr(), source.data_ptr(), to.nbytes)])
    else:
        bits(to).copy_(bits(source), non_blocking=non_blocking)


def unexpanded(tensor: Tensor, like: Tensor) -> Tensor:
    """One slice along each dimension in which `like` repeats its memory."""
    for dim, stride in enumerate(like.stride()):
        if stride == 0 and like.shape[dim] > 1:
            tensor = tensor.narrow(dim, 0, 1)
    return tensor


def bits(tensor: Tensor) -> Tensor:
    """As integers, since some dtypes have no kernels and NaN has many spellings."""
    return tensor.view(_INTEGERS.get(tensor.itemsize, tensor.dtype))


def bytes_of(tensor: Tensor) -> Tensor:
    """The values in row-major order, as one row of uint8 on the same device. It is a view where it can be."""
    dense = bits(tensor.detach().resolve_conj().resolve_neg()).contiguous()
    # A dimension of length 1 may have any stride, and `view` would refuse that.
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8)
