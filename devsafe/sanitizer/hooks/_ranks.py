"""Reports a rank that uses another's GPU. Which is its own, the library says, or else the program's own calls."""

import os
import threading
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch
import torch.distributed as dist

from devsafe.sanitizer import _library
from devsafe.sanitizer.hooks._groups import Group
from devsafe.sanitizer.report import _journal, _wording
from devsafe.sanitizer.report._findings import Finding, Site
from devsafe.sanitizer.report._sites import Place, site
from devsafe.sanitizer.report._wording import Selection

_Claim = tuple[list[str], str]  # a rank's own GPUs, and the reason


class Ranks:
    """Without Ray or a launcher, the ranks of the default group compare notes."""

    def __init__(self, report: Callable[[Finding], object]) -> None:
        self.report = report
        self._claim: _Claim | None = None
        self._selected: int | None = None
        self._in_thread = threading.local()
        self._in_collectives: int | None = None  # the GPU that it gave to NCCL first
        # By GPU, where nothing spoke against it at the time.
        self._first_uses: dict[int, tuple[str, Place, Selection]] = {}
        self._group: Group | None = None
        self._reported: set[tuple[int, str]] = set()

    def forget(self) -> None:
        """Look at the environment afresh at the next allocation."""
        self._claim = None
        self._first_uses.clear()

    def select(self, index: int) -> None:
        self._selected = self._in_thread.selected = index
        self._claim = None

    def change_group(self) -> None:
        self._group = self._in_collectives = self._claim = None
        self._reported.clear()

    def meet(self, group: Group, card: int | None) -> None:
        """This rank makes a collective in the default group, with a tensor on `card` if that tells anything."""
        if self._group is None or (self._in_collectives is None and card is not None):
            self._group, self._in_collectives = group, card
            self._compare_notes()

    def use(self, index: int, what: str, place: Place) -> None:
        """The process has taken memory on a GPU."""
        own, reason = self._claim = self._claim or self._certain_claim()
        if own and _name(index) not in own:
            self.report(
                _wording.wrong_card(what, _name(index), own, reason, site(what, place), self._selection())
            )
        elif index not in self._first_uses:
            self._first_uses[index] = what, place, self._selection()
            self._compare_notes()

    def _selection(self) -> Selection:
        chosen = getattr(self._in_thread, "selected", None)
        is_main = threading.current_thread() is threading.main_thread()
        return Selection(torch.accelerator.current_device_index(), chosen, is_main)

    def _certain_claim(self) -> _Claim:
        if given := _library.own_devices():
            return given
        if (
            self._selected is not None
            and dist.is_available()
            and dist.is_initialized()
            and dist.get_world_size() > 1
        ):
            return [_name(self._selected)], f"Rank {dist.get_rank()} chose that GPU with set_device."
        return [], ""

    def _likely_claim(self, group: Group) -> tuple[int | None, str]:
        if self._selected is not None:
            return self._selected, f"Rank {group.rank} chose that GPU with set_device."
        if self._in_collectives is not None:
            return self._in_collectives, f"Rank {group.rank} uses that GPU in its collectives."
        default = _library.default_index(group.rank, group.size)
        return default, f"Rank {group.rank} has no LOCAL_RANK, and never called set_device."

    def _compare_notes(self) -> None:
        """Each rank lists its own GPU and those that it has used, and judges itself against the others' lists."""
        group = self._group
        if group is None or group.folder is None or not self._first_uses or _library.own_devices():
            return
        own, reason = self._likely_claim(group)
        if own is None:
            return
        used = {
            _identity(index): (what, _name(index), asdict(site(what, place)), selection)
            for index, (what, place, selection) in self._first_uses.items()
        }
        mine = {"rank": group.rank, "own": _identity(own), "name": _name(own), "reason": reason, "used": used}
        _journal.store(group.folder / f"cards-{group.rank}", mine)
        for theirs in filter(None, map(_journal.load, group.folder.glob("cards-*"))):
            self._judge(mine, theirs)
            self._judge(theirs, mine)

    def _judge(self, guest: dict[str, Any], owner: dict[str, Any]) -> None:
        card = owner["own"]
        if card == guest["own"] or card not in guest["used"] or card not in owner["used"]:
            return
        if (guest["rank"], card) not in self._reported:
            self._reported.add((guest["rank"], card))
            what, name, where, selection = guest["used"][card]
            self.report(
                _wording.wrong_card(
                    what, name, [guest["name"]], guest["reason"], Site.from_dict(where), Selection(*selection)
                )
            )


def _name(index: int) -> str:
    return f"{torch.accelerator.current_accelerator()}:{index}"


def _identity(index: int) -> str:
    """The physical GPU. One without a UUID is given a name that no other process has."""
    return _library.device_id(_name(index)) or f"{os.getpid()}:{index}"
