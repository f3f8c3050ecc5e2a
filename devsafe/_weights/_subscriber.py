"""The worker's side of a weight sync."""

import contextlib
import time
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any, Literal, NoReturn, Self

from torch import nn

from devsafe._core._errors import DevsafeError, PeerGoneError
from devsafe._core.tensors._layout import Extent
from devsafe._ipc import _system
from devsafe._weights._call_lock import CallLock
from devsafe._weights._channel import STAMP, STAMP_BYTES, VERSION, Slot, deadline_after, whole_number
from devsafe._weights._loaders import FunctionTarget, Incoming, Loader
from devsafe._weights._manifest import refuse
from devsafe._weights._ranks import Ranks, mesh_ranks, reporting_failure
from devsafe._weights._reader import Reader, open_head
from devsafe._weights._source import Weights
from devsafe._weights._targets import HalfWrittenError, TensorTarget


class WeightSubscriber:
    """Keeps `target` up to date with the `WeightPublisher` called `name`.

    A pull does what `target.load_state_dict(source.state_dict())` would have done when the version was published.

    Args:
        name: the publisher's.
        target: an nn.Module, a mapping of tensors or a TensorDict, which is updated in place. Or a function,
            which each pull calls with an iterator of (name, tensor) pairs. If it holds DTensors, every rank of
            their mesh makes the subscriber and calls `pull`, and all get one version. With no target, call `stream`.
        copy: if False, CPU tensors point at the shared version and are not copied.
        keep: the version held stays in shared memory, so that `verify` works however far the publisher runs ahead.
        timeout: how long to wait for the publisher to start; None is for ever.
        strict: with "source", every published name must land, and the target may hold more. If False, names
            that only one side has are left alone, with a warning that lists them.
        cast: convert floats to each target tensor's dtype.
        follow: outlive a publisher that dies. `pull` then waits for one of the same name.

    Raises:
        PeerGoneError: no such publisher started in time.
        WeightMismatchError: the target's names, shapes or dtypes are not the publisher's.
    """

    def __init__(
        self,
        name: str,
        target: Weights | Loader | None = None,
        *,
        copy: bool = True,
        keep: bool = False,
        timeout: float | None = 0.0,
        strict: bool | Literal["source"] = True,
        cast: bool = False,
        follow: bool = False,
    ) -> None:
        if strict not in (True, False, "source"):
            raise ValueError(f'strict is {strict!r}. It must be True, False or "source".')
        self._name, self._keep, self._follow = name, keep, follow
        self._calls = CallLock(f"This subscriber to {name!r}")
        self._target: TensorTarget | FunctionTarget
        self._ranks: Ranks | None = None
        self._has_target = target is not None
        self._streams: weakref.WeakSet[Incoming] = weakref.WeakSet()  # one at most
        if isinstance(target, nn.Module | Mapping):
            with reporting_failure():
                self._target = TensorTarget(target, copy=copy, strict=strict, cast=cast)
            if self._target.shardings:
                self._ranks = Ranks(mesh_ranks(self._target.shardings))
        elif target is None or callable(target):
            self._target = FunctionTarget(target, strict=bool(strict))
        else:
            raise TypeError(
                "Expected an nn.Module, a mapping of tensors, a TensorDict or a function that takes tensors, "
                f"not {type(target).__name__}."
            )
        if self._ranks:
            self._ranks.together(partial(self._join, timeout))
        else:
            self._join(timeout)
        _system.after_fork(self._after_fork)

    def _join(self, timeout: float | None) -> None:
        reader = Reader(self._name, timeout)
        self._target.follow(self._name, reader.manifest)
        self._reader = reader

    @property
    def version(self) -> int:
        """The version that the target holds, or 0 before the first."""
        return self._target.version

    @property
    def run_id(self) -> str | None:
        """That of the publisher whose version the target holds, or None before the first."""
        return self._target.run_id if self.version else None

    @property
    def latest(self) -> int:
        """The newest version published. Nothing is applied, and a pull in another thread is not waited for."""
        self._calls.require_open()
        if self._awaits_restart and (successor := open_head(self._name)):
            return successor.words[VERSION]
        return self._reader.latest

    @property
    def _held(self) -> int:
        """The version held, if it is of the publisher that is being followed now."""
        return self.version if self.run_id == self._reader.manifest.run_id else 0

    @property
    def manifest(self) -> Mapping[str, Extent]:
        """Each published name, in the source's order, with its `.shape` and `.dtype`."""
        return MappingProxyType(self._reader.manifest.extents)

    def pull(self, timeout: float | None = 0.0, *, at_least: int | None = None) -> int | None:
        """Apply the latest version, skipping any between.

        Args:
            timeout: how many seconds to wait for a newer one; None is for ever.
            at_least: apply no version below this, and return at once if the one held is high enough.
                A follower's first version from a restarted publisher is its latest, whatever the number.

        Returns:
            The version's number, or None if none came in time.

        Raises:
            PeerGoneError: the publisher has closed or died, and its last version has been pulled. `.closed`
                says which.
        """
        if not self._has_target:
            raise DevsafeError("This subscriber has no target. Call stream(), or subscribe with a model.")
        if at_least is not None:
            at_least = max(whole_number(at_least, "at_least"), 1)
        return self._calls.run(partial(self._pull, deadline_after(timeout), at_least))

    def _pull(self, deadline: float, at_least: int | None) -> int | None:
        try:
            if self._ranks:
                return self._pull_together(self._ranks, deadline, at_least)
            if self._is_satisfied(at_least):
                return self.version
            while slot := self._pin(deadline, at_least):
                try:
                    self._apply_or_go_back(slot)
                    return self.version
                except PeerGoneError:
                    if not self._awaits_restart:
                        raise
            return None
        finally:
            self._settle()

    def stream(self, timeout: float | None = 0.0, *, version: int | None = None) -> Incoming | None:
        """An iterator over the (name, tensor) pairs of the latest version, for a subscriber with no target.

        The subscriber's `.version` is 0 from the first pair on, and the new one once the iterator has ended. One
        that is closed, dropped or followed by another `stream` before that lets go of the version untaken.

        Args:
            timeout: how many seconds to wait for a newer version than the one held; None is for ever.
            version: give this one and no other, even if it is held already. Several ranks can so take the same.

        Returns:
            The iterator, with `.version`, `.run_id` and `.close()`, or None if no version came in time.

        Raises:
            DevsafeError: `version` has left shared memory.
            PeerGoneError: as from `pull`.
        """
        if self._has_target:
            raise DevsafeError(
                "This subscriber has a target. Call pull(), or subscribe without one to stream."
            )
        if version is not None:
            version = whole_number(version, "version")
        return self._calls.run(partial(self._open_stream, deadline_after(timeout), version))

    def _open_stream(self, deadline: float, version: int | None) -> Incoming | None:
        self._close_streams()
        try:
            if version is None or version > self._reader.latest or self._awaits_restart:
                slot = self._pin(deadline, version)
                if slot is None:
                    return None
                version = version or slot.version
            weights = Incoming(self._pin_again(version), self._reader.manifest, self._advance)
            self._streams.add(weights)
            return weights
        finally:
            self._settle()

    def _advance(self, weights: Incoming) -> tuple[str, Any] | None:
        return self._calls.run(partial(self._next_pair, weights))

    def _next_pair(self, weights: Incoming) -> tuple[str, Any] | None:
        held = weights.held
        if held is None:
            return weights.read()
        self._target.version = 0
        try:
            pair = weights.read()
        finally:
            self._require_intact(held[0])
        if pair is None:
            self._target.version, self._target.run_id = weights.version, weights.run_id
            self._reader.pin_again(weights.version)  # for `keep`
            weights.close()
            self._settle()
        return pair

    def _close_streams(self) -> None:
        for weights in self._streams:
            weights.close()

    def _settle(self) -> None:
        """Let go of all but the version held, and tell the publisher which that is."""
        self._reader.entry.note(self._held)
        self._reader.unpin(keeping=self._held if self._keep else 0)

    def _is_satisfied(self, at_least: int | None) -> bool:
        if at_least is None or self._held < at_least:
            return False
        return not self._awaits_restart  # A dead run's numbers say nothing about the next.

    @property
    def _awaits_restart(self) -> bool:
        return self._follow and self._reader.has_died

    def _pin(self, deadline: float, at_least: int | None) -> Slot | None:
        """The version to apply, or None if the time is up."""
        while True:
            if self._awaits_restart:
                self._join_successor()
            least = max(at_least or 1, self._held + 1)
            if self._target.run_id not in ("", self._reader.manifest.run_id):
                least = 1
            try:
                slot = self._reader.pin_from(least, deadline)
            except PeerGoneError as error:
                self._reader.forget_before(self._held)
                if error.closed or not self._follow:
                    error.add_note(f"The target keeps version {self.version}.")
                    raise
                slot = None
            if slot is None:
                self._calls.require_open()  # Closing the subscriber ends the wait in the same way.
            if slot or time.monotonic() >= deadline:
                return slot
            time.sleep(0.05)

    def _join_successor(self) -> None:
        dead = self._reader
        with contextlib.suppress(PeerGoneError):  # There is none yet.
            self._join(0.0)
            dead.close()
        self._calls.require_open()  # A close in another thread may have stopped only the dead one.

    def _pull_together(self, ranks: Ranks, deadline: float, at_least: int | None) -> int | None:
        asked, satisfied = zip(*ranks.together(lambda: (at_least, self._is_satisfied(at_least))), strict=True)
        if all(satisfied):
            return self.version

        def look() -> tuple[int, str]:
            slot = self._pin(deadline, max(filter(None, asked), default=None))
            return slot.version if slot else 0, self._reader.manifest.run_id

        while True:
            # The publisher may have moved on between the ranks' looks. The oldest is pinned by whoever saw it.
            oldest, run_id = min(ranks.together(look))
            if not oldest:
                return None
            slot = self._reader.pin_again(oldest) if run_id == self._reader.manifest.run_id else None
            if all(ranks.together(partial(bool, slot))) and slot:
                break
            self._settle()
        try:
            ranks.together(partial(self._apply, slot))
        except BaseException as error:
            self._target.version = 0
            error.add_note("The ranks may now hold different versions, so .version is 0.")
            raise
        return self.version

    def _apply_or_go_back(self, slot: Slot) -> None:
        held = self._held
        try:
            self._apply(slot)
        except HalfWrittenError as error:
            earlier = self._reader.pin_again(held)
            if earlier is None:
                raise
            self._apply(earlier)
            raise error.__cause__ or error from None

    def _apply(self, slot: Slot) -> None:
        try:
            self._target.apply(slot)
        finally:
            self._require_intact(slot)

    def _require_intact(self, slot: Slot) -> None:
        """Raise if the publisher took its GPU's memory with it. Memory that is lost never comes back."""
        if self._reader.is_readable(slot):
            return
        with contextlib.suppress(RuntimeError):
            if slot.on_card is not None and slot.on_card[:STAMP_BYTES].eq(STAMP).all():
                return
        self._target.version = 0
        raise PeerGoneError(
            f"Publisher {self._name!r} died while its GPU was being read, so the target holds no whole "
            "version and .version is 0. Subscribe to a new publisher."
        )

    def verify(self) -> None:
        """Compare the target with its version, bit for bit.

        Raises:
            WeightMismatchError: it names each entry that differs.
        """
        refuse(
            f"The target differs from version {self.version} of publisher {self._name!r} in:",
            self._calls.run(partial(self._with_held_version, self._target.differing)),
            "Something changed these after pull(). A forward pass in training mode changes buffers.",
        )

    def reload(self) -> None:
        """Apply the version held once more, for a target that has lost it, as an engine may in its sleep.

        Raises:
            DevsafeError: that version has left shared memory. Subscribe with `keep=True` to prevent that.
        """
        self._calls.run(partial(self._with_held_version, self._apply))

    def _with_held_version(self, use: Callable[[Slot], Any]) -> Any:
        if not self.version:
            raise DevsafeError("The target holds no version yet. Call pull() first.")
        try:
            return use(self._pin_again(self._held))
        finally:
            self._settle()

    def _pin_again(self, version: int) -> Slot:
        slot = self._reader.pin_again(version)
        if slot is None:
            raise DevsafeError(
                f"Version {version or self.version} has left shared memory, or was never published. Make this call "
                "right after pull() or publish(), or subscribe with keep=True."
            )
        return slot

    def close(self) -> None:
        """Leave. The target keeps its weights. A pull that is waiting in another thread raises."""
        self._calls.close(self._release, interrupt=lambda: self._reader.stop())

    def _release(self) -> None:
        self._close_streams()
        self._reader.close()
        if self._ranks:
            self._ranks.close()

    def _after_fork(self) -> None:
        if self._target.is_mixed:  # Another thread was writing, and does not exist here.
            self._target.version = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("A WeightSubscriber stays in its process. Subscribe by name in the other one.")
