"""Which cards a rank may allocate on."""

import os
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


class Ranks:
    """A launcher or Ray says which card is a rank's. Without them the ranks of the default group compare notes."""

    def __init__(self, report: Callable[[Finding], object]) -> None:
        self.report = report
        self.verdicts: dict[int, tuple[str, str] | None] = {}
        self._selected: int | None = None
        self._in_collectives: int | None = None  # the card that it gave to NCCL first
        self._first_uses: dict[int, Place] = {}  # by card, where nothing spoke against it at the time
        self._group: Group | None = None
        self._reported: set[tuple[int, str]] = set()

    def forget(self) -> None:
        """Look at the environment afresh at the next allocation."""
        self.verdicts.clear()
        self._first_uses.clear()

    def select(self, index: int) -> None:
        self._selected = index
        self.verdicts.clear()

    def change_group(self) -> None:
        self._group = self._in_collectives = None
        self.verdicts.clear()
        self._reported.clear()

    def meet(self, group: Group, card: int | None) -> None:
        """This rank makes a collective in the default group, with a tensor on `card` if that tells anything."""
        if self._group is None or (self._in_collectives is None and card is not None):
            self._group, self._in_collectives = group, card
            self._compare_notes()

    def use(self, index: int, what: str, place: Place) -> None:
        """The process has taken memory on a card."""
        if objection := self._objection(index):
            self.report(_wording.wrong_card(what, _name(index), *objection, site(what, place)))
        elif index not in self._first_uses:
            self._first_uses[index] = place
            self._compare_notes()

    def _compare_notes(self) -> None:
        """Each rank lists its own card and those that it has used, and judges itself against the others' lists."""
        group = self._group
        if (
            group is None
            or group.folder is None
            or not self._first_uses
            or _library.launcher()
            or _library.ray_ids() is not None
        ):
            return
        own, reason = self._inferred_card(group)
        if own is None:
            return
        used = {
            _identity(index): (index, asdict(site("allocated", at))) for index, at in self._first_uses.items()
        }
        mine = {"rank": group.rank, "own": _identity(own), "index": own, "reason": reason, "used": used}
        _journal.store(group.folder / f"cards-{group.rank}", mine)
        for theirs in filter(None, map(_journal.load, group.folder.glob("cards-*"))):
            self._judge(mine, theirs)
            self._judge(theirs, mine)

    def _inferred_card(self, group: Group) -> tuple[int | None, str]:
        if self._selected is not None:
            return self._selected, f"Rank {group.rank} chose that card with set_device."
        if self._in_collectives is not None:
            return self._in_collectives, f"Rank {group.rank} uses that card in its collectives."
        if group.size <= torch.accelerator.device_count():
            return group.rank, f"Rank {group.rank} has no LOCAL_RANK, and never called set_device."
        return None, ""

    def _judge(self, guest: dict[str, Any], owner: dict[str, Any]) -> None:
        card = owner["own"]
        if card == guest["own"] or card not in guest["used"] or card not in owner["used"]:
            return
        if (guest["rank"], card) not in self._reported:
            self._reported.add((guest["rank"], card))
            index, where = guest["used"][card]
            own = _name(guest["index"])
            self.report(_wording.wrong_card("allocated", _name(index), own, guest["reason"], Site(**where)))

    def _objection(self, index: int) -> tuple[str, str] | None:
        """This rank's own card and the reason, if it is not `index`. None also if the process is no rank."""
        if index not in self.verdicts:
            try:
                own, reason = self._own_cards()
            except _library.DeviceResolutionError:  # More ranks than cards, say: none has a card of its own.
                own, reason = [], ""
            foreign = own and index not in [card.index for card in own]
            self.verdicts[index] = (" or ".join(map(str, own)), reason) if foreign else None
        return self.verdicts[index]

    def _own_cards(self) -> tuple[list[torch.device], str]:
        if (ids := _library.ray_ids()) is not None:
            return [
                _library.explain_device(ray_ids=[entry]).device for entry in ids
            ], _library.explain_device().reason
        launcher = _library.launcher()
        if launcher == "SLURM_LOCALID" and (_library.is_bound_by_slurm() or not _in_slurm_step()):
            return [], ""  # All the cards that it sees are its own.
        if launcher:
            choice = _library.launchers_choice(launcher, torch.accelerator.device_count())
            return [] if _is_alone() else [choice.device], choice.reason
        accelerator = torch.accelerator.current_accelerator()
        if accelerator and self._selected is not None and _group_size() > 1:
            reason = f"Rank {dist.get_rank()} chose that card with set_device."
            return [torch.device(accelerator.type, self._selected)], reason
        return [], ""


def _name(index: int) -> str:
    return f"{torch.accelerator.current_accelerator()}:{index}"


def _identity(index: int) -> str:
    """The physical card. One without a UUID is given a name that no other process has."""
    return _library.device_id(_name(index)) or f"{os.getpid()}:{index}"


def _group_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 0


def _is_alone() -> bool:
    """The only rank on a node may spread its model over all the cards."""
    sizes = (
        "LOCAL_WORLD_SIZE",
        "WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
        "MPI_LOCALNRANKS",
        "SLURM_NTASKS",
    )
    return next((os.environ[name] for name in sizes if name in os.environ), None) == "1"


def _in_slurm_step() -> bool:
    """An sbatch shell has a local rank too, though it is one process."""
    return os.environ.get("SLURM_STEP_ID", "").isdigit()
