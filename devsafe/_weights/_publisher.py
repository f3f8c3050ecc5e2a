"""The trainer's side of a weight sync."""

import secrets
import threading
from typing import NoReturn, Self

import torch
from torch import Tensor

from devsafe._errors import DevsafeError
from devsafe._weights import _extra_state
from devsafe._weights._channel import Writer
from devsafe._weights._manifest import Manifest, refuse
from devsafe._weights._packing import Block, Copier
from devsafe._weights._state import Fingerprint, State, Weights


class WeightPublisher:
    """Offers versions of `source` to every `WeightSubscriber` on this machine that knows `name`.

    `source` is an nn.Module, a mapping of tensors or a TensorDict. Its keys, shapes and dtypes are fixed now.
    `dtype` is the type in which its floating-point tensors travel. Nothing is visible until `publish`.
    """

    def __init__(self, source: Weights, *, name: str | None = None, dtype: torch.dtype | None = None) -> None:
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise TypeError(f"dtype must be a floating-point type such as torch.bfloat16, not {dtype!r}.")
        self._name = secrets.token_hex(8) if name is None else name
        self._state, self._dtype = State(source), dtype
        self._manifest = Manifest.describe(self._state, dtype)
        self._planned: Fingerprint | None = None
        self._lock = threading.RLock()
        nbytes = self._manifest.nbytes + len(_extra_state.dump(self._state.extras))
        self._writer: Writer | None = Writer(self._name, self._manifest, nbytes)

    @property
    def name(self) -> str:
        """What a subscriber needs in order to join."""
        return self._name

    def publish(self) -> int:
        """Make what the source holds now the latest version, and return its number. Waits for nobody."""
        with self._lock:
            if self._writer is None:
                raise DevsafeError(f"Publisher {self._name!r} is closed.")
            tensors = self._state.read()
            self._plan(tensors)
            extra, start = _extra_state.dump(self._state.extras), self._manifest.nbytes

            def fill(block: Block) -> None:
                self._copier.pack(tensors, block)
                block.memory[start : start + len(extra)] = extra

            return self._writer.write(start + len(extra), fill)

    def _plan(self, tensors: list[Tensor]) -> None:
        if self._planned and self._planned.matches(self._state, tensors):
            return
        self._planned = None
        pairs, problems = self._manifest.match(self._state, tensors, self._dtype)
        routes = {}
        for group, entries in pairs:
            problems += [
                f"{' and '.join(entry.names)}: no longer tied" for entry in entries if entry in routes
            ]
            routes.update(dict.fromkeys(entries, group[0]))
        refuse(
            f"The source of publisher {self._name!r} has changed its layout, so nothing was published:",
            problems,
            "Make a new WeightPublisher for the new layout.",
        )
        self._copier = Copier(list(routes.items()), tensors)
        self._planned = Fingerprint(self._state, tensors)

    def close(self) -> None:
        """Give up the name and the shared memory. Subscribers keep their weights and get PeerGoneError."""
        with self._lock:
            if self._writer is not None:
                self._writer.close()
                self._writer = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("A WeightPublisher stays in its process. Send its .name, and subscribe with that.")
