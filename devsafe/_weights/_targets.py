"""Writes a version into a module or a mapping, in place and whole."""

import mmap
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from devsafe._core._backend import HOST, wait_for_cards
from devsafe._core._errors import DevsafeError, some, warn
from devsafe._core._torch_private import local_tensor, storage_users
from devsafe._core.tensors._bytes import bytes_of, is_raw, unexpanded
from devsafe._core.tensors._copier import Copier, Route
from devsafe._core.tensors._layout import Extent, identity
from devsafe._core.tensors._shards import Sharding, is_sharded
from devsafe._weights import _extra_state
from devsafe._weights._channel import Slot
from devsafe._weights._fingerprint import digest
from devsafe._weights._manifest import Manifest, Pair, misfits, missing, refuse, unexpected
from devsafe._weights._mappings import MappingState
from devsafe._weights._modules import ModuleState
from devsafe._weights._source import Weights, state_of
from devsafe._weights._state import Contents, PlanGuard

_ATTEMPTS = 2


class HalfWrittenError(DevsafeError):
    """The target holds no whole version. The cause says why."""


class TensorTarget:
    """`version` is the one that the tensors hold, or 0, and `run_id` says whose."""

    def __init__(self, root: Weights, *, copy: bool, strict: bool | str, cast: bool) -> None:
        self.version, self.run_id = 0, ""
        self.is_mixed = False  # a write is under way
        self._copy, self._strict, self._cast = copy, strict, cast
        self._left_alone: list[str] = []
        self._state = state_of(root)
        if isinstance(root, Mapping):
            _refuse_fresh_copies(self._state.read(), self._state.read())
        contents = self._state.read()
        if not contents.all_names:
            raise ValueError(f"This {type(root).__name__} holds no tensors, so there is nothing to sync.")
        contents.check_supported()
        self.shardings = list(map(Sharding.of, contents.sharded.values()))
        # Shared with another tensor, so copy=False must not rebind them.
        pairs = zip(contents.names, contents.tensors, strict=True)
        self._aliased = {name for name, tensor in pairs if storage_users(tensor.untyped_storage()) > 1}

    def follow(self, name: str, manifest: Manifest) -> None:
        """Raises, and goes on with the publisher that it had, if the target does not fit."""
        self._name = name
        self._match(self._state.read(), manifest)
        self._manifest = manifest
        self._planned: PlanGuard | None = None

    def _plan(self) -> Contents:
        """Read the target and, if it has changed, work out again where each tensor comes from."""
        contents = self._state.read()
        if self._planned and self._planned.matches(contents):
            return contents
        self._planned = None
        self._deliveries = self._match(contents, self._manifest)
        self._extents = [delivery.route.extent for delivery in self._deliveries]
        self._copiers: dict[torch.device, tuple[Copier, list[Pair]]] = {}
        # Where the target uses one piece of memory twice, each version's values for it must agree.
        self._overlapping = [
            delivery
            for delivery in self._deliveries
            if len(delivery.extents) > 1 or 0 in contents.tensors[delivery.positions[0]].stride()
        ]
        self._planned = PlanGuard(contents)
        return contents

    def _match(self, contents: Contents, manifest: Manifest) -> list[Pair]:
        contents.check_supported()
        pairs = manifest.pair(contents)
        only_here = [] if self._strict == "source" else manifest.unpublished(contents, pairs)
        only_there = manifest.unheld(contents.all_names)
        problems = misfits(contents, pairs, dtype=None, cast=self._cast)
        matched = [pair for pair in pairs if pair.extents]
        if self._strict or not (matched or contents.extras.keys() & manifest.extras):
            problems = missing(only_here) + problems + unexpected(only_there)
        refuse(
            f"The target does not fit publisher {self._name!r}, so nothing was written:",
            problems,
            "Build both sides from one model. For floats of another type pass cast=True, for a source that is a "
            'part of the target strict="source", and for another layout a function as the source or the target.',
        )
        if self._left_alone != only_here + only_there:
            warn(
                f"With strict=False these are left alone. Only in the target: {some(only_here)}. "
                f"Only in publisher {self._name!r}: {some(only_there)}."
            )
            self._left_alone = only_here + only_there
        deliveries = []
        for positions, extents in matched:
            box = contents.box(positions[0])
            deliveries.append(Pair(positions, {n: extent.part(box) for n, extent in extents.items()}))
        return deliveries

    def apply(self, slot: Slot) -> None:
        """Leave this version or the old one in the target, whatever is raised, or else raise HalfWrittenError."""
        # A forward pass may still be reading the old weights, and an offload may still be filling them.
        wait_for_cards()
        contents = self._plan()
        if self._overlapping:
            self._check_overlaps(contents, slot)
        state = self._state
        # load_state_dict sets a module's extra state before its children's weights, which the fast path cannot.
        if isinstance(state, ModuleState) and (
            state.is_customised or (self._copy and state.has_extra_state_above_children)
        ):
            write = self._prepare_load(state, contents, slot)
        else:
            write = partial(self._write_in_place, contents, slot, self._extras_for(contents, slot))

        def commit() -> None:
            self.is_mixed = True
            write()
            torch.clear_autocast_cache()  # It holds casts of the old weights.
            self.version, self.run_id, self.is_mixed = slot.version, self._manifest.run_id, False

        try:
            commit()
        except BaseException:
            self._retry(commit)
            raise

    def _retry(self, step: Callable[[], None]) -> None:
        """Repeat `step` until it completes. Ctrl-C and exiting signal handlers do not count as failures."""
        failures = 0
        while True:
            try:
                return step()
            except BaseException as error:
                failures += isinstance(error, Exception)
                if failures == _ATTEMPTS:
                    self.version = 0
                    raise HalfWrittenError(
                        f"Writing the target raised {error!r}. It now holds no whole version, so .version is 0. "
                        "Mend that and pull again."
                    ) from error

    def _extras_for(self, contents: Contents, slot: Slot) -> dict[str, Any]:
        """The version's extra state, with its tensors on the devices of those that they replace."""
        if not contents.extras:
            return {}
        values, _ = _extra_state.load(slot.read_extra())
        held = contents.extra_values()
        return {name: _extra_state.placed_like(values[name], held[name]) for name in held if name in values}

    def _prepare_load(self, module: ModuleState, contents: Contents, slot: Slot) -> Callable[[], None]:
        """Make the state dict that the module's hooks and overrides will see."""
        try:
            staged = self._new_tensors(contents, None)
        except torch.OutOfMemoryError:
            staged = self._new_tensors(contents, HOST)
        shards = [local_tensor(tensor) if is_sharded(tensor) else tensor for tensor in staged]
        routes = [Route(extent, position) for position, extent in enumerate(self._extents)]
        copier = Copier(routes, shards, slot.buffer.device)
        slot.register(copier.bulk_card, self._extents)
        copier.unpack(slot.buffer, shards)
        values = self._extras_for(contents, slot)
        for delivery, tensor in zip(self._deliveries, staged, strict=True):
            values.update({contents.names[position]: tensor for position in delivery.positions})
        _, metadata = _extra_state.load(slot.read_extra())

        def load() -> None:
            with torch.inference_mode(any(map(Tensor.is_inference, contents.tensors))):
                module.load(values, metadata, strict=len(values) == len(contents.all_names))
            wait_for_cards()

        return load

    def _new_tensors(self, contents: Contents, device: torch.device | None) -> list[Tensor]:
        """One for each delivery, on `device` or else beside the tensor that it is for."""
        routes = [delivery.route for delivery in self._deliveries]
        return [
            torch.empty_like(contents.whole(at), dtype=extent.dtype, device=device) for extent, at in routes
        ]

    def _write_in_place(self, contents: Contents, slot: Slot, extras: dict[str, Any]) -> None:
        buffer = slot.buffer
        if buffer.device not in self._copiers:
            self._copiers[buffer.device] = self._divide(contents, buffer.device)
        copier, pointed = self._copiers[buffer.device]
        slot.register(copier.bulk_card, self._extents)
        copier.unpack(buffer, contents.tensors)
        if pointed:
            _point(pointed, contents, slot.region.lease(), slot.body)
            # The plan still holds, and making it again would cost more than the rest of the pull.
            self._planned = PlanGuard(contents)
            if isinstance(self._state, MappingState):
                self._state.remember(contents)
        # Autograd must not go on using what it saved of the old weights.
        torch.autograd.graph.increment_version([*contents.tensors, *contents.sharded.values()])
        for name, value in extras.items():
            contents.extras[name].set(value)

    def _divide(self, contents: Contents, device: torch.device) -> tuple[Copier, list[Pair]]:
        """A copier for a version on `device`, and the tensors that point at it instead."""
        routes: list[Route] = []
        pointed: dict[Extent, Pair] = {}
        for delivery in self._deliveries:
            route = delivery.route
            # A second tensor that pointed at the same place would become tied to the first.
            if device == HOST and route.extent not in pointed and self._can_point(route, contents):
                pointed[route.extent] = delivery
            else:
                routes.append(route)
        return Copier(routes, contents.tensors, device), list(pointed.values())

    def _can_point(self, route: Route, contents: Contents) -> bool:
        extent, position = route
        if self._copy or position in contents.sharded or contents.names[position] in self._aliased:
            return False
        tensor = contents.tensors[position]
        return tensor.is_cpu and tensor.dtype == extent.dtype and is_raw(tensor) and tensor.numel() > 0

    def _check_overlaps(self, contents: Contents, slot: Slot) -> None:
        clashes = []
        for positions, extents in self._overlapping:
            views = [extent.view(slot.buffer) for extent in extents.values()]
            written = unexpanded(views[0], contents.tensors[positions[0]]).expand_as(views[0])
            if not all(_same_bits(written, view) for view in views):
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
            if extent.nbytes and not _same_bits(tensor, extent.view(slot.buffer).to(tensor.dtype)):
                names += [contents.names[position] for position in delivery.positions]
        for name, value in self._extras_for(contents, slot).items():
            if digest(contents.extras[name].get()) != digest(value):
                names.append(name)
        return names


def _same_bits(first: Tensor, second: Tensor) -> bool:
    return first.dtype == second.dtype and torch.equal(bytes_of(first).cpu(), bytes_of(second).cpu())


def _refuse_fresh_copies(first: Contents, second: Contents) -> None:
    reads = zip(first.names, first.tensors, second.tensors, strict=True)
    refuse(
        "The target gives a fresh copy each time that it is read, so updates would be lost:",
        [name for name, one, other in reads if one.numel() and identity(one) != identity(other)],
        "Pass the module, or a mapping that holds its tensors.",
    )


def view_in(lease: mmap.mmap, start: int, extent: Extent) -> torch.Tensor:
    """A tensor in the version at `start`. It has a storage of its own, or saving one would save them all."""
    count = extent.shape.numel()
    if not count:
        return torch.empty(extent.shape, dtype=extent.dtype, device="cpu")
    return torch.frombuffer(lease, dtype=extent.dtype, count=count, offset=start + extent.start).view(
        extent.shape
    )


def _point(deliveries: list[Pair], contents: Contents, lease: mmap.mmap, start: int) -> None:
    for delivery in deliveries:
        extent, first = delivery.route
        with torch.inference_mode(contents.tensors[first].is_inference()):
            view = view_in(lease, start, extent)
            for position in delivery.positions:
                contents.tensors[position].data = view
