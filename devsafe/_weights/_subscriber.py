"""The worker's side of a weight sync."""

import mmap
from collections.abc import Mapping
from functools import partial
from types import MappingProxyType
from typing import NoReturn, Self

from torch import nn

from devsafe._core._errors import DevsafeError, PeerGoneError
from devsafe._core.tensors._layout import Extent
from devsafe._ipc import _system
from devsafe._weights._channel import STAMP, STAMP_BYTES, Slot, whole_number
from devsafe._weights._loaders import FunctionTarget, Loader
from devsafe._weights._manifest import refuse
from devsafe._weights._reader import Reader
from devsafe._weights._source import Weights
from devsafe._weights._targets import TensorTarget
from devsafe._weights._turns import Turns


class WeightSubscriber:
    """Keeps `target` up to date with the `WeightPublisher` called `name`.

    target: an nn.Module, a mapping of tensors or a TensorDict, which is updated in place; a DTensor in it takes
        its own slice. Or a function, which each pull calls with an iterator of (name, tensor) pairs.
    copy: if False, CPU tensors point at the shared version and are not copied.
    keep: the version held stays in shared memory, so that `verify` works however far the publisher runs ahead.
    timeout: how long to wait for the publisher to start; None is for ever.
    strict: if False, names that only one side has are left alone, with a warning that lists them.
    cast: convert floats to each target tensor's dtype.

    A pull writes what state_dict() holds and nothing else. Non-persistent buffers stay as they are,
    load_state_dict hooks do not run, and an adapter that has been merged into its base weights is not merged again.
    """

    def __init__(
        self,
        name: str,
        target: Weights | Loader,
        *,
        copy: bool = True,
        keep: bool = False,
        timeout: float | None = 0.0,
        strict: bool = True,
        cast: bool = False,
    ) -> None:
        self._name, self._keep = name, keep
        self._lease: mmap.mmap | None = None  # pins the version held, with `keep`
        self._target: TensorTarget | FunctionTarget
        if isinstance(target, nn.Module | Mapping):
            self._target = TensorTarget(target, copy=copy, strict=strict, cast=cast)
        elif callable(target):
            self._target = FunctionTarget(target, strict=strict)
        else:
            raise TypeError(
                "Expected an nn.Module, a mapping of tensors, a TensorDict or a function that takes tensors, "
                f"not {type(target).__name__}."
            )
        reader = Reader(name, timeout)
        self._manifest = MappingProxyType(reader.manifest.extents)
        self._target.follow(name, reader.manifest)
        self._turns = Turns(reader, Reader.close, f"This subscriber to {name!r}")
        _system.after_fork(self._after_fork)

    @property
    def version(self) -> int:
        """The version that the target holds, or 0 before the first."""
        return self._target.version

    @property
    def manifest(self) -> Mapping[str, Extent]:
        """Each published name, in the source's order, with its `.shape` and `.dtype`."""
        return self._manifest

    def pull(self, timeout: float | None = 0.0, *, at_least: int | None = None) -> int | None:
        """Apply the latest version and return its number, or None if nothing newer came in time.

        `timeout` is in seconds; None is for ever. With `at_least`, no version below that is applied, and the one
        held is returned at once if it is high enough. Raises PeerGoneError once the publisher has closed or died.
        """
        return self._turns.take(partial(self._pull, timeout, whole_number(at_least, "at_least")))

    def _pull(self, timeout: float | None, at_least: int | None, reader: Reader) -> int | None:
        if at_least is not None and self.version >= at_least:
            return self.version
        try:
            slot = self._pin(reader, at_least or self.version + 1, timeout)
            if slot is None:
                self._turns.require_open()  # Closing the subscriber ends the wait in the same way.
                return None
            self._target.apply(slot)
            if not reader.is_readable(slot):
                self._require_intact(slot)
            if self._keep:
                self._lease = slot.region.lease()
            return self.version
        finally:
            reader.unpin()

    def _pin(self, reader: Reader, least: int, timeout: float | None) -> Slot | None:
        try:
            return reader.pin_from(least, timeout, self._target.get_ready)
        except PeerGoneError as error:
            reader.forget_before(self.version)
            if reader.manifest.card:
                self._lease = None
            raise PeerGoneError(
                f"{error} The target keeps version {self.version}. "
                "To follow a restarted publisher, make a new WeightSubscriber."
            ) from None

    def _require_intact(self, slot: Slot) -> None:
        """The publisher has ended while its card was being read. Memory that is lost never comes back."""
        assert slot.on_card is not None
        if not slot.on_card[:STAMP_BYTES].eq(STAMP).all():
            self._target.version = 0
            raise PeerGoneError(
                f"Publisher {self._name!r} died while its card was being read, so the target holds no whole "
                "version and .version is 0. Subscribe to a new publisher."
            )

    def verify(self) -> None:
        """Compare the target with its version, bit for bit. WeightMismatchError names what differs."""
        refuse(
            f"The target differs from version {self.version} of publisher {self._name!r} in:",
            self._turns.take(self._differing),
            "Something changed these after pull(). A forward pass in training mode changes buffers.",
        )

    def _differing(self, reader: Reader) -> list[str]:
        if not self.version:
            raise DevsafeError("The target holds no version yet. Call pull() first.")
        try:
            slot = reader.pin_again(self.version)
            if slot is None:
                raise DevsafeError(
                    f"Version {self.version} has left shared memory, so it cannot be compared. "
                    "Call verify() right after pull(), or subscribe with keep=True."
                )
            return self._target.differing(slot)
        finally:
            reader.unpin()

    def close(self) -> None:
        """Leave. The target keeps its weights. A pull that is waiting in another thread raises."""
        self._turns.close(interrupt=Reader.stop)
        self._lease = None

    def _after_fork(self) -> None:
        # A child that never pulls would pin this version for as long as it lives.
        self._lease = None
        if self._target.is_mixed:  # Another thread was writing, and does not exist here.
            self._target.version = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("A WeightSubscriber stays in its process. Subscribe by name in the other one.")
