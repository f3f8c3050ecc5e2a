"""Decides how long a parcel's memory lives, when its sender cannot know who will receive it.

A parcel in shared memory is one file. Every claim on it is a hard link, so the file system counts:

    OWNER.7                      the parcel; OWNER is the sending process's region
    OWNER.7.ticket-X             a pickled parcel that has not arrived yet
    OWNER.7.hold-X.HOLDER        a process that may still open the parcel's device handles

A receiver maps the file and removes its ticket. A mapping outlives the names, costs no descriptor and ends
with its process. Device memory is kept by the sender, until only the first name is left. A sender that exits
with tickets out leaves them to a keeper.

Windows removes none of a file's names while it is mapped. There, each process keeps a copy instead.
"""

import contextlib
import functools
import itertools
import multiprocessing.util
import os
import secrets
import threading
import time
from collections import OrderedDict
from typing import Any

import torch

from devsafe._core._errors import SharedMemoryError
from devsafe._ipc import _keeper, _regions, _removal, _system
from devsafe._ipc._regions import Region

_POLL_SECONDS = 0.1

_lock = threading.RLock()
_numbers = itertools.count()
_region: Region | None = None
_kept: dict[str, Any] = {}  # device buffers, by their parcel's name
_dropped: OrderedDict[str, None] = OrderedDict()  # those of them that only other processes still claim
_collector: threading.Thread | None = None


def _own_region() -> Region:
    global _region
    with _lock:
        if _region is None:
            _regions.sweep()
            _region = Region.create("parcels", 1)
            prepare_for_exit(os.getpid())
        return _region


@functools.cache
def prepare_for_exit(pid: int) -> None:
    """Call this before a parcel can be queued: the queue may pack it only while the process exits."""
    # Forked workers skip atexit. These run before their queues are flushed and closed, and after.
    pipes: list[int] = []
    multiprocessing.util.Finalize(None, lambda: pipes.extend(_keeper.own_pipes()), exitpriority=100)
    multiprocessing.util.Finalize(None, _leave, (pipes,), exitpriority=-100)


def _leave(pipes: list[int]) -> None:
    region = _region
    if region is None:
        return
    suffixes = region.parts()
    # Device memory ends with this process, so its tickets are worth nothing.
    on_cards = {name.rpartition(".")[2] for name in _kept}
    tickets = {suffix for suffix in suffixes if ".ticket-" in suffix and suffix.split(".")[0] not in on_cards}
    for suffix in set(suffixes) - tickets:
        release(f"{region.name}.{suffix}")
    if tickets and _keeper.start(region.name, region.fileno(), pipes):
        region.abandon()
    else:
        region.close()


def create(nbytes: int) -> tuple[str, torch.Tensor]:
    """A new parcel file: its name and its bytes."""
    # A few each time, so that memory stays flat in a fast loop and the cost does not grow with the backlog.
    for _ in range(4):
        with contextlib.suppress(KeyError):
            collect(_dropped.popitem(last=False)[0])
    part = _own_region().create_part(str(next(_numbers)), nbytes)
    part.close()
    return part.name, part.bytes


def can_keep_mapping() -> bool:
    """Whether this process's parcel files can lose their names while they are mapped."""
    return _removes_mapped_files(_own_region())


@functools.lru_cache(maxsize=1)
def _removes_mapped_files(region: Region) -> bool:
    # This depends on the file system: under WSL2, Windows' drives keep Windows' rule.
    trial = region.create_part(str(next(_numbers)), 1)
    trial.close()
    is_removed = _removal.remove(trial.name)
    del trial
    _removal.retry()
    return is_removed


def attach(name: str, nbytes: int, keep_mapping: bool = True) -> torch.Tensor:
    memory = torch.from_file(name, shared=False, size=nbytes, dtype=torch.uint8, device="cpu")
    if keep_mapping:
        return memory
    return memory.clone()


def ticket(name: str) -> str:
    return _link(name, f"ticket-{secrets.token_hex(8)}")


def hold(name: str) -> str:
    """A claim that lapses if this process dies."""
    return _link(name, f"hold-{secrets.token_hex(8)}.{os.path.basename(_own_region().name)}")


def _link(name: str, suffix: str) -> str:
    os.link(name, f"{name}.{suffix}")
    return f"{name}.{suffix}"


def release(claim: str, pid: int | None = None) -> None:
    """Give up a claim. With `pid`, only in that process: a forked child inherits it but does not own it."""
    if pid in (None, os.getpid()):
        _removal.remove(claim)


def is_alive(name: str) -> bool:
    """Whether this file exists and the process that owns it is running."""
    return _regions.is_owned(name) and os.path.exists(name)


def keep(name: str, buffers: Any) -> None:
    """Keep device buffers alive while anything claims the parcel `name`."""
    global _collector
    with _lock:
        _kept[name] = buffers
        if _collector is None:
            _collector = threading.Thread(target=_collect_until_done, name="devsafe-parcels", daemon=True)
            _collector.start()


def collect(name: str) -> None:
    """Free the parcel's device buffers if they are this process's and nothing claims them."""
    if name not in _kept:
        return
    with contextlib.suppress(FileNotFoundError):
        if os.stat(name).st_nlink > 1:
            _dropped[name] = None
            return
    # The name goes first: a receiver trusts what it has read only if the name is still there afterwards.
    if not _removal.remove(name):
        _dropped[name] = None
        return
    _dropped.pop(name, None)
    _kept.pop(name, None)


def _release_dead_holders() -> None:
    region = _own_region()
    folder = os.path.dirname(region.name)
    holds = {suffix: suffix.rpartition(".")[2] for suffix in region.parts() if ".hold-" in suffix}
    dead = {holder for holder in set(holds.values()) if not is_alive(os.path.join(folder, holder))}
    for suffix, holder in holds.items():
        if holder in dead:
            release(f"{region.name}.{suffix}")


def _collect_until_done() -> None:
    global _collector
    busy = 0.0
    while True:
        # However many parcels there are, this takes a small share of the time.
        time.sleep(max(_POLL_SECONDS, 20 * busy))
        started = time.thread_time()
        if _dropped:
            with contextlib.suppress(OSError, SharedMemoryError):  # Out of descriptors, say.
                _release_dead_holders()
                for name in list(_dropped):
                    collect(name)
        busy = time.thread_time() - started
        with _lock:
            if not _kept:
                _collector = None
                return


def _after_fork() -> None:
    global _lock, _region, _collector
    _lock, _region, _collector = threading.RLock(), None, None
    _kept.clear()
    _dropped.clear()


_system.after_fork(_after_fork)
