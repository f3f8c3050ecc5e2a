"""What a publisher sends: a module, a mapping, or a function that gives tensors."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import deepcopy
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn

from devsafe._core._backend import is_card, wait_for_cards
from devsafe._core.tensors._copier import Copier, Route
from devsafe._core.tensors._layout import Box, Extent
from devsafe._core.tensors._shards import Sharding
from devsafe._weights import _extra_state
from devsafe._weights._channel import Slot
from devsafe._weights._manifest import Manifest, misfits, missing, refuse, unexpected
from devsafe._weights._mappings import MappingState
from devsafe._weights._modules import ModuleState
from devsafe._weights._state import Contents, Whereabouts, repeated
from devsafe._weights._writer import Fill

Weights = nn.Module | Mapping[str, Any]
Producer = Callable[[], Mapping[str, Any] | Iterable[tuple[str, Any]]]


class Source:
    """Describes `root` once, in `manifest`, and then writes what it holds for each version."""

    def __init__(self, root: Weights | Producer, dtype: torch.dtype | None) -> None:
        self._dtype = dtype
        self._read = reader_of(root)
        self._planned: tuple[Whereabouts, list[Route]] | None = None
        self._copier: Copier | None = None
        self._dumped: tuple[dict[str, Any], bytes] | None = None  # the last metadata that came alone
        self.manifest = Manifest()
        self.shardings: dict[str, Sharding] = {}
        self.bytes_on_cards: Counter[torch.device] = Counter()
        # For a sharded source, the tensors that are this rank's to write and the part of each. None is all.
        self.duties: dict[str, Box | None] | None = None
        for contents in self._read():
            self._describe(contents)
            del contents  # before a generator makes its next tensor
        if not self.manifest.extents and not self.manifest.extras:
            raise ValueError(f"This {type(root).__name__} holds no tensors, so there is nothing to sync.")

    def _describe(self, contents: Contents) -> None:
        contents.check_supported()
        for name in contents.names:
            if name in self.manifest.extents:
                raise repeated(name)
        if contents.extras:
            wait_for_cards()
            _extra_state.dump(contents.extra_values(), {})
        self.manifest.add(contents, self._dtype)
        for position, tensor in contents.sharded.items():
            self.shardings[contents.names[position]] = Sharding.of(tensor)
        for tensor in contents.tensors:
            if is_card(tensor.device):
                self.bytes_on_cards[tensor.device] += tensor.nbytes

    def prepare(self) -> Fill:
        """Read the source and check it, as far as that can be done before the writing starts."""
        parts = self._read()
        if isinstance(parts, Iterator):
            return partial(self._write_stream, parts)
        (contents,) = parts
        # The optimizer may still be running, and an offload may still be filling host tensors.
        wait_for_cards()
        if not (self._planned and self._planned[0].matches(contents)):
            self._planned = self._copier = None
            routes = self._routes(contents, set(), unheld=self.manifest.unheld(contents.all_names))
            self._planned = Whereabouts(contents), routes
        return partial(self._write_all, contents, self._dump(contents))

    def _dump(self, contents: Contents) -> bytes:
        if contents.extras:
            return _extra_state.dump(contents.extra_values(), contents.metadata)
        # It seldom changes, and saving it takes longer than publishing a small model.
        # In a tuple, the very same dict is not compared entry by entry.
        if self._dumped is None or self._dumped[:1] != (contents.metadata,):
            self._dumped = contents.metadata, _extra_state.dump({}, contents.metadata)
        return self._dumped[1]

    @cached_property
    def _extents(self) -> list[Extent]:
        """What this process writes of a version."""
        if self.duties is None:
            return list(self.manifest.extents.values())
        return [self.manifest.extents[name].part(box) for name, box in self.duties.items()]

    def _write_all(self, contents: Contents, extra: bytes, slot: Slot) -> bytes:
        assert self._planned
        self._copier = self._copier or Copier(self._planned[1], contents.tensors, slot.buffer.device)
        slot.register(self._copier.bulk_card, self._extents)
        self._copier.pack(contents.tensors, slot.buffer)
        return extra

    def _write_stream(self, stream: Iterator[Contents], slot: Slot) -> bytes:
        """Each tensor is copied before the next is asked for, since the generator may reuse its memory."""
        written: set[str] = set()
        extras: dict[str, Any] = {}
        for contents in stream:
            wait_for_cards()
            copier = Copier(self._routes(contents, written, unheld=[]), contents.tensors, slot.buffer.device)
            slot.register(copier.bulk_card, self._extents)
            copier.pack(contents.tensors, slot.buffer)
            extras |= deepcopy(contents.extra_values())
            del contents
        self._refuse(unexpected(self.manifest.unheld({*written, *extras})))
        return _extra_state.dump(extras, {})

    def _routes(self, contents: Contents, written: set[str], unheld: list[str]) -> list[Route]:
        """Where each tensor goes. Its name joins `written`."""
        contents.check_supported()
        pairs = self.manifest.pair(contents)
        problems = missing(self.manifest.unpublished(contents, pairs))
        problems += misfits(contents, pairs, dtype=self._dtype, cast=False) + unexpected(unheld)
        routes = []
        for (position, *_), extents in pairs:
            for name, extent in extents.items():
                # Empty tensors, such as a last rank's shards, cannot be told to be tied.
                if name in written and contents.tensors[position].numel():
                    problems.append(f"{name} and {contents.names[position]}: no longer tied, or given twice")
                written.add(name)
                if self.duties is not None and name not in self.duties:
                    continue
                box = (self.duties or {}).get(name)
                if contents.box(position) == box:
                    routes.append(Route(extent.part(box), position))
                else:
                    problems.append(f"{name}: sharded otherwise than when the publisher was made")
        self._refuse(problems)
        return routes

    def _refuse(self, problems: list[str]) -> None:
        refuse(
            "The publisher's source has changed its layout, so nothing was published:",
            problems,
            "If a forward pass has left an FSDP2 root gathered, call its reshard(), or take the tensors from "
            "state_dict(). For a new layout, make a new WeightPublisher.",
        )


def reader_of(root: Weights | Producer) -> Callable[[], Iterable[Contents]]:
    """A function that gives all that `root` holds: in one piece, or as an iterator if `root` is a generator."""
    if isinstance(root, Mapping | nn.Module):
        state = state_of(root)
        return lambda: [state.read()]
    if callable(root):
        return partial(_call, root)
    raise TypeError(
        "Expected an nn.Module, a mapping of tensors, a TensorDict or a function that gives tensors, "
        f"not {type(root).__name__}."
    )


def state_of(root: Weights) -> MappingState | ModuleState:
    # TensorDictParams is both.
    return MappingState(root) if isinstance(root, Mapping) else ModuleState(root)


def _call(function: Producer) -> Iterable[Contents]:
    given = function()
    if isinstance(given, Mapping):
        return [Contents.of_mapping(given)]
    if isinstance(given, Iterator):
        # Unlike a loop, this lets go of each tensor before it asks for the next.
        return map(_of_pairs, zip(given))
    if isinstance(given, Iterable):
        return [_of_pairs(given)]
    raise _not_pairs(given)


def _of_pairs(pairs: Iterable[Any]) -> Contents:
    mapping = {}
    for pair in pairs:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise _not_pairs(pair)
        if pair[0] in mapping:
            raise repeated(pair[0])
        mapping[pair[0]] = pair[1]
    return Contents.of_mapping(mapping)


def _not_pairs(found: object) -> TypeError:
    return TypeError(
        f"The source function gave a {type(found).__name__}. It must give a mapping or (name, tensor) pairs, "
        "as `model.state_dict` and `model.named_parameters` do."
    )
