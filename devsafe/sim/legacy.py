"""Older CUDA interfaces that torch implements in native code: typed tensor classes and DataParallel's copies."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_TYPES = ("BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short")


class _TensorType(type):
    on_host: Any

    def __call__(cls, *args: Any, device: Any = "cuda") -> Tensor:
        return cls.on_host(*args).to(device)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, Tensor) and value.type() == cls.__name__


def _scatter(
    tensor: Tensor, devices: Sequence[int], sizes: list[int] | None, dim: int, streams: object
) -> list[Tensor]:
    chunks = tensor.split(sizes, dim) if sizes else tensor.chunk(len(devices), dim)
    return [chunk.cuda(index) for chunk, index in zip(chunks, devices, strict=False)]


def _gather(tensors: Sequence[Tensor], dim: int, index: int | None) -> Tensor:
    return torch.cat([tensor.cpu() if index == -1 else tensor.cuda(index) for tensor in tensors], dim)


def _broadcast(tensor: Tensor, devices: Sequence[int]) -> list[Tensor]:
    return [tensor.cuda(index) for index in devices]


def _broadcast_coalesced(
    tensors: Sequence[Tensor], devices: Sequence[int], buffer_size: int
) -> list[list[Tensor]]:
    return [[tensor.cuda(index) for tensor in tensors] for index in devices]


def install() -> None:
    for name in _TYPES:
        on_host = getattr(torch, f"{name}Tensor")
        members = {"on_host": on_host, "dtype": on_host.dtype, "is_cuda": True}
        setattr(torch.cuda, f"{name}Tensor", _TensorType(f"torch.cuda.{name}Tensor", (), members))
    for function in (_scatter, _gather, _broadcast, _broadcast_coalesced):
        setattr(torch._C, function.__name__, function)
    torch.cuda.nccl.is_available = lambda tensors: False
