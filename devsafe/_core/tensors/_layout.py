"""Where tensors lie in a buffer of bytes, and which of them are one."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from devsafe._core._backend import is_tiled

# Enough for every dtype, for vector instructions, and for MPS, which refuses an offset that 4 does not divide.
ALIGNMENT = 64

# A part of a tensor: the start and the length along each dimension.
Box = tuple[tuple[int, int], ...]


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


class Extent(NamedTuple):
    """One tensor's place in a buffer."""

    dtype: torch.dtype
    shape: torch.Size
    stride: tuple[int, ...]  # in elements
    start: int  # in bytes

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize

    @property
    def is_contiguous(self) -> bool:
        return torch.empty_strided(self.shape, self.stride, device="meta").is_contiguous()

    def view(self, buffer: Tensor) -> Tensor:
        """The tensor in the uint8 `buffer`."""
        size = self.dtype.itemsize
        elements = buffer[self.start : len(buffer) // size * size].view(self.dtype)
        return elements.as_strided(self.shape, self.stride)

    def part(self, box: Box | None) -> "Extent":
        """The place of a shard of this tensor. None stands for all of it."""
        if box is None:
            return self
        shape = torch.Size(length for _, length in box)
        if not shape.numel():
            return self._replace(shape=shape)
        skipped = sum(start * step for (start, _), step in zip(box, self.stride, strict=True))
        return self._replace(shape=shape, start=self.start + skipped * self.dtype.itemsize)


class Layout:
    """Hands out places in a buffer, one after another. `nbytes` is how much of it they need so far."""

    def __init__(self, nbytes: int = 0) -> None:
        self.nbytes = nbytes

    def add(self, dtype: torch.dtype, shape: torch.Size, stride: tuple[int, ...] | None = None) -> Extent:
        """`stride` must leave no gaps. By default it is that of a contiguous tensor."""
        extent = Extent(dtype, shape, stride or row_major(shape), aligned(self.nbytes))
        self.nbytes = extent.start + extent.nbytes
        return extent


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return torch.empty(shape, device="meta").stride()


def dense_stride(tensor: Tensor) -> tuple[int, ...]:
    """The strides that `.to` gives a copy of `tensor`."""
    if tensor.is_contiguous():
        return tensor.stride()
    return torch.empty_like(tensor, device="meta").stride()


def in_order_of(like: Tensor, tensor: Tensor) -> Tensor:
    """`tensor`, with its dimensions in the order in which `like` has them in memory."""
    if like.is_contiguous():
        return tensor
    return tensor.permute(sorted(range(like.dim()), key=like.stride, reverse=True))


def is_strided(tensor: Tensor) -> bool:
    """Whether it is neither sparse, nested nor quantized."""
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor is no more than a dtype, a shape and strided memory."""
    return type(tensor) in (Tensor, torch.nn.Parameter) and is_strided(tensor) and not is_tiled(tensor)


def require_float(dtype: object) -> None:
    """Check a user's `dtype=`."""
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(
            f"dtype casts floats only, so it must be a floating-point type such as torch.bfloat16, not {dtype!r}."
        )


def sent_dtype(tensor: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    """The dtype that `tensor` gets under a user's `dtype=`."""
    if dtype is not None and tensor.is_floating_point():
        return dtype
    return tensor.dtype


def identity(tensor: Tensor) -> Hashable:
    """Equal for tied tensors, even if they are different objects. It holds for as long as both live."""
    # Empty tensors have no memory to tell them apart by, and may grow later.
    if not tensor.numel():
        return id(tensor)
    view = (tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg())
    return tensor.device, tensor.data_ptr(), view


def tied_groups(tensors: Sequence[Tensor]) -> list[list[int]]:
    """The positions of each distinct tensor."""
    groups = defaultdict(list)
    for index, tensor in enumerate(tensors):
        groups[identity(tensor)].append(index)
    return list(groups.values())
