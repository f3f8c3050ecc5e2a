"""Hands a version to a function, such as an engine's `load_weights`."""

from collections.abc import Callable, Iterator
from typing import Any

from devsafe._core._backend import wait_for_cards
from devsafe._core._errors import DevsafeError, warn
from devsafe._weights import _extra_state
from devsafe._weights._channel import Slot
from devsafe._weights._manifest import Manifest
from devsafe._weights._targets import view_in

Loader = Callable[[Iterator[tuple[str, Any]]], object]


class Incoming(Iterator[tuple[str, Any]]):
    """The (name, tensor) pairs of the version numbered `version`, and then its extra state."""

    def __init__(self, slot: Slot, manifest: Manifest) -> None:
        self.version = slot.version
        self._extents = manifest.extents
        self._extras = _extra_state.load(slot.read_extra())
        self.names = [*self._extents, *self._extras]
        self.taken = 0
        self._slot: Slot | None = slot
        # What the function writes to a copy-on-write mapping harms no other subscriber.
        self._lease = None if slot.card else slot.region.lease()

    def __next__(self) -> tuple[str, Any]:
        if self._slot is None:
            raise DevsafeError("These weights can be read only until the target function returns.")
        if self.taken == len(self.names):
            raise StopIteration
        name = self.names[self.taken]
        if name in self._extras:
            value = self._extras[name]
        elif self._lease is not None:
            value = view_in(self._lease, self._slot.body, self._extents[name])
        else:
            # A card has no copy-on-write, so each tensor is cloned as it is asked for.
            value = self._extents[name].view(self._slot.buffer).clone()
        self.taken += 1
        return name, value

    def expire(self) -> None:
        self._slot = self._lease = None


class FunctionTarget:
    """`version` is the last that the function took whole, or 0."""

    def __init__(self, load: Loader, *, strict: bool) -> None:
        self._load, self._strict = load, strict
        self.version = 0
        self.is_mixed = False  # a call is under way

    def follow(self, name: str, manifest: Manifest) -> None:
        self._manifest = manifest

    def get_ready(self) -> None:
        pass

    def apply(self, slot: Slot) -> None:
        wait_for_cards()
        weights = Incoming(slot, self._manifest)
        try:
            self.is_mixed = True
            try:
                self._load(weights)
            finally:
                weights.expire()
                wait_for_cards()  # The function's own copies must land before the version is let go.
        except Exception as error:
            raise DevsafeError(f"The target function raised {error!r}. {self._give_up(weights)}") from error
        except BaseException as error:
            error.add_note(self._give_up(weights))
            raise
        if left := weights.names[weights.taken :]:
            early = f"The target function returned before {left[0]}, with {len(left):,} entries unread."
            if self._strict or not weights.taken:
                raise DevsafeError(
                    f"{early} {self._give_up(weights)} It must read them all before it returns."
                )
            warn(f"{early} With strict=False they are left alone.")
        self.version, self.is_mixed = weights.version, False

    def _give_up(self, weights: Incoming) -> str:
        """Say what the target holds now."""
        self.is_mixed = False
        if not weights.taken:
            return f"It had taken nothing of version {weights.version}, so .version is still {self.version}."
        self.version = 0
        return (
            f"It had taken {weights.taken:,} of {len(weights.names):,} entries of version {weights.version}, up to "
            f"{weights.names[weights.taken - 1]}, so it may hold a mix and .version is 0. Pull again to repair it."
        )

    def differing(self, slot: Slot) -> list[str]:
        raise DevsafeError(
            "verify() cannot see what a function has done with the weights. Compare them inside the function."
        )
