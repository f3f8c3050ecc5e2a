"""The ranks of a sharded source, talking among themselves.

They have a gloo group of their own. It needs no card, leaves the trainer's groups alone, and fails at once when
a rank dies, where NCCL would hang until its watchdog.
"""

import datetime
import hashlib
import itertools
import pickle
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from devsafe._core import _torch_private
from devsafe._core._backend import HOST
from devsafe._core._errors import DevsafeError, PeerGoneError
from devsafe._core.tensors._bytes import memory_of
from devsafe._ipc import _system

# How long a rank waits for a living one to reach the same call: torch's default for a collective.
_TIMEOUT = datetime.timedelta(minutes=30)
# A message that fits in this needs one round, not two.
_SHORT_BYTES = 120

# How many groups this process has made with each list of ranks. Its peers have counted the same.
_made: dict[tuple[int, ...], Any] = defaultdict(itertools.count)


class Ranks:
    """`ranks` are global ranks, and each of them must make this. `index` is this one's position."""

    def __init__(self, ranks: list[int]) -> None:
        self.ranks, self.index = ranks, ranks.index(dist.get_rank())
        digest = hashlib.sha256(repr(ranks).encode()).hexdigest()[:16]
        prefix = f"devsafe/{digest}/{next(_made[tuple(ranks)])}"
        store = dist.PrefixStore(prefix, _torch_private.default_store())
        self._group: Any = dist.ProcessGroupGloo(store, self.index, len(ranks), _TIMEOUT)
        _system.after_fork(self._leave_to_parent)

    def together(self, step: Callable[[], Any]) -> list[Any]:
        """Run `step` on every rank, and give each rank's result. If it fails on one, it raises on all."""
        try:
            result = step()
        except Exception as error:
            self._gather((False, f"{type(error).__name__}: {error}"))
            raise
        except BaseException:
            self.close()  # This process is leaving, and the others must not wait for it.
            raise
        outcomes = self._gather((True, result))
        for rank, (succeeded, outcome) in zip(self.ranks, outcomes, strict=True):
            if not succeeded:
                raise DevsafeError(f"Rank {rank} failed, so nothing was published. It says: {outcome}")
        return [outcome for _, outcome in outcomes]

    def _gather(self, value: Any) -> list[Any]:
        message = pickle.dumps(value)
        frames = self._gather_bytes(len(message).to_bytes(8, "little") + message, 8 + _SHORT_BYTES)
        longest = max(int.from_bytes(frame[:8], "little") for frame in frames)
        if longest <= _SHORT_BYTES:
            return [pickle.loads(frame[8:]) for frame in frames]
        return list(map(pickle.loads, self._gather_bytes(message, longest)))

    def _gather_bytes(self, message: bytes, size: int) -> list[bytes]:
        own = torch.frombuffer(bytearray(message[:size].ljust(size)), dtype=torch.uint8)
        frames = [torch.empty(size, dtype=torch.uint8, device=HOST) for _ in self.ranks]
        self._run(lambda: self._group.allgather([frames], [own]))
        return [bytes(memory_of(frame)) for frame in frames]

    def broadcast(self, bucket: Tensor, index: int) -> None:
        self._run(lambda: self._group.broadcast(bucket, index))

    def _run(self, start: Callable[[], Any]) -> None:
        cause = "its connections are closed"
        try:
            if self._group is not None:
                start().wait()
                return
        except RuntimeError as error:
            cause = str(error)
        except BaseException:
            self.close()
            raise
        # Closing tells the ranks that were waiting for this one and not for the dead one.
        self.close()
        raise PeerGoneError(
            "Another rank of this publisher has closed it, died or stopped calling it. Subscribers keep the "
            f"last whole version. Close the publisher and make a new one on every rank. gloo says: {cause}"
        )

    def close(self) -> None:
        self._group = None

    def _leave_to_parent(self) -> None:
        # Destroying the group would wait for threads that a forked child does not have.
        _inherited.append(self._group)


_inherited: list[Any] = []
