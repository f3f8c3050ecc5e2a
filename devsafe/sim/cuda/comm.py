"""Collectives between the GPUs of one process: the native calls of `torch.cuda.comm` and `torch.cuda.nccl`."""

import functools
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from devsafe.sim.model.identity import NCCL_VERSION
from devsafe.sim.patching import refusal

Tensors = Sequence[Tensor]
Streams = Sequence[Any] | None
_REDUCTIONS = (torch.add, torch.mul, torch.maximum, torch.minimum)  # by ncclRedOp_t


def calls() -> dict[str, Any]:
    major, minor, patch = NCCL_VERSION
    functions = [
        _scatter,
        _scatter_out,
        _gather,
        _gather_out,
        _broadcast,
        _broadcast_out,
        _broadcast_coalesced,
    ]
    functions += [_nccl_reduce, _nccl_all_reduce, _nccl_broadcast, _nccl_all_gather, _nccl_reduce_scatter]
    return {function.__name__: function for function in functions} | {
        "_nccl_version": lambda: major << 32 | minor << 16 | patch,
        "_nccl_version_suffix": lambda: b"",
        "_nccl_unique_id": lambda: os.urandom(128),
        "_nccl_init_rank": refusal("A raw NCCL communicator", 'Use torch.distributed with "nccl"'),
    }


def _scatter(
    tensor: Tensor, devices: Sequence[int], sizes: list[int] | None, dim: int, streams: Streams
) -> list[Tensor]:
    if sizes and len(sizes) != len(devices):
        raise RuntimeError("Expected devices and chunk_sizes to be of same length")
    chunks = tensor.split(list(sizes), dim) if sizes else tensor.chunk(len(devices), dim)
    placed = []
    for position, chunk in enumerate(chunks):
        with torch.cuda.stream(streams[position] if streams else None):
            placed.append(chunk.cuda(devices[position], non_blocking=True))
    return placed


def _scatter_out(tensor: Tensor, outputs: Tensors, dim: int, streams: Streams) -> list[Tensor]:
    chunks = tensor.split([output.size(dim) for output in outputs], dim)
    for position, chunk in enumerate(chunks):
        with torch.cuda.stream(streams[position] if streams else None):
            outputs[position].copy_(chunk, non_blocking=True)
    return list(outputs)


def _gather(tensors: Tensors, dim: int, index: int | None) -> Tensor:
    return torch.cat([tensor.cpu() if index == -1 else tensor.cuda(index) for tensor in tensors], dim)


def _gather_out(tensors: Tensors, output: Tensor, dim: int) -> Tensor:
    for part, tensor in zip(
        output.split([tensor.size(dim) for tensor in tensors], dim), tensors, strict=True
    ):
        part.copy_(tensor)
    return output


def _broadcast(tensor: Tensor, devices: Sequence[int]) -> list[Tensor]:
    return [tensor.cuda(index) for index in devices]


def _broadcast_out(tensor: Tensor, outputs: Tensors) -> list[Tensor]:
    return [output.copy_(tensor) for output in outputs]


def _broadcast_coalesced(tensors: Tensors, devices: Sequence[int], buffer_size: int) -> list[list[Tensor]]:
    return [[tensor.cuda(index) for tensor in tensors] for index in devices]


def _check(inputs: Tensors) -> None:
    if not all(tensor.is_cuda and tensor.is_contiguous() for tensor in inputs):
        raise RuntimeError("input and output elements have to be contiguous cuda dense Tensors")
    if len({tensor.device for tensor in inputs}) != len(inputs):
        raise RuntimeError("inputs must be on unique devices")
    if len({tensor.numel() for tensor in inputs}) != 1:
        raise RuntimeError("all inputs must have the same number of elements")


def _collected(inputs: Tensors) -> list[Tensor]:
    _check(inputs)
    return [tensor.detach().flatten().to(inputs[0].device, copy=True) for tensor in inputs]


def _deliver(values: Tensor, outputs: Tensors) -> None:
    for output in outputs:
        output.detach().copy_(values.view(output.shape))


def _reduced(inputs: Tensors, op: int) -> Tensor:
    return functools.reduce(_REDUCTIONS[op], _collected(inputs))


def _nccl_reduce(inputs: Tensors, output: Tensor, root: int, op: int, *streams_and_comms: object) -> None:
    _deliver(_reduced(inputs, op), [output])


def _nccl_all_reduce(inputs: Tensors, outputs: Tensors, op: int, *streams_and_comms: object) -> None:
    _deliver(_reduced(inputs, op), outputs)


def _nccl_broadcast(inputs: Tensors, root: int, *streams_and_comms: object) -> None:
    _deliver(_collected(inputs)[root], inputs)


def _nccl_all_gather(inputs: Tensors, outputs: Tensors, *streams_and_comms: object) -> None:
    _deliver(torch.cat(_collected(inputs)), outputs)


def _nccl_reduce_scatter(inputs: Tensors, outputs: Tensors, op: int, *streams_and_comms: object) -> None:
    for part, output in zip(_reduced(inputs, op).chunk(len(outputs)), outputs, strict=True):
        _deliver(part, [output])
