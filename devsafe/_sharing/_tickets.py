"""Decides how long a parcel's memory lives, when its sender cannot know who will receive it.

A parcel in shared memory is one file. Every claim on it is a hard link, so the file system counts:

    OWNER.7                      the parcel; OWNER is the sending process's region
    OWNER.7.ticket-X             a pickled parcel that has not arrived yet
    OWNER.7.hold-X.HOLDER        a process that may still open the parcel's device handles

A receiver maps the file and removes its ticket. A mapping outlives the names, costs no descriptor and ends
with its process. Device memory is kept by the sender, until only the first name is left.
"""

import contextlib
import itertools
import multiprocessing.util
import os
import secrets
import threading
import time
from typing import Any

import torch

from devsafe._errors import PeerGoneError
from devsafe._shared_memory import Region, sweep

_POLL_SECONDS = 0.1
_LINGER_SECONDS = 1.0

_lock = threading.Lock()
_numbers = itertools.count()
_region: Region | None = None
_kept: dict[str, Any] = {}  # device buffers, by their parcel's name
_collector: threading.Thread | None = None


def _own_region() -> Region:
    global _region
    with _lock:
        if _region is None:
            sweep()
            _region = Region.create("parcels", 1)
            # Forked workers skip atexit. This runs after their queues have been flushed.
            multiprocessing.util.Finalize(None, _leave, (_region,), exitpriority=-100)
        return _region


def _leave(region: Region) -> None:
    """A worker that exits right after sending gives its parcels time to arrive, for as long as some do."""
    left, deadline = -1, 0.0
    while tickets := sum(".ticket-" in suffix for suffix in region.parts()):
        if tickets != left:
            left, deadline = tickets, time.monotonic() + _LINGER_SECONDS
        elif time.monotonic() > deadline:
            break
        time.sleep(0.01)
    region.close()


def create(nbytes: int) -> tuple[str, torch.Tensor]:
    """A new parcel file: its name and its bytes."""
    collect()
    part = _own_region().create_part(str(next(_numbers)), nbytes)
    part.close()
    return part.name, part.bytes


def attach(name: str, nbytes: int) -> torch.Tensor:
    return torch.from_file(name, shared=False, size=nbytes, dtype=torch.uint8, device="cpu")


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
        with contextlib.suppress(OSError):
            os.unlink(claim)


def _claims(name: str) -> list[str]:
    folder, prefix = os.path.split(f"{name}.")
    return [os.path.join(folder, file) for file in os.listdir(folder) if file.startswith(prefix)]


def cancel_tickets(name: str) -> None:
    for claim in _claims(name):
        if claim.startswith(f"{name}.ticket-"):
            release(claim)


def is_alive(name: str) -> bool:
    """Whether this file exists and the process that owns it is running."""
    try:
        region = Region(name)
    except PeerGoneError:
        return False
    with contextlib.closing(region):
        return region.owner_alive()


def keep(name: str, buffers: Any) -> None:
    """Keep device buffers alive while anything claims the parcel `name`."""
    global _collector
    with _lock:
        _kept[name] = buffers
        if _collector is None:
            _collector = threading.Thread(target=_collect_until_done, name="devsafe-parcels", daemon=True)
            _collector.start()


def kept(name: str) -> Any:
    """The device buffers of a parcel that this very process sent. None for any other."""
    return _kept.get(name)


def collect() -> None:
    for name in list(_kept):
        with contextlib.suppress(FileNotFoundError):
            if os.stat(name).st_nlink > 1:
                continue
        # The name goes first: a receiver trusts what it has read only if the name is still there afterwards.
        release(name)
        _kept.pop(name, None)


def _release_dead_holders() -> None:
    if _region is None:
        return
    folder = os.path.dirname(_region.name)
    holds = {suffix: suffix.rpartition(".")[2] for suffix in _region.parts() if ".hold-" in suffix}
    dead = {holder for holder in set(holds.values()) if not is_alive(os.path.join(folder, holder))}
    for suffix, holder in holds.items():
        if holder in dead:
            release(f"{_region.name}.{suffix}")


def _collect_until_done() -> None:
    global _collector
    while True:
        time.sleep(_POLL_SECONDS)
        with contextlib.suppress(OSError):  # Out of descriptors, say. The next round tries again.
            _release_dead_holders()
            collect()
        with _lock:
            if not _kept:
                _collector = None
                return


def _after_fork() -> None:
    global _lock, _region, _collector
    _lock, _region, _collector = threading.Lock(), None, None
    # A child must neither use nor free its parent's device memory.
    _inherited.extend(_kept.values())
    _kept.clear()


_inherited: list[Any] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
