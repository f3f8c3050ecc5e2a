"""Writes a version into a module or a mapping, in place and whole."""

import copy
import mmap
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from devsafe._core._backend import cards_in_use, wait_for_cards
from devsafe._core._errors import DevsafeError, warn
from devsafe._core._torch_private import storage_is_shared
from devsafe._core.tensors._bytes import is_raw, same_bits, unexpanded
from devsafe._core.tensors._copier import Copier, Route
from devsafe._core.tensors._layout import Extent, identity
from devsafe._weights import _extra_state
from devsafe._weights._channel import Slot
from devsafe._weights._manifest import Manifest, misfits, missing, refuse, unexpected
from devsafe._weights._mappings import MappingState
from devsafe._weights._modules import ModuleState
from devsafe._weights._source import Weights
from devsafe._weights._state import Contents, Fingerprint

_ATTEMPTS = 3


class _Delivery(NamedTuple):
    """Tensors that are tied in the target, and where their values are in a version."""

    positions: list[int]
    extents: dict[str, Extent]  # more than one if the publisher does not tie them

    @property
    def route(self) -> Route:
        return Route(next(iter(self.extents.values())), self.positions[0])


class TensorTarget:
    """`version` is the one that the tensors hold, or 0."""

    def __init__(self, root: Weights, *, copy: bool, strict: bool, cast: bool) -> None:
        self.version = 0
        self.is_mixed = False  # a write is under way
        self._copy, self._strict, self._cast = copy, strict, cast
        self._planned: Fingerprint | None = None
        self._left_alone: list[str] = []
        self._aliased: set[str] = set()  # names that pointing would part from an alias, as in a state_dict()
        self._state: ModuleState | MappingState
        if isinstance(root, nn.Module):
            self._state = ModuleState(root)
            self._state.warn_of_load_hooks()
        else:
            self._state = MappingState(
                root, "Pass the module, with strict=False if only a part of it is sent."
            )
            self._inspect_mapping()
        contents = self._state.read()
        if not contents.tensors and not contents.extras:
            raise ValueError(f"This {type(root).__name__} holds no tensors, so there is nothing to sync.")
        contents.check_supported()

    def _inspect_mapping(self) -> None:
        first, second = self._state.read(), self._state.read()
        reads = zip(first.names, first.tensors, second.tensors, strict=True)
        refuse(
            "The target gives a fresh copy each time that it is read, so updates would be lost:",
            [name for name, one, other in reads if one.numel() and identity(one) != identity(other)],
            "Pass the module, or a mapping that holds its tensors.",
        )
        for name, tensor in zip(first.names, first.tensors, strict=True):
            if storage_is_shared(tensor):
                self._aliased.add(name)

    def follow(self, name: str, manifest: Manifest) -> None:
        self._name, self._manifest = name, manifest
        self._plan()

    def _plan(self) -> Contents:
        """Read the target and, if it has changed, work out again where each tensor comes from."""
        contents = self._state.read()
        if self._planned and self._planned.matches(contents):
            return contents
        self._planned = None
        self._deliveries = self._match(contents)
        self._copiers: dict[torch.device, tuple[Copier, list[_Delivery]]] = {}
        # Where the target uses one piece of memory twice, each version's values for it must agree.
        self._overlapping = [
            delivery
            for delivery in self._deliveries
            if len(delivery.extents) > 1 or 0 in contents.tensors[delivery.positions[0]].stride()
        ]
        self._planned = Fingerprint(contents)
        return contents

    def _match(self, contents: Contents) -> list[_Delivery]:
        contents.check_supported()
        manifest = self._manifest
        pairs = manifest.pair(contents)
        only_here = manifest.unpublished(contents, pairs)
        only_there = manifest.unheld(contents.all_names)
        problems = misfits(contents, pairs, dtype=None, cast=self._cast)
        matched = [pair for pair in pairs if pair.extents]
        if self._strict or not (matched or contents.extras.keys() & manifest.extras):
            problems = missing(only_here) + problems + unexpected(only_there)
        refuse(
            f"The target does not fit publisher {self._name!r}, so nothing was written:",
            problems,
            "Build both sides from one model. For floats of another type pass cast=True, for a part of the "
            "model strict=False, and for another layout a function as the source or the target.",
        )
        if self._left_alone != only_here + only_there:
            warn(
                f"With strict=False these are left alone. Only in the target: {_some(only_here)}. "
                f"Only in publisher {self._name!r}: {_some(only_there)}."
            )
            self._left_alone = only_here + only_there
        deliveries = []
        for positions, extents in matched:
            box = contents.box(positions[0])
            deliveries.append(_Delivery(positions, {n: extent.part(box) for n, extent in extents.items()}))
        return deliveries

    def _copier_from(self, device: torch.device, contents: Contents) -> tuple[Copier, list[_Delivery]]:
        """A copier for a version on `device`, and the tensors that point at it instead."""
        if device not in self._copiers:
            routes: list[Route] = []
            pointed: dict[Extent, _Delivery] = {}
            for delivery in self._deliveries:
                route = delivery.route
                # A second tensor that pointed at the same place would become tied to the first.
                if device.type == "cpu" and route.extent not in pointed and self._can_point(route, contents):
                    pointed[route.extent] = delivery
                elif route.extent.nbytes:
                    routes.append(route)
            self._copiers[device] = Copier(routes, contents.tensors, device), list(pointed.values())
        return self._copiers[device]

    def _can_point(self, route: Route, contents: Contents) -> bool:
        if (
            self._copy
            or route.position in contents.sharded
            or contents.names[route.position] in self._aliased
        ):
            return False
        tensor = contents.tensors[route.position]
        return tensor.is_cpu and tensor.dtype == route.extent.dtype and is_raw(tensor) and tensor.numel() > 0

    def get_ready(self) -> None:
        """Look the target over while the publisher writes, so that the look in `apply` finds warm caches."""
        if self._planned and isinstance(self._state, ModuleState) and not self._state.is_customised:
            cards_in_use()
            self._planned.matches(self._state.read())

    def apply(self, slot: Slot) -> None:
        """Leave one whole version in the target, this one or the old, whatever is raised."""
        # A forward pass may still be reading the old weights, and an offload may still be filling them.
        wait_for_cards()
        contents = self._plan()
        if self._overlapping:
            self._check_overlaps(contents, slot)
        buffer = slot.buffer
        undo: dict[str, Any] = {}

        def roll_back() -> None:
            for name, value in undo.items():
                contents.extras[name].set(value)
            self.is_mixed = False

        def commit() -> None:
            copier, pointed = self._copier_from(buffer.device, contents)
            slot.register(copier.bulk_card)
            copier.unpack(buffer, contents.tensors)
            if pointed:
                _point(pointed, contents, slot.region.lease(), slot.body)
                # The plan still holds, and making it again would cost more than the rest of the pull.
                self._planned = Fingerprint(contents)
            # Autograd and autocast must not go on using what they saved of the old weights.
            torch.autograd.graph.increment_version([*contents.tensors, *contents.sharded.values()])
            torch.clear_autocast_cache()
            self.version, self.is_mixed = slot.version, False

        on_error = roll_back
        try:
            self.is_mixed = True
            # set_extra_state is user code and may fail, so it goes first, while there is a way back.
            if contents.extras:
                for name, value in self._extras_in(slot, contents).items():
                    undo[name] = copy.deepcopy(contents.extras[name].get())
                    contents.extras[name].set(_extra_state.placed_like(value, undo[name]))
                contents = self._plan()
            on_error = commit
            commit()
        except BaseException:
            self._insist(on_error)
            raise

    def _extras_in(self, slot: Slot, contents: Contents) -> dict[str, Any]:
        values = _extra_state.load(slot.read_extra())
        return {name: value for name, value in values.items() if name in contents.extras}

    def _insist(self, step: Callable[[], None]) -> None:
        """Repeat `step` until it completes. Ctrl-C and exiting signal handlers do not count as failures."""
        failures = 0
        while True:
            try:
                return step()
            except BaseException as error:
                failures += isinstance(error, Exception)
                if failures == _ATTEMPTS:
                    self.version = 0
                    raise DevsafeError(
                        "The target could not be written and now holds no whole version, so .version is 0. "
                        "Mend the cause above and pull again."
                    ) from error

    def _check_overlaps(self, contents: Contents, slot: Slot) -> None:
        clashes = []
        for positions, extents in self._overlapping:
            views = [extent.view(slot.buffer) for extent in extents.values()]
            written = unexpanded(views[0], contents.tensors[positions[0]]).expand_as(views[0])
            if not all(same_bits(written, view) for view in views):
                clashes.append(" and ".join(extents))
        refuse(
            "These are tied or expanded in the target but not as published, so nothing was written:",
            clashes,
            "Give each its own memory in the target, with .clone().",
        )

    def differing(self, slot: Slot) -> list[str]:
        """The names whose values are not those in `slot`."""
        wait_for_cards()
        contents, names = self._plan(), []
        for delivery in self._deliveries:
            extent, position = delivery.route
            tensor = contents.tensors[position]
            if extent.nbytes and not same_bits(tensor, extent.view(slot.buffer).to(tensor.dtype)):
                names += [contents.names[position] for position in delivery.positions]
        for name, value in self._extras_in(slot, contents).items():
            if not _extra_state.same(contents.extras[name].get(), value):
                names.append(name)
        return names


def view_in(lease: mmap.mmap, start: int, extent: Extent) -> torch.Tensor:
    """A tensor in the version at `start`. It has a storage of its own, or saving one would save them all."""
    count = extent.shape.numel()
    if not count:
        return torch.empty(extent.shape, dtype=extent.dtype, device="cpu")
    return torch.frombuffer(lease, dtype=extent.dtype, count=count, offset=start + extent.start).view(
        extent.shape
    )


def _point(deliveries: list[_Delivery], contents: Contents, lease: mmap.mmap, start: int) -> None:
    for delivery in deliveries:
        extent, first = delivery.route
        with torch.inference_mode(contents.tensors[first].is_inference()):
            view = view_in(lease, start, extent)
            for position in delivery.positions:
                contents.tensors[position].data = view


def _some(names: list[str]) -> str:
    if len(names) > 8:
        return f"{', '.join(names[:8])} and {len(names) - 8:,} more"
    return ", ".join(names) or "nothing"
