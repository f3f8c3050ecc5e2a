"""Turns lists of numbers and NumPy arrays into tensors, with one dtype for the samples of a column.

A column is the places whose paths differ only in list positions, such as rows[0].ids and rows[1].ids.
"""

from collections import defaultdict
from typing import Any, NamedTuple

import torch

from devsafe._core._backend import lacks
from devsafe._core._errors import DevsafeError
from devsafe._core.batches._patterns import Hidden, Index
from devsafe._core.batches._walk import Node, Walk


class _Label(NamedTuple):
    """The two groups that a place belongs to."""

    column: object  # a token that is the same for all its places
    name: str | None  # the last key on its path that is a string


class _Labels:
    """Gives the label of any place in a batch."""

    def __init__(self, walk: Walk) -> None:
        self._columns: dict[tuple[object, Any], object] = defaultdict(object)  # by outer column and key
        self._of_nodes = {walk.root: _Label(None, None)}
        for node, (parent, position) in walk.routes.items():
            self._of_nodes[node] = self.at(parent, position)

    def at(self, node: Node, position: int) -> _Label:
        column, name = self._of_nodes[node]
        key = node.parts.key(position)
        if isinstance(key, str) and not isinstance(key, Hidden):
            name = key
        # All positions of a list count as one key. A tuple may be a row, such as (ids, rewards), so its do not.
        if isinstance(key, Index) and node.kind.base is not tuple:
            key = Index
        return _Label(self._columns[column, key], name)


def make_tensors(walk: Walk, device: torch.device, dtype: torch.dtype | None) -> set[int]:
    """Put a tensor in each place of `walk.numbers`, and return their ids."""
    if not walk.numbers:
        return set()
    labels = _Labels(walk)
    read = [(node, position, _read(walk, node, position, dtype)) for node, position in walk.numbers]
    widest = _widest_samples([*walk.places(), *read], labels)
    made: dict[tuple[int, torch.dtype], torch.Tensor] = {}  # by the id of the numbers, and the dtype
    for node, position, tensor in read:
        numbers = node.parts.values[position]
        label = labels.at(node, position)
        sample = widest[label.column]
        if not sample.numel() and widest[label.name].numel():
            sample = widest[label.name]
        tensor = _widened(tensor, numbers, sample.dtype)
        if dtype is None and lacks(device, tensor.dtype):
            # NumPy's floats are doubles by default. They get the dtype that a list of them would.
            tensor = tensor.to(torch.complex64 if tensor.is_complex() else torch.float32)
        tensor = made.setdefault((id(numbers), tensor.dtype), tensor)  # A list that appears twice stays one.
        node.parts.values[position] = tensor
        node.tensors.append(position)
        walk.found.append(tensor)
    return set(map(id, made.values()))


def _widest_samples(
    places: list[tuple[Node, int, torch.Tensor]], labels: _Labels
) -> dict[object, torch.Tensor]:
    """The sample that sets the dtype, for each column and for each name."""
    widest: dict[object, torch.Tensor] = {}
    for node, position, tensor in places:
        if node.tensorize.enter(node.parts.key(position)).matched:
            for group in labels.at(node, position):
                if group not in widest or _width(tensor) > _width(widest[group]):
                    widest[group] = tensor
    return widest


def _width(x: torch.Tensor) -> tuple[int, ...]:
    """Orders samples: empty ones, then bools, integers, floats and complex numbers, each by size."""
    return x.numel() > 0, x.is_complex(), x.is_floating_point(), x.dtype != torch.bool, x.itemsize


def _widened(tensor: torch.Tensor, numbers: Any, dtype: torch.dtype) -> torch.Tensor:
    """`tensor` in its column's `dtype`, where `numbers` did not state a dtype of their own."""
    if not tensor.numel():
        return tensor.to(dtype)
    if isinstance(numbers, list | tuple) and not torch.can_cast(dtype, tensor.dtype):
        # [0, 0] beside [0.5] stands for floats, unless that would round it.
        wider = tensor.to(dtype)
        if wider.tolist() == tensor.tolist():
            return wider
    return tensor


def _read(walk: Walk, node: Node, position: int, dtype: torch.dtype | None) -> torch.Tensor:
    numbers = node.parts.values[position]
    try:
        if not isinstance(numbers, list | tuple):
            return torch.from_numpy(numbers.astype(numbers.dtype.newbyteorder("="), order="C"))
        tensor = torch.tensor(numbers, device="cpu")
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        message = f"Cannot turn {walk.path(node, position)} into a tensor: {error}."
        raise DevsafeError(f"{message} Take it out of tensorize=.") from error
    if dtype == torch.float64 and tensor.is_floating_point():
        # Python floats are doubles, and the default dtype has rounded them.
        return torch.tensor(numbers, dtype=dtype, device="cpu")
    return tensor
