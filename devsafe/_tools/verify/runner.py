"""Runs each check in a process of its own, since some damage theirs where the machine is at fault."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from devsafe._tools.verify import record
from devsafe._tools.verify.checks import Check, Difference
from devsafe._tools.verify.processes import NoAnswer, peer
from devsafe._tools.verify.rig import Rig

AGREES, DIFFERS, NOT_TRIED = "agrees", "differs", "not tried"
Row = dict[str, Any]


def examine() -> tuple[Rig, dict[str, Any]]:
    """The machine, and its description for the record. Raises NoAnswer if its GPU cannot be used."""
    with peer() as other:
        return other.call(_examine)


def _examine() -> tuple[Rig, dict[str, Any]]:
    rig = Rig.find()
    torch.ones(1, device=rig.card).cpu()
    return rig, record.machine(rig)


def try_check(check: Check, rig: Rig) -> Iterator[Row]:
    """A row for each case. After a difference, the remaining cases get a new process."""
    waiting = list(check.cases)
    if obstacle := check.obstacle(rig):
        yield _row(check, None, NOT_TRIED, obstacle)
        return
    while waiting:
        with peer() as other:
            outcome = AGREES
            while waiting and outcome == AGREES:
                case = waiting.pop(0)
                outcome, detail = _outcome(other.call, check, rig, case)
                yield _row(check, case, outcome, detail)


def _outcome(call: Callable[..., Any], check: Check, rig: Rig, case: str | None) -> tuple[str, str | None]:
    try:
        return call(_run, check, rig, case)
    except NoAnswer as error:
        return DIFFERS, str(error)


def _run(check: Check, rig: Rig, case: str | None) -> tuple[str, str | None]:
    warnings.simplefilter("ignore")
    try:
        return AGREES, check.run(rig, case)
    except Difference as difference:
        return DIFFERS, str(difference)


def _row(check: Check, case: str | None, outcome: str, detail: str | None) -> Row:
    row = {"topic": check.topic, "check": check.name, "case": case, "outcome": outcome}
    if detail:
        row["detail"] = record.impersonal(detail)
    return row
