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
    """The worker's side of a weight sync: keeps `target` up to date with a `WeightPublisher`.

    A pull does what `target.load_state_dict(source.state_dict())` would have done when the version was published.
    It is a context manager, and cannot be pickled. If the target holds DTensors, every rank of their mesh makes the
    subscriber and calls `pull`, and all get the same version.

    Args:
        name: The publisher's `name`. It must run on this machine, as the same user.
        target: An `nn.Module`, a nested mapping of tensors or a TensorDict, which is updated in place. Or a
            function, such as an engine's `load_weights`, which each pull calls with an iterator of `(name, tensor)`
            pairs. With no target, call `stream` instead of `pull`.
        copy: If False, contiguous CPU tensors point at the version in shared memory, copy-on-write, so workers on
            one version share one copy of it.
        keep: Hold the version in shared memory until the next pull, so that `verify` and `reload` work however
            far the publisher runs ahead. That can cost one more copy of the model.
        timeout: The most seconds to wait for the publisher to start. None waits for ever.
        strict: True needs the same names on both sides. With `"source"` the target may hold more, as for a LoRA
            adapter. With False, names that only one side has are left alone and listed in a warning.
        cast: Convert floating-point tensors to the target's dtypes. Otherwise another dtype is an error.
        follow: Outlive a publisher that dies. `pull` then waits for a new one of the same name, and takes its
            latest version whatever the number.

    Raises:
        PeerGoneError: No such publisher started in time.
        WeightMismatchError: The target's names, shapes or dtypes do not fit. The message lists them all.
        DeviceResolutionError: The publisher uses `"ipc"`, and this process does not see its GPU.
        DevsafeError: The target holds something that cannot be written, such as a meta tensor.
        TypeError: `target` is of another kind.
        ValueError: The target is empty, or `strict` or `timeout` is invalid.

    Example:
        >>> import torch, devsafe
        >>> worker = {"bias": torch.zeros(2, dtype=torch.float16, device="cuda:1")}
        >>> with devsafe.WeightPublisher({"bias": torch.ones(2)}) as publisher:  # usually in another process
        ...     with devsafe.WeightSubscriber(publisher.name, worker, cast=True) as subscriber:
        ...         publisher.publish(), subscriber.pull(timeout=5)
        (1, 1)
        >>> worker
        {'bias': tensor([1., 1.], device='cuda:1', dtype=torch.float16)}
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
        """The version that the target holds. It is 0 before the first, and after a failure that left a mix."""
        return self._target.version

    @property
    def run_id(self) -> str | None:
        """The `run_id` of the publisher whose version the target holds, or None while `version` is 0."""
        return self._target.run_id if self.version else None

    @property
    def latest(self) -> int:
        """The newest version published, or 0. Reading it applies nothing and never waits."""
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
        """A read-only mapping from each published name, in the source's order, to its `shape` and `dtype`."""
        return MappingProxyType(self._reader.manifest.extents)

    def pull(self, timeout: float | None = 0.0, *, at_least: int | None = None) -> int | None:
        """Apply the latest version to the target, skipping any between.

        When it returns or raises, even on Ctrl-C, the target holds the whole version that `version` names, unless
        that is 0. During the call the target is a mix, so pull between forward passes.

        Args:
            timeout: The most seconds to wait for a newer version. None waits for ever.
            at_least: Apply no version below this one, and return at once if the one held is high enough. With
                `follow=True`, a restarted publisher's latest version is applied whatever its number.

        Returns:
            The version now held, or None if nothing new enough came in time.

        Raises:
            PeerGoneError: The publisher has closed or died, which its `closed` tells apart, and its last version
                has been pulled.
            WeightMismatchError: The target no longer fits. Nothing was written.
            SharedMemoryError: The publisher has closed, and had no room to keep its last version.
            DevsafeError: The subscriber is closed or has no target, or the target's own code raised, or a target
                function returned before it had read every pair.

        Example:
            >>> import torch, devsafe
            >>> with devsafe.WeightPublisher(torch.nn.Linear(4, 2)) as publisher:
            ...     subscriber = devsafe.WeightSubscriber(publisher.name, torch.nn.Linear(4, 2))
            ...     publisher.publish(), publisher.publish()
            ...     subscriber.pull(), subscriber.pull(), subscriber.pull(at_least=1)
            (1, 2)
            (2, None, 2)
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
        """Iterate over the latest version's `(name, tensor)` pairs. This is for a subscriber with no target.

        The iterator gives one whole version, whatever the publisher does meanwhile, and you may change or keep its
        tensors. The subscriber's `version` is 0 from the first pair on, and the new number once the iterator has
        ended. Closing or dropping it earlier, or calling `stream` again, leaves the version untaken.

        Args:
            timeout: The most seconds to wait for a newer version than the one held. None waits for ever.
            version: Give this version and no other, even if it is held already, so that several ranks take the same.

        Returns:
            The iterator, or None if no version came in time. It is a context manager, and has `version`, `run_id`
            and `close()`.

        Raises:
            PeerGoneError: The publisher has closed or died, and its last version has been taken.
            DevsafeError: `version` has left shared memory, or the subscriber is closed or has a target.

        Example:
            >>> import torch, devsafe
            >>> with devsafe.WeightPublisher(torch.nn.Linear(4, 2)) as publisher:
            ...     subscriber = devsafe.WeightSubscriber(publisher.name)
            ...     version = publisher.publish()
            ...     with subscriber.stream(timeout=5) as weights:
            ...         [(name, tuple(tensor.shape)) for name, tensor in weights]
            [('weight', (2, 4)), ('bias', (2,))]
            >>> subscriber.version
            1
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
        """Compare the target with the version that it holds, bit for bit.

        Version 5 stays in shared memory until the publisher starts on version 7. So call this right after `pull`,
        or subscribe with `keep=True`.

        Raises:
            WeightMismatchError: Some entries differ. The message names each.
            DevsafeError: No version is held, that version has left shared memory, or there are no tensors to
                compare because the target is a function or None.

        Example:
            >>> import torch, devsafe
            >>> worker = torch.nn.Linear(4, 2)
            >>> with devsafe.WeightPublisher(torch.nn.Linear(4, 2)) as publisher:
            ...     subscriber = devsafe.WeightSubscriber(publisher.name, worker)
            ...     versions = publisher.publish(), subscriber.pull()
            ...     worker.bias.data += 1
            ...     subscriber.verify()
            Traceback (most recent call last):
            devsafe...WeightMismatchError: The target differs from version 1 of publisher ... in:
              bias
            ...
        """
        refuse(
            f"The target differs from version {self.version} of publisher {self._name!r} in:",
            self._calls.run(partial(self._with_held_version, self._target.differing)),
            "Something changed these after pull(). A forward pass in training mode changes buffers.",
        )

    def reload(self) -> None:
        """Apply the version held once more, to a target that has lost it, as an engine may while it sleeps.

        Raises:
            DevsafeError: There is no target, no version is held, or that version has left shared memory, which
                `keep=True` prevents.

        Example:
            >>> import torch, devsafe
            >>> worker = {"bias": torch.zeros(2)}
            >>> with devsafe.WeightPublisher({"bias": torch.ones(2)}) as publisher:
            ...     subscriber = devsafe.WeightSubscriber(publisher.name, worker, keep=True)
            ...     versions = publisher.publish(), subscriber.pull()
            ...     worker["bias"] *= 0
            ...     subscriber.reload()
            >>> worker
            {'bias': tensor([1., 1.])}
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
        """Release the shared memory, from any thread or a signal handler. The target keeps its weights.

        A `pull` that is waiting in another thread raises `DevsafeError`.

        Example:
            >>> import torch, devsafe
            >>> with devsafe.WeightPublisher(torch.nn.Linear(4, 2)) as publisher:
            ...     subscriber = devsafe.WeightSubscriber(publisher.name, torch.nn.Linear(4, 2))
            ...     subscriber.close()
            ...     publisher.subscribers
            []
        """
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
