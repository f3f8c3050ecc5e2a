"""This process as a rank of its process groups: their own streams, and the folder where the ranks compare notes."""

import contextlib
import os
import socket
import uuid
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist

from devsafe.sanitizer.hooks import _private
from devsafe.sanitizer.report import _journal, _wording
from devsafe.sanitizer.report._findings import Finding
from devsafe.sanitizer.rules._ledger import Call, Ledger
from devsafe.sanitizer.rules._order import Order, Stream

# These work on the host, whatever the device of a tensor. The others queue kernels, as NCCL does.
HOST_BACKENDS = ("gloo", "mpi")


class Group:
    def __init__(self, rank: int, size: int, folder: Path | None) -> None:
        self.rank, self.size = rank, size
        self.folder = folder  # None if the ranks cannot meet
        # By device, and by peer for a send or a receive.
        self.streams: dict[tuple[str, int | None], Stream] = {}
        self.ledgers: dict[tuple[int, ...] | str, Ledger] = {}  # by (sender, receiver), or by backend


class Groups:
    def __init__(self, order: Order, report: Callable[[Finding], object]) -> None:
        self.order, self.report = order, report
        self._groups: weakref.WeakKeyDictionary[Any, Group] = weakref.WeakKeyDictionary()
        # Nothing counts sends, so they can be paired only by a check that has seen them all.
        self.sees_every_send = not (dist.is_available() and dist.is_initialized())
        # What waiting for a Work stands for: a Stream that has waited for the same. Futures have it in _works.py.
        self.futures: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self.handles: weakref.WeakKeyDictionary[Any, list[Stream]] = weakref.WeakKeyDictionary()

    def get(self, group: Any, check_folder: Path) -> Group:
        if group not in self._groups:
            self._groups[group] = Group(group.rank(), group.size(), _meet(group, check_folder))
        return self._groups[group]

    def known(self, group: Any) -> Group | None:
        return self._groups.get(group)

    def stream(self, group: Group, device: str, peer: int | None) -> Stream:
        """`device` is empty where a backend works on the host, so that no wait for a GPU covers it."""
        if (device, peer) not in group.streams:
            group.streams[device, peer] = self.order.collective_stream(device)
        return group.streams[device, peer]

    def ledger(self, group: Group, key: tuple[int, ...] | str) -> Ledger | None:
        if key not in group.ledgers and group.folder:
            path = group.folder / f"calls-{_journal.digest(key)}"
            with contextlib.suppress(FileNotFoundError):
                path.touch()
                if isinstance(key, tuple):
                    group.ledgers[key] = Ledger(path, key.index(group.rank), 2)
                else:
                    group.ledgers[key] = Ledger(path, group.rank, group.size)
        return group.ledgers.get(key)

    def compare(self, key: tuple[int, ...] | str, ledger: Ledger, call: Call) -> None:
        if rival := ledger.enter(call):
            self._report(key, ledger, *rival)

    def explain_failure(self) -> bool:
        """A backend has given up. Whether the ranks' calls say why, in a finding that has now been made."""
        ledgers = [entry for group in self._groups.values() for entry in group.ledgers.items()]
        if any(ledger.is_spoiled for _, ledger in ledgers):
            return True
        for key, ledger in ledgers:
            if (rival := ledger.fault()) and (rival[1] or isinstance(key, str)):
                ledger.is_spoiled = True
                self._report(key, ledger, *rival)
                return True
        return False

    def _report(self, key: tuple[int, ...] | str, ledger: Ledger, column: int, theirs: Call | None) -> None:
        ranks = key if isinstance(key, tuple) else range(ledger.size)
        self.report(_wording.mismatch({ranks[ledger.rank]: ledger.latest, ranks[column]: theirs}))


def _meet(group: Any, check_folder: Path) -> Path | None:
    """The first rank on this machine to come names the folder, through the group's own store.

    A store may outlive its group, and a check may begin at any call. So ranks meet only if they have come equally
    often, and after equally many calls.
    """
    try:
        store = group.get_group_store()
        if group.size() == 1 or store is None:
            return None
        visits = store.add(f"devsafe/visits/{group.rank()}", 1)
        calls = _private.calls_so_far(group)
        key = (
            f"devsafe/{socket.gethostname()}/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{visits}/{calls}"
        )
        folder = Path(store.compare_set(key, "", str(check_folder / f"group-{uuid.uuid4().hex}")).decode())
        folder.mkdir(exist_ok=True)
        (folder / f"rank-{group.rank()}").touch()
    except (RuntimeError, OSError):  # The store's server has gone, or the folder is in another container.
        return None
    return folder
