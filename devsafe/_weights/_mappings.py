"""Reads a mapping of tensors, and refuses one that has stopped following the model that it was taken from."""

import weakref
from collections import Counter
from collections.abc import Mapping
from typing import Any

from torch import nn

from devsafe._core._errors import DevsafeError, some
from devsafe._core._torch_private import base_of, storage_users
from devsafe._weights._state import Contents

_REMEDY = (
    "Pass the module. A source may also be a function, such as `model.state_dict`, or `lambda: mapping` if "
    "these tensors are no model's."
)


class MappingState:
    def __init__(self, mapping: Mapping[str, Any]) -> None:
        self._mapping = mapping
        contents = Contents.of_mapping(mapping)
        contents.check_supported()
        parameters = _parameters(contents)
        # A Parameter follows its model. A tensor of a state_dict() does so only through their common storage.
        self._borrowed = _aliased(contents) - parameters
        self._is_watched = bool(self._borrowed) or 0 < len(parameters) < len(contents.names)
        if contents.extras and self._borrowed and not parameters:
            raise DevsafeError(
                f"The mapping shares its tensors with a model, as a state_dict() does, but its extra state "
                f"({some(list(contents.extras))}) is a copy that cannot follow that model. {_REMEDY}"
            )
        self.remember(contents)

    def remember(self, contents: Contents) -> None:
        """Take the entries' storages as they are now for the right ones."""
        self._storages = [weakref.ref(tensor.untyped_storage()) for tensor in contents.tensors]
        self._following = self._borrowed & _aliased(contents)

    def read(self) -> Contents:
        contents = Contents.of_mapping(self._mapping)
        if self._is_watched:
            self._require_following(contents)
            self.remember(contents)
        return contents

    def _require_following(self, contents: Contents) -> None:
        unmoved = set()
        for name, tensor, storage in zip(contents.names, contents.tensors, self._storages, strict=False):
            if storage() is tensor.untyped_storage():
                unmoved.add(name)
        parameters = _parameters(contents)
        stale = unmoved - parameters - _aliased(contents)
        # Moving a module gives all its parameters new storages, and replaces its buffers.
        if not parameters or parameters & unmoved:
            stale &= self._following
        if stale:
            raise DevsafeError(
                f"The mapping no longer follows its model in {some(sorted(stale))}: the model has been moved, "
                f"offloaded, given new tensors or deleted since. {_REMEDY}"
            )


def _parameters(contents: Contents) -> set[str]:
    return {name for at, name in enumerate(contents.names) if isinstance(contents.whole(at), nn.Parameter)}


def _aliased(contents: Contents) -> set[str]:
    """The entries whose storage is used by a tensor outside the mapping."""
    storages = [tensor.untyped_storage() for tensor in contents.tensors]
    by_user = dict(zip(map(id, contents.tensors), storages, strict=True))
    by_user.update(zip(map(id, map(base_of, contents.tensors)), storages, strict=True))
    inside = Counter(by_user.values())
    pairs = zip(contents.names, storages, strict=True)
    return {name for name, storage in pairs if storage_users(storage) > inside[storage]}
