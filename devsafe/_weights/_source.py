"""What a publisher sends: a module, a mapping, a generator, or a function that gives tensors."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import deepcopy
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn

from devsafe._core._backend import HOST, is_card, wait_for_cards
from devsafe._core._errors import DevsafeError
from devsafe._core.tensors._copier import Copier, Route
from devsafe._core.tensors._layout import Box, Extent
from devsafe._core.tensors._shards import Sharding
from devsafe._weights import _extra_state
from devsafe._weights._channel import Slot
from devsafe._weights._manifest import Manifest, misfits, missing, refuse, unexpected
from devsafe._weights._mappings import MappingState
from devsafe._weights._modules import ModuleState
from devsafe._weights._state import Contents, PlanGuard, repeated
from devsafe._weights._writer import Fill

Weights = nn.Module | Mapping[str, Any]
Pairs = Iterator[tuple[str, Any]]
Producer = Callable[[], Mapping[str, Any] | Iterable[tuple[str, Any]]]
AnySource = Weights | Pairs | Producer
# Gives all that a source holds now: in one piece, or as pairs that have yet to be read.
Read = Callable[[], Contents | Pairs]


class Source:
    """Lays the weights out once, in `manifest`, and then writes them for each version."""

    def __init__(self, dtype: torch.dtype | None, run_id: str) -> None:
        self._dtype = dtype
        self._planned: PlanGuard | None = None
        self._dumped: tuple[dict[str, Any], bytes] | None = None  # the last metadata that came alone
        self.manifest = Manifest(run_id=run_id)
        self.shardings: dict[str, Sharding] = {}
        self.bytes_on_cards: Counter[torch.device] = Counter()
        self.device = HOST  # where the versions are
        # The tensors that this process writes, and the part of each. None is all of it.
        self.own_parts: dict[str, Box | None] = {}

    def describe(self, contents: Contents) -> None:
        """Add to the layout."""
        contents.check_supported()
        for name in contents.names:
            if name in self.manifest.extents:
                raise repeated(name)
        if contents.extras:
            wait_for_cards()
            _extra_state.dump(contents.extra_values(), {})
        self.manifest.add(contents, self._dtype)
        self.own_parts |= dict.fromkeys(contents.names)
        for position, tensor in contents.sharded.items():
            self.shardings[contents.names[position]] = Sharding.of(tensor)
        for tensor in contents.tensors:
            if is_card(tensor.device):
                self.bytes_on_cards[tensor.device] += tensor.nbytes

    def prepare(self, read: Read) -> Fill:
        """Read the source and check it, as far as that can be done before the writing starts."""
        # The optimizer may still be running, and an offload may still be filling host tensors.
        wait_for_cards()
        contents = read()
        if isinstance(contents, Iterator) or self.manifest.is_empty:
            return partial(self._write_in_parts, contents)
        wait_for_cards()  # A function or a hook may have queued more.
        if not (self._planned and self._planned.matches(contents)):
            self._planned = None
            routes = self._routes(contents, set(), unheld=self.manifest.unheld(contents.all_names))
            self._copier = Copier(routes, contents.tensors, self.device)
            self._planned = PlanGuard(contents)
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
        return [self.manifest.extents[name].part(box) for name, box in self.own_parts.items()]

    def _write_all(self, contents: Contents, extra: bytes, slot: Slot) -> bytes:
        slot.register(self._copier.bulk_card, self._extents)
        self._copier.pack(contents.tensors, slot.buffer)
        return extra

    def _write_in_parts(self, given: Contents | Pairs, slot: Slot) -> bytes:
        """Each tensor is copied before the next is asked for, since a generator may reuse its memory."""
        is_first = self.manifest.is_empty
        written: set[str] = set()
        extras: dict[str, Any] = {}
        metadata: dict[str, Any] = {}

        def write(contents: Contents) -> None:
            if is_first:
                self._make_room(contents, slot)
            wait_for_cards()
            copier = Copier(self._routes(contents, written, unheld=[]), contents.tensors, self.device)
            if not is_first:
                slot.register(copier.bulk_card, self._extents)
            copier.pack(contents.tensors, slot.buffer)
            extras.update(deepcopy(contents.extra_values()))
            metadata.update(contents.metadata)

        for_each_part(given, write)
        if not written and not extras:
            raise DevsafeError(
                "The source gave no tensors, so nothing was published. A generator can be read only once: "
                "make a new one for each version."
            )
        self._refuse(unexpected(self.manifest.unheld({*written, *extras})))
        return _extra_state.dump(extras, metadata)

    def _make_room(self, contents: Contents, slot: Slot) -> None:
        self.describe(contents)
        if self.shardings:
            raise DevsafeError(
                f"{next(iter(self.shardings))} is a DTensor, and ranks can divide only a layout that they know "
                "beforehand. Give its .full_tensor(), or make the publisher from the model or from a function."
            )
        slot.grow(self.manifest.nbytes)

    def _routes(self, contents: Contents, written: set[str], unheld: list[str]) -> list[Route]:
        """Where each tensor goes. Its name joins `written`."""
        contents.check_supported()
        pairs = self.manifest.pair(contents)
        problems = missing(self.manifest.unpublished(contents, pairs))
        problems += misfits(contents, pairs, dtype=self._dtype, cast=False) + unexpected(unheld)
        routes = []
        for (position, *_), extents in pairs:
            for name, extent in extents.items():
                # A last rank's empty shards cannot be told to be tied.
                if name in written and (not self.shardings or contents.tensors[position].numel()):
                    problems.append(f"{name} and {contents.names[position]}: no longer tied, or given twice")
                written.add(name)
                if name not in self.own_parts:
                    continue
                box = self.own_parts[name]
                if contents.box(position) == box:
                    routes.append(Route(extent.part(box), position))
                else:
                    problems.append(f"{name}: sharded otherwise than when the publisher was made")
        self._refuse(problems)
        return routes

    def _refuse(self, problems: list[str]) -> None:
        refuse(
            "The publisher's source has ended early or changed its layout, so nothing was published:",
            problems,
            "If a forward pass has left an FSDP2 root gathered, call its reshard(), or take the tensors from "
            "state_dict(). For a new layout, make a new WeightPublisher.",
        )


def reader_of(root: AnySource) -> Read:
    if isinstance(root, Mapping | nn.Module):
        return state_of(root).read
    if isinstance(root, Iterator):
        return lambda: root
    if callable(root):
        return partial(_call, root)
    raise TypeError(
        "Expected an nn.Module, a mapping of tensors, a TensorDict, an iterator of (name, tensor) pairs or a "
        f"function that gives tensors, not {type(root).__name__}."
    )


def for_each_part(given: Contents | Pairs, use: Callable[[Contents], None]) -> None:
    if isinstance(given, Contents):
        return use(given)
    try:
        for pair in given:
            use(_of_pairs([pair]))
            del pair  # before the generator makes its next tensor
    except Exception:
        deque(given, maxlen=0)  # Other ranks may be waiting in its collectives.
        raise


def state_of(root: Weights) -> MappingState | ModuleState:
    # TensorDictParams is both.
    return MappingState(root) if isinstance(root, Mapping) else ModuleState(root)


def _call(function: Producer) -> Contents | Pairs:
    given = function()
    if isinstance(given, Mapping):
        return Contents.of_mapping(given)
    if isinstance(given, Iterator):
        return given
    if isinstance(given, Iterable):
        return _of_pairs(given)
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
        f"The source gave a {type(found).__name__}. It must give a mapping or (name, tensor) pairs, "
        "as `model.state_dict` and `model.named_parameters` do."
    )
