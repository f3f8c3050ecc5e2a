"""Which part of a DTensor this rank holds. Nothing here communicates."""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from devsafe._core import _torch_private
from devsafe._core._errors import DevsafeError
from devsafe._core.tensors._layout import Box


def is_sharded(tensor: Tensor) -> bool:
    # Importing it would take a second, and a program that has a DTensor has done so already.
    module = sys.modules.get("torch.distributed.tensor")
    return isinstance(tensor, getattr(module, "DTensor", ()))


class Sharding(NamedTuple):
    """What a DTensor says about itself, without its memory."""

    shape: torch.Size
    local_shape: torch.Size
    mesh: Any
    placements: tuple[Any, ...]

    @classmethod
    def of(cls, tensor: Any) -> "Sharding":
        local = _torch_private.local_tensor(tensor)
        return cls(tensor.shape, local.shape, tensor.device_mesh, tensor.placements)

    def box(self, name: str) -> Box:
        """This rank's part of the whole tensor, which errors call `name`."""
        coordinate = self.mesh.get_coordinate()
        if coordinate is None:
            raise self._refusal(name, "this rank is not in its mesh")
        if any(placement.is_partial() for placement in self.placements):
            raise self._refusal(name, "its shards have yet to be summed")
        box = []
        for dim, length in enumerate(self.shape):
            start = 0
            for mesh_dim in self._cuts(dim, name):
                # As torch.chunk cuts: the last shards may be short or empty.
                step = -(-length // self.mesh.size(mesh_dim))
                before = min(step * coordinate[mesh_dim], length)
                start += before
                length = min(step, length - before)
            box.append((start, length))
        expected = torch.Size(length for _, length in box)
        if expected != self.local_shape and (expected.numel() or self.local_shape.numel()):
            raise self._refusal(name, f"its shard is {tuple(self.local_shape)} and not {tuple(expected)}")
        return tuple(box)

    def _cuts(self, dim: int, name: str) -> list[int]:
        """The mesh dimensions that cut the tensor's dimension `dim`, in the order in which they do."""
        order: list[int] = []
        for mesh_dim, placement in reversed(list(enumerate(self.placements))):
            if placement.is_replicate() or placement.dim % len(self.shape) != dim:
                continue
            # FSDP comes first in the mesh, but cuts what tensor parallelism has already cut into this many.
            earlier_pieces = _torch_private.split_factor(placement)
            position, pieces = 0, 1
            while pieces < earlier_pieces and position < len(order):
                pieces *= self.mesh.size(order[position])
                position += 1
            if pieces != earlier_pieces:
                raise self._refusal(name, "its shard is not one block")
            order.insert(position, mesh_dim)
        return order

    def _refusal(self, name: str, cause: str) -> DevsafeError:
        return DevsafeError(
            f"{name} is a DTensor placed as {self.placements}, and {cause}. Redistribute it to Shard or "
            "Replicate placements on a mesh that holds this rank."
        )
