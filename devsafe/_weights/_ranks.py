"""The ranks of a sharded source or target, talking among themselves.

They have a gloo group of their own. It needs no GPU, leaves the trainer's groups alone, and fails at once when
a rank dies, where NCCL would hang until its watchdog.
"""

import contextlib
import datetime
import hashlib
import pickle
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from devsafe._core._backend import HOST
from devsafe._core._errors import DevsafeError, PeerGoneError
from devsafe._core._torch_private import default_store
from devsafe._core.tensors._bytes import memory_of
from devsafe._core.tensors._shards import Sharding
from devsafe._ipc import _system

# How long a rank waits for a living one to reach the same call: torch's default for a collective.
_TIMEOUT = datetime.timedelta(minutes=30)
# How long it waits for one whose last attempt has failed, in case that was at something else.
_GRACE_SECONDS = 10

# How many groups this process has made with each list of ranks. Its peers have counted the same.
_made: Counter[str] = Counter()
_inherited: list[Any] = []


@contextlib.contextmanager
def reporting_failure() -> Iterator[None]:
    """Around the first look at a model. A rank that fails there does not even know which others wait for it."""
    _report("")
    try:
        yield
    except BaseException as error:
        _report(repr(error))
        raise


def _report(failure: str) -> None:
    if dist.is_available() and dist.is_initialized():
        with contextlib.suppress(dist.DistError):  # The rank that holds the store has gone.
            default_store().set(f"devsafe/failure/{dist.get_rank()}", failure)


def mesh_ranks(shardings: Iterable[Sharding]) -> list[int]:
    meshes = {sharding.mesh for sharding in shardings}
    groups = [set(mesh.mesh.flatten().tolist()) for mesh in meshes]
    largest = max(groups, key=len)
    if dist.get_rank() not in largest or not all(group <= largest for group in groups):
        raise DevsafeError(
            f"The DTensors are on the ranks {groups}, and no one mesh holds all of those and this rank. "
            "Pass each mesh's tensors apart, on that mesh's ranks."
        )
    return sorted(largest)


class Ranks:
    """`ranks` are global ranks, and each of them must make this. `index` is this one's position."""

    def __init__(self, ranks: list[int]) -> None:
        self.ranks, self.index = ranks, ranks.index(dist.get_rank())
        digest = hashlib.sha256(repr(ranks).encode()).hexdigest()[:16]
        store = dist.PrefixStore(f"devsafe/{digest}/{_made[digest]}", default_store())
        try:
            self._wait_for_all(store)
            _made[digest] += 1
            self._group: Any = dist.ProcessGroupGloo(store, self.index, len(ranks), _TIMEOUT)
        except dist.DistError as error:
            raise PeerGoneError(
                f"Another rank has ended before all could meet. torch says: {error}"
            ) from None
        _system.after_fork(self._leave_to_parent)

    def _wait_for_all(self, store: Any) -> None:
        started, own = time.monotonic(), f"here/{dist.get_rank()}"
        store.set(own, "")
        try:
            for rank in self.ranks:
                while not store.check([f"here/{rank}"]):
                    waited = time.monotonic() - started
                    if waited > _TIMEOUT.total_seconds():
                        raise PeerGoneError(
                            f"Rank {rank} has not come. Every rank of the mesh must make this call."
                        )
                    if waited > _GRACE_SECONDS:
                        _require_no_failure(rank)
                    time.sleep(min(waited / 10, 0.5))
        except BaseException:
            store.delete_key(own)
            raise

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
                raise DevsafeError(
                    f"Rank {rank} failed, so the call failed on every rank. It says: {outcome}"
                )
        return [outcome for _, outcome in outcomes]

    def from_first(self, value: Any) -> Any:
        """The first rank's `value`."""
        return self._gather(value if self.index == 0 else None)[0]

    def _gather(self, value: Any) -> list[Any]:
        """torch's all_gather_object takes only the groups that it has made itself."""
        message = pickle.dumps(value)
        longest = torch.tensor(len(message), device=HOST)
        self._run(lambda group: group.allreduce(longest, dist.ReduceOp.MAX))
        own = torch.frombuffer(bytearray(message.ljust(int(longest))), dtype=torch.uint8)
        frames = [torch.empty_like(own) for _ in self.ranks]
        self._run(lambda group: group.allgather([frames], [own]))
        return [pickle.loads(memory_of(frame)) for frame in frames]

    def broadcast(self, bucket: Tensor, index: int) -> None:
        self._run(lambda group: group.broadcast(bucket, index))

    def _run(self, start: Callable[[Any], Any]) -> None:
        cause = "its connections are closed"
        try:
            if self._group is not None:
                start(self._group).wait()
                return
        except RuntimeError as error:
            cause = str(error)
        except BaseException:
            self.close()
            raise
        # Closing tells the ranks that were waiting for this one and not for the dead one.
        self.close()
        raise PeerGoneError(
            "Another rank has closed its publisher or subscriber, died or stopped calling it. "
            f"Close this one, and make a new one on every rank. gloo says: {cause}"
        )

    @property
    def is_closed(self) -> bool:
        return self._group is None

    def close(self) -> None:
        self._group = None

    def _leave_to_parent(self) -> None:
        # Destroying the group would wait for threads that a forked child does not have.
        _inherited.append(self._group)
        self.close()


def _require_no_failure(rank: int) -> None:
    key = f"devsafe/failure/{rank}"
    if default_store().check([key]) and default_store().get(key):
        raise DevsafeError(
            f"Rank {rank} failed before the ranks met. It says: {default_store().get(key).decode()}"
        )
