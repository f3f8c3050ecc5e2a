"""Decides how long a parcel's memory lives, when its sender cannot know who will receive it.

A parcel in shared memory is one file. Every claim on it is a hard link, so the file system counts:

    OWNER.7                      the parcel; OWNER is the sending process's region
    OWNER.7.ticket-X             a pickled parcel that has not arrived yet
    HOLDER.hold-X                a process that may still open the parcel's device handles; HOLDER is its region

A receiver maps the file and removes its ticket. A mapping outlives the names, costs no descriptor and ends
with its process. Device memory is kept by the sender, until only the first name is left.

A sender that exits with tickets out renames them, so that no sweep takes them. Nothing can tell when their last
receiver has gone. They are removed when the sender's parent exits, if it uses such parcels, or after a day.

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
from collections.abc import Iterator
from typing import Any

import torch

from devsafe._core._errors import SharedMemoryError
from devsafe._ipc import _regions, _removal, _system
from devsafe._ipc._regions import Region

_POLL_SECONDS = 0.1
_STEM = "@parcels-"
_LEFT_SECONDS = 24 * 3600

_lock = threading.RLock()
_numbers = itertools.count()
_region: Region | None = None
_kept: dict[str, Any] = {}  # device buffers, by their parcel's name
_dropped: OrderedDict[str, None] = OrderedDict()  # those of them that only other processes still claim
_on_exit: Any = None


def _own_region() -> Region:
    global _region
    with _lock:
        if _region is None:
            # Parcels alone: a killed publisher's last version must stay until its subscribers have seen it.
            _regions.sweep(_STEM)
            parent = multiprocessing.parent_process()
            _region = Region.create(f"{_STEM}{parent.pid if parent else 0}-", 1)
            _remove_unclaimed(_STEM, _LEFT_SECONDS)
        prepare_for_exit()
        return _region


def prepare_for_exit() -> None:
    global _on_exit
    # Forked workers skip atexit. This runs after their queues are flushed and their children have ended.
    if _on_exit is None or not _on_exit.still_active():
        _on_exit = multiprocessing.util.Finalize(None, _leave, exitpriority=-100)


def _leave() -> None:
    with contextlib.suppress(SharedMemoryError):  # The folder has gone.
        _remove_unclaimed(f"{_STEM}{os.getpid()}-", 0)
    if _region is None:
        return
    for path in _regions.paths(f"{_region.name}."):
        name, is_ticket, _ = path.rpartition(".ticket-")
        # Device memory ends with this process, so its tickets are worth nothing.
        if is_ticket and name not in _kept:
            with contextlib.suppress(OSError):  # It has just arrived.
                os.rename(path, left_behind(path))
    _region.close()


def left_behind(ticket: str) -> str:
    """What a ticket is called once its sender has exited."""
    folder, file = os.path.split(ticket)
    return os.path.join(folder, f"left-{file}")


def _remove_unclaimed(stem: str, seconds: float) -> None:
    for path in _regions.paths(left_behind(_regions.path_of(stem))):
        with contextlib.suppress(OSError):
            if time.time() - os.lstat(path).st_ctime >= seconds:
                os.unlink(path)


@contextlib.contextmanager
def new_file(nbytes: int) -> Iterator[tuple[str, torch.Tensor]]:
    """A new parcel file's name and bytes. It is removed if the block fails."""
    # A few each time, so that memory stays flat in a fast loop and the cost does not grow with the backlog.
    for _ in range(4):
        with contextlib.suppress(KeyError):
            collect(_dropped.popitem(last=False)[0])
    part = _own_region().create_part(str(next(_numbers)), nbytes)
    part.close()
    try:
        yield part.name, part.bytes
    except BaseException:
        release(part.name)
        raise


def can_keep_mapping() -> bool:
    """Whether this process's parcel files can lose their names while they are mapped."""
    return _removes_mapped_files(_own_region())


@functools.lru_cache(maxsize=1)
def _removes_mapped_files(region: Region) -> bool:
    # This depends on the file system: under WSL2, Windows' drives keep Windows' rule.
    trial = region.create_part(str(next(_numbers)), 1)
    trial.close()
    return _removal.remove(trial.name)


def attach(name: str, nbytes: int, keep_mapping: bool = True) -> torch.Tensor:
    with _system.open_file(name) as file:
        memory = torch.from_file(name, shared=False, size=nbytes, dtype=torch.uint8, device="cpu")
        # The bytes will be unpickled, and a name that has been removed is free for any user to take.
        if not os.path.samestat(os.fstat(file.fileno()), os.stat(name)):
            raise FileNotFoundError(name)
    if keep_mapping:
        return memory
    return memory.clone()


def ticket(name: str) -> str:
    return _link(name, f"{name}.ticket-")


def hold(name: str) -> str:
    """A claim that is a part of this process's region, so that a sweep removes it if the process dies."""
    return _link(name, f"{_own_region().name}.hold-")


def _link(name: str, stem: str) -> str:
    claim = stem + secrets.token_hex(8)
    os.link(name, claim)
    return claim


def release(claim: str, pid: int | None = None) -> None:
    """Give up a claim. With `pid`, only in that process: a forked child inherits it but does not own it."""
    if pid in (None, os.getpid()):
        _removal.remove(claim)


def is_alive(name: str) -> bool:
    """Whether this file exists and the process that owns it is running."""
    return _regions.is_owned(name) and os.path.exists(name)


def keep(name: str, buffers: Any) -> None:
    """Keep device buffers alive while anything claims the parcel `name`."""
    _kept[name] = buffers
    _start_collector(os.getpid())


@functools.cache
def _start_collector(pid: int) -> None:
    threading.Thread(target=_collect_for_ever, name="devsafe-parcels", daemon=True).start()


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


def _collect_for_ever() -> None:
    busy = 0.0
    while True:
        # However many parcels there are, this takes a small share of the time.
        time.sleep(max(_POLL_SECONDS, 20 * busy))
        started = time.thread_time()
        if _dropped:
            with contextlib.suppress(OSError, SharedMemoryError):  # Out of descriptors, say.
                _regions.sweep(_STEM)
                for name in list(_dropped):
                    collect(name)
        busy = time.thread_time() - started


def _after_fork() -> None:
    global _lock, _region, _on_exit
    _lock = threading.RLock()
    _region = _on_exit = None
    _kept.clear()
    _dropped.clear()


_system.after_fork(_after_fork)
