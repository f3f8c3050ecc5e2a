"""Turns lists of numbers and NumPy arrays into tensors, with one dtype for the samples of a column.

A column is the places whose paths differ only in list positions, such as rows[0].ids and rows[1].ids.
"""

from itertools import islice
from typing import Any

import torch
from torch import Tensor

from devsafe._core._backend import lacks
from devsafe._core._errors import DevsafeError
from devsafe._core.batches._patterns import Hidden, Index
from devsafe._core.batches._walk import Place, Walk, path, way_back


def make_tensors(walk: Walk, device: torch.device, dtype: torch.dtype | None) -> None:
    """Put a tensor in each place of `walk.numbers`."""
    if not walk.numbers:
        return
    samples = {place: _read(place, dtype) for place in walk.numbers} | walk.places()
    widest: dict[object, Tensor] = {}  # the sample that sets the dtype, for each column and for each name
    for (node, position), sample in samples.items():
        if node.tensorize.enter(node.parts.key(position)).matched:
            for group in _groups((node, position)):
                widest[group] = max(widest.get(group, sample), sample, key=_width)
    made: dict[object, Tensor] = {}  # by the id of the numbers, and the dtype
    for place in walk.numbers:
        node, position = place
        numbers = node.values[position]
        # The column decides. If all its samples are empty, the other entries of that name do.
        sample = max(map(widest.__getitem__, _groups(place)), key=lambda sample: sample.numel() > 0)
        tensor = _widened(samples[place], numbers, sample.dtype)
        if dtype is None and lacks(device, tensor.dtype):
            # NumPy's floats are doubles by default. They get the dtype that a list of them would.
            tensor = tensor.to(torch.complex64 if tensor.is_complex() else torch.float32)
        tensor = made.setdefault((id(numbers), tensor.dtype), tensor)  # A list that appears twice stays one.
        node.values[position] = tensor
        node.tensors.append(position)
        node.leaving.append(position)
        walk.found.append(tensor)


def _groups(place: Place) -> tuple[object, object]:
    """The place's column, and its name: the last key on its path that is a string."""
    # All positions of a list count as one key. A tuple may be a row, such as (ids, rewards), so its do not.
    column = tuple(
        Index if type(key) is Index and node.kind.base is not tuple else key
        for node, key in islice(way_back(place), 32)
    )
    return column, next((key for key in column if isinstance(key, str) and type(key) is not Hidden), None)


def _width(x: Tensor) -> tuple[int, ...]:
    """Orders samples: empty ones, then bools, integers, floats and complex numbers, each by size."""
    return x.numel() > 0, x.is_complex(), x.is_floating_point(), x.dtype != torch.bool, x.itemsize


def _widened(tensor: Tensor, numbers: Any, dtype: torch.dtype) -> Tensor:
    """`tensor` in its column's `dtype`, where `numbers` did not state a dtype of their own."""
    # [0, 0] beside [0.5] stands for floats, unless that would round it.
    is_narrower = type(numbers) in (list, tuple) and not torch.can_cast(dtype, tensor.dtype)
    if not tensor.numel() or (is_narrower and tensor.to(dtype).tolist() == tensor.tolist()):
        return tensor.to(dtype)
    return tensor


def _read(place: Place, dtype: torch.dtype | None) -> Tensor:
    node, position = place
    numbers = node.values[position]
    try:
        if type(numbers) not in (list, tuple):
            return torch.from_numpy(numbers.astype(numbers.dtype.newbyteorder("="), order="C"))
        tensor = torch.tensor(numbers, device="cpu")
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise DevsafeError(
            f"Cannot turn {path(place)} into a tensor: {error}. Take it out of tensorize=."
        ) from error
    if dtype == torch.float64 and tensor.is_floating_point():
        # Python floats are doubles, and the default dtype has rounded them.
        return torch.tensor(numbers, dtype=dtype, device="cpu")
    return tensor
