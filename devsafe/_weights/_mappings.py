"""Reads a mapping of tensors, and notices when it has stopped aliasing the model that it was taken from."""

import gc
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from devsafe._core._errors import warn
from devsafe._core._torch_private import local_tensor, module_tables, storage_is_shared
from devsafe._core.tensors._shards import is_sharded
from devsafe._weights._state import Contents


@dataclass
class _Link:
    """An entry of the mapping, and the parameter or buffer whose memory it had."""

    name: str
    module: "weakref.ref[nn.Module]"
    key: str
    storage: int  # the address at which they last agreed


class MappingState:
    """`remedy` tells the user what to pass instead of a mapping that has gone stale."""

    def __init__(self, mapping: Mapping[str, Any], remedy: str) -> None:
        self._mapping, self._remedy = mapping, remedy
        contents = Contents.of_mapping(mapping)
        contents.check_supported()
        self._links = _find_links(contents)

    def read(self) -> Contents:
        contents = Contents.of_mapping(self._mapping)
        if self._links and (stale := self._stale(dict(zip(contents.names, contents.tensors, strict=True)))):
            warn(
                f"{len(stale)} of the mapping's tensors, such as {stale[0]}, no longer alias the model that "
                "they came from: it has been moved, offloaded or given new tensors since. The weights that "
                f"travel are not the model's. {self._remedy}"
            )
        return contents

    def _stale(self, tensors: dict[str, Tensor]) -> list[str]:
        names = []
        for link in self._links:
            module, own = link.module(), _storage(tensors.get(link.name))
            theirs = module is not None and _storage(_members(module).get(link.key))
            if own == theirs:
                link.storage = own
            elif theirs and own == link.storage:
                names.append(link.name)
        return list(dict.fromkeys(names))


def _find_links(contents: Contents) -> list[_Link]:
    # A mapping does not say where it came from. The search is slow, so it needs a sign that there is a model.
    if not any(isinstance(x, nn.Parameter) or storage_is_shared(x) for x in contents.tensors):
        return []
    names = {_storage(tensor): name for name, tensor in zip(contents.names, contents.tensors, strict=True)}
    names.pop(0, None)
    links = []
    for found in gc.get_objects():
        if issubclass(type(found), nn.Module):
            for key, member in _members(found).items():
                if (storage := _storage(member)) in names:
                    links.append(_Link(names[storage], weakref.ref(found), key, storage))
    return links


def _members(module: nn.Module) -> dict[str, Any]:
    try:
        parameters, buffers, _ = module_tables(module)
        return dict([*parameters.items(), *buffers.items()])
    except (AttributeError, RuntimeError):  # It is still being built.
        return {}


def _storage(tensor: Tensor | None) -> int:
    """The address of the tensor's storage, or 0 if it has none."""
    if tensor is None:
        return 0
    if is_sharded(tensor):
        tensor = local_tensor(tensor)
    try:
        return tensor.untyped_storage().data_ptr()
    except (RuntimeError, ValueError):  # Sparse, lazy and wrapped tensors.
        return 0
