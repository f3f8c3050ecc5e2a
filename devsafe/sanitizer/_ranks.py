"""Which cards a rank may allocate on."""

import os

import torch
import torch.distributed as dist

from devsafe._errors import DeviceResolutionError


class Ranks:
    def __init__(self) -> None:
        self.selected: int | None = None
        self.verdicts: dict[int, tuple[str, str] | None] = {}

    def select(self, index: int) -> None:
        self.selected = index
        self.verdicts.clear()

    def objection(self, index: int) -> tuple[str, str] | None:
        """This rank's own card and the reason, if it is not `index`. None also if the process is no rank."""
        if index not in self.verdicts:
            try:
                own, reason = self._own_cards()
            except DeviceResolutionError:  # More ranks than cards, say: none has a card of its own.
                own, reason = [], ""
            foreign = own and index not in [card.index for card in own]
            self.verdicts[index] = (" or ".join(map(str, own)), reason) if foreign else None
        return self.verdicts[index]

    def _own_cards(self) -> tuple[list[torch.device], str]:
        # Imported late: these import torch, and so may be half-way through when a child joins the check.
        from devsafe._placement import _hardware
        from devsafe._placement._resolve import RANK_VARIABLES, _slurm_binding, explain_device

        if (ids := _hardware.ray_ids(_hardware.backend())) is not None:
            return [explain_device(ray_ids=[entry]).device for entry in ids], explain_device().reason
        launcher = next((name for name in RANK_VARIABLES if os.environ.get(name, "") not in ("", "-1")), None)
        if launcher == "SLURM_LOCALID" and (_slurm_binding(os.environ) or not _in_slurm_step()):
            return [], ""  # All the cards that it sees are its own.
        if launcher:
            choice = explain_device()
            return [] if _is_alone() else [choice.device], choice.reason
        accelerator = torch.accelerator.current_accelerator()
        if accelerator and self.selected is not None and _group_size() > 1:
            reason = f"Rank {dist.get_rank()} chose that card with set_device."
            return [torch.device(accelerator.type, self.selected)], reason
        return [], ""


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
