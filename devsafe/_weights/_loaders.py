"""Hands out a version as an iterator: to the caller, or to a function such as an engine's `load_weights`."""

import mmap
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch

from devsafe._core._backend import cards_in_use, has_streams, mark, staging_buffer, wait_for_cards
from devsafe._core._errors import DevsafeError, warn
from devsafe._core.tensors._bytes import copy_into
from devsafe._weights import _extra_state
from devsafe._weights._channel import Slot
from devsafe._weights._manifest import Manifest
from devsafe._weights._targets import view_in

Loader = Callable[[Iterator[tuple[str, Any]]], object]

# A reader that holds on to this many pinned copies is collecting the model, and gets views from then on.
_MOST_PINNED = 4


class Incoming(Iterator[tuple[str, Any]]):
    """The (name, tensor) pairs of the version numbered `version`, and then its extra state.

    It holds that version in shared memory by a lock of its own, until it is closed or dropped.
    `advance` is `read`, or a subscriber's bookkeeping around it.
    """

    def __init__(self, slot: Slot, manifest: Manifest, advance: Callable[[Any], Any]) -> None:
        self._advance = advance
        self.version, self.run_id = slot.version, manifest.run_id
        self._extents, self._homes = manifest.extents, manifest.homes
        self._extras: dict[str, Any] = {}
        if manifest.extras:
            self._extras, _ = _extra_state.load(slot.read_extra())
        self.names = [*self._extents, *self._extras]
        self._cards = list(filter(has_streams, cards_in_use()))
        self._pinned: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.taken = 0
        # What the reader writes to a copy-on-write mapping harms no other subscriber.
        self.held: tuple[Slot, mmap.mmap] | None = slot, slot.region.lease()

    def __next__(self) -> tuple[str, Any]:
        pair = self._advance(self)
        if pair is None:
            raise StopIteration
        return pair

    def read(self) -> tuple[str, Any] | None:
        if self.taken == len(self.names):
            return None
        if self.held is None:
            raise DevsafeError(
                "These weights can be read only until the target function returns, or until their iterator is "
                "closed, as the subscriber's next stream() does."
            )
        name = self.names[self.taken]
        if name in self._extras:
            value = self._extras[name]
        else:
            value = self._tensor(name, *self.held)
        self.taken += 1
        return name, value

    def _tensor(self, name: str, slot: Slot, lease: mmap.mmap) -> torch.Tensor:
        extent = self._extents[name]
        if slot.card:  # A GPU has no copy-on-write.
            copy = extent.view(slot.buffer).clone()
            mark(copy.device)()  # The iterator may be dropped, and the version let go, at any moment.
            return copy
        if len(self._pinned) == _MOST_PINNED:
            wait_for_cards()  # They may be held only until their uploads have landed.
        if self._cards and extent.nbytes and len(self._pinned) < _MOST_PINNED:
            # A GPU reads pinned memory ten times as fast, but cannot be given the version itself to change.
            memory = staging_buffer(extent.nbytes, self._cards[0])
            self._pinned.add(memory.untyped_storage())
            copy_into(memory, slot.buffer[extent.start : extent.start + extent.nbytes])
            return memory.view(extent.dtype).view(extent.shape)
        if self._homes[name] == name:
            return view_in(lease, slot.body, extent)
        return extent.view(slot.buffer).clone()  # The reader may have changed the first name of the tie.

    def close(self) -> None:
        """Let go of the version. Unless it was read to its end, it does not count as taken."""
        self.held = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class FunctionTarget:
    """`version` is the last that was taken whole, or 0. With no function, the caller reads the pairs."""

    def __init__(self, load: Loader | None, *, strict: bool) -> None:
        self._load, self._strict = load, strict
        self.version, self.run_id = 0, ""
        self.is_mixed = False  # a call is under way

    def follow(self, name: str, manifest: Manifest) -> None:
        self._manifest = manifest

    def apply(self, slot: Slot) -> None:
        if self._load is None:
            raise DevsafeError("With no target there is nothing to reload. Call stream(version=...).")
        wait_for_cards()
        weights = Incoming(slot, self._manifest, Incoming.read)
        try:
            self.is_mixed = True
            try:
                self._load(weights)
            finally:
                weights.close()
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
        self.version, self.run_id, self.is_mixed = weights.version, self._manifest.run_id, False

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
            "verify() cannot see what a function or a loop has done with the weights. Compare them there."
        )
