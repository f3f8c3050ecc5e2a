"""The worker's side of a weight sync."""

import copy as copying
import mmap
import threading
from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from devsafe._errors import DevsafeError, PeerGoneError
from devsafe._torch_private import storage_is_shared
from devsafe._weights import _extra_state
from devsafe._weights._channel import HEADER, Reader, Slot
from devsafe._weights._manifest import Entry, refuse
from devsafe._weights._packing import Copier, is_plain, same_bits, unexpanded
from devsafe._weights._state import Fingerprint, State, Weights, identity

_ATTEMPTS = 3


class WeightSubscriber:
    """Keeps `target` up to date, in place, with the `WeightPublisher` called `name`.

    With `copy=False`, CPU tensors point at the shared version and are not copied. With `keep=True`, the
    version held stays in shared memory, so that `verify` works however far the publisher has run ahead.
    `timeout` is how long to wait for the publisher to start; None is for ever.
    """

    def __init__(
        self,
        name: str,
        target: Weights,
        *,
        copy: bool = True,
        keep: bool = False,
        timeout: float | None = 0.0,
    ) -> None:
        self._name, self._copy, self._keep = name, copy, keep
        self._state = State(target)
        self._version = 0
        self._lease: mmap.mmap | None = None
        self._planned: Fingerprint | None = None
        self._lock = threading.RLock()
        self._aliased = set() if isinstance(target, nn.Module) else self._inspect_mapping()
        reader = Reader(name, timeout)
        self._manifest = reader.manifest
        self._plan()
        self._reader: Reader | None = reader

    @property
    def version(self) -> int:
        """The version that the target holds, or 0 before the first."""
        return self._version

    def pull(self, timeout: float | None = 0.0) -> int | None:
        """Apply the latest version and return its number, or None if nothing newer came in time.

        `timeout` is in seconds; None is for ever. Raises PeerGoneError once the publisher has closed or died.
        """
        reader = self._open()
        with self._lock:
            try:
                slot = reader.pin_newer(self._version, timeout)
                if slot is None:
                    return None
                self._apply(slot)
                return self._version
            except PeerGoneError:
                self._open()  # Closing the subscriber ends the wait in the same way.
                raise
            finally:
                reader.unpin()

    def verify(self) -> None:
        """Compare the target with its version, bit for bit. WeightMismatchError names what differs."""
        reader = self._open()
        with self._lock:
            if not self._version:
                raise DevsafeError("The target holds no version yet. Call pull() first.")
            try:
                slot = reader.pin_again(self._version)
                if slot is None:
                    raise DevsafeError(
                        f"Version {self._version} has left shared memory, so it cannot be compared. "
                        "Call verify() right after pull(), or subscribe with keep=True."
                    )
                differing = self._differing(slot)
            finally:
                reader.unpin()
            refuse(
                f"The target differs from version {self._version} of publisher {self._name!r} in:",
                differing,
                "Something changed these after pull(). A forward pass in training mode changes buffers.",
            )

    def close(self) -> None:
        """Leave. The target keeps its weights. A pull that is waiting in another thread raises."""
        reader, self._reader = self._reader, None
        if reader is not None:
            reader.close()
        self._lease = None

    def _open(self) -> Reader:
        if self._reader is None:
            raise DevsafeError(f"This subscriber to {self._name!r} is closed.")
        return self._reader

    def _inspect_mapping(self) -> set[str]:
        """The names of tensors with an alias, as in a state_dict(), which pointing would leave behind."""
        first, second = self._state.read(), self._state.read()
        names = self._state.names
        refuse(
            "The target gives a fresh copy each time that it is read, so updates would be lost:",
            [
                n
                for n, a, b in zip(names, first, second, strict=True)
                if a.numel() and identity(a) != identity(b)
            ],
            "Pass the module, or a mapping that holds its tensors.",
        )
        return {
            n for n, tensor in zip(names, first, strict=True) if not self._copy and storage_is_shared(tensor)
        }

    def _plan(self) -> list[Tensor]:
        """Read the target and, if it has changed, work out again where each entry goes."""
        tensors = self._state.read()
        if self._planned and self._planned.matches(self._state, tensors):
            return tensors
        self._planned = None
        self._pairs, problems = self._manifest.match(self._state, tensors)
        refuse(
            f"The target does not fit publisher {self._name!r}, so nothing was written:",
            problems,
            "Build both sides from one model. To send floats in another type, give the publisher dtype=.",
        )
        routes, self._doubtful = [], []
        self._pointed: dict[Entry, list[int]] = {}
        for group, entries in self._pairs:
            tensor, entry = tensors[group[0]], entries[0]
            if len(entries) > 1 or 0 in tensor.stride():
                self._doubtful.append((group[0], entries))
            if not self._copy and self._can_point(entry, tensor, group):
                self._pointed[entry] = group
            else:
                routes.append((entry, group[0]))
        self._copier = Copier(routes, tensors)
        self._planned = Fingerprint(self._state, tensors)
        return tensors

    def _can_point(self, entry: Entry, tensor: Tensor, group: list[int]) -> bool:
        # A second tensor that pointed at the same entry would become tied to the first.
        free = entry not in self._pointed and self._state.names[group[0]] not in self._aliased
        return free and is_plain(tensor, entry) and tensor.numel() > 0

    def _apply(self, slot: Slot) -> None:
        tensors = self._plan()
        if self._doubtful:
            self._check_overlaps(tensors, slot)
        lease = slot.region.lease() if self._keep or self._pointed else None
        undo: dict[str, Any] = {}

        def commit() -> None:
            self._copier.unpack(slot.block, tensors)
            if lease is not None and self._pointed:
                self._point(lease, tensors)
            # Autograd and autocast must not go on using what they saved of the old weights.
            torch.autograd.graph.increment_version(tensors)
            torch.clear_autocast_cache()
            self._version, self._lease = slot.version, lease

        def roll_back() -> None:
            for name, value in undo.items():
                self._state.extras[name].set(value)

        way_out = roll_back
        try:
            # set_extra_state is user code and may fail, so it goes first, while there is a way back.
            if self._manifest.extras:
                self._set_extras(slot, undo)
                tensors = self._plan()
            way_out = commit
            commit()
        except BaseException:
            self._finish(way_out)
            raise

    def _set_extras(self, slot: Slot, undo: dict[str, Any]) -> None:
        for name, value in _extra_state.load(slot.contents[self._manifest.nbytes :]).items():
            extra = self._state.extras[name]
            undo[name] = copying.deepcopy(extra.get())
            extra.set(_extra_state.placed_like(value, undo[name]))

    def _finish(self, step: Callable[[], None]) -> None:
        """Repeat `step` until it completes. Ctrl-C and exiting signal handlers do not count as failures."""
        failures = 0
        while True:
            try:
                return step()
            except BaseException as error:
                failures += isinstance(error, Exception)
                if failures == _ATTEMPTS:
                    self._version = 0
                    raise DevsafeError(
                        "The target could not be written and now holds no whole version, so .version is 0. "
                        "Mend the cause above and pull again."
                    ) from error

    def _check_overlaps(self, tensors: list[Tensor], slot: Slot) -> None:
        """Where the target uses one piece of memory twice, the values for it must agree."""
        clashes = []
        for index, entries in self._doubtful:
            views = [entry.view(slot.block.bytes) for entry in entries]
            written = unexpanded(views[0], tensors[index]).expand_as(views[0])
            if not all(same_bits(written, view) for view in views):
                clashes.append(" and ".join(entry.names[0] for entry in entries))
        refuse(
            "These are tied or expanded in the target but not as published, so nothing was written:",
            clashes,
            "Give each its own memory in the target, with .clone().",
        )

    def _point(self, lease: mmap.mmap, tensors: list[Tensor]) -> None:
        for entry, group in self._pointed.items():
            with torch.inference_mode(tensors[group[0]].is_inference()):
                # A storage each, or saving one tensor would save them all.
                nbytes, offset = entry.stop - entry.start, HEADER + entry.start
                view = torch.frombuffer(
                    lease, dtype=entry.dtype, count=nbytes // entry.dtype.itemsize, offset=offset
                )
                for index in group:
                    tensors[index].data = view.view(entry.shape)
        # The plan still holds, and making it again would cost more than the rest of the pull.
        self._planned = Fingerprint(self._state, tensors)

    def _differing(self, slot: Slot) -> list[str]:
        tensors, names = self._plan(), []
        for group, entries in self._pairs:
            if not same_bits(tensors[group[0]], entries[0].view(slot.block.bytes)):
                names += [self._state.names[index] for index in group]
        extras = _extra_state.load(slot.contents[self._manifest.nbytes :])
        return names + [
            n for n, value in extras.items() if not _extra_state.same(self._state.extras[n].get(), value)
        ]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("A WeightSubscriber stays in its process. Subscribe by name in the other one.")
