"""What each rule says: what happened, where, and the fix."""

import os
import re
from dataclasses import replace
from typing import NamedTuple

from devsafe.sanitizer.report._findings import Finding, Site
from devsafe.sanitizer.report._sites import Place, line_that_says, site, sites
from devsafe.sanitizer.rules._ledger import Call
from devsafe.sanitizer.rules._order import Access, Race


def _editable(where: Site) -> list[str]:
    """The lines that led to it, from the user's inward, but for torch's own."""
    lines = [f"{os.path.basename(where.file)}:{where.line}", *where.calls]
    return [line for line in lines if not line.startswith("torch/")]


def _apart(where: Site, other: Site) -> str:
    """The outermost line that led to `where` and not to `other`, so that a change there falls between the two."""
    mine, theirs = _editable(where), _editable(other)
    differing = [line for line in mine if line not in theirs] or mine[-1:]
    # A package that only one of them passes through is more likely a wrapper than the place for a wait.
    shared = {line.partition("/")[0] for line in theirs}
    return next(
        (line for line in differing if line == mine[0] or line.partition("/")[0] in shared), differing[0]
    )


def _between(late: Site, early: Site) -> str:
    first, second = _apart(early, late), _apart(late, early)
    return (
        f"between the two, which are both at {first}"
        if first == second
        else f"after {first} and before {second}"
    )


def _are_one_call_of_torch(first: Site, second: Site) -> bool:
    return _editable(first) == _editable(second) and first.calls != second.calls


def _did(write: bool) -> str:
    return "written" if write else "read"


def race(race: Race) -> Finding:
    if race.earlier.stream.collective:
        return _unwaited_collective(race)
    if race.stream is None:
        return _host_race(race)
    if race.rule == "early-free":
        return _early_free(race, race.stream.name)
    return _stream_race(race, race.stream.name)


def _with_wait(race: Race, *parts: tuple[str, Place]) -> tuple[Site, ...]:
    if race.wrong_wait:
        return sites(*parts, (f"this wait {race.wrong_wait.flaw}", race.wrong_wait.site))
    return sites(*parts)


def _stream_race(race: Race, actor: str) -> Finding:
    now, before, other = _did(race.write), _did(race.earlier.write), race.earlier.stream.name
    where = _with_wait(
        race, (f"{now} on {actor}", race.site), (f"{before} earlier on {other}", race.earlier.site)
    )
    return Finding(
        race.rule,
        f"a tensor was {before} on {other} and then {now} on {actor}, with no wait between",
        f"{_between(where[0], where[1])}, make {actor} wait for {other}.",
        where,
    )


def _early_free(race: Race, home: str) -> Finding:
    user = race.earlier.stream.name
    where = sites(
        ("freed", race.site),
        (f"{_did(race.earlier.write)} on {user}", race.earlier.site),
        (f"next allocation on {home}", race.reused),
    )
    return Finding(
        race.rule,
        f"a tensor was freed while {user} may still use it, and {home} may reuse it",
        f"call the tensor's record_stream with {user} before it is freed, "
        f"or make {home} wait for that stream between the use and the next allocation.",
        where,
    )


def _unwaited_collective(race: Race) -> Finding:
    now = _did(race.write)
    stream = race.stream.name if race.stream and not race.stream.collective else ""
    where = sites((now, race.site), ("collective started", race.earlier.site))
    return Finding(
        "unwaited-collective",
        f"a tensor was {now}{stream and f' on {stream}'} while an asynchronous collective may still "
        + ("write to it" if race.earlier.write else "read it"),
        f"before {_apart(*where)}, call this collective's wait(){stream and f' while {stream} is current'}.",
        where,
    )


def _host_race(race: Race) -> Finding:
    stream = race.earlier.stream
    action = "overwritten" if race.write else "read"
    what = "host memory was" if race.earlier.write else "the source of an upload was"
    copy = f"copy {'from' if race.earlier.write else 'to'} {stream.device}"
    where = _with_wait(race, (action, race.site), (f"copy started on {stream.name}", race.earlier.site))
    asked_at = line_that_says("non_blocking", race.earlier.site) or _editable(where[1])[-1]
    blocking = f"make the copy at {asked_at} with non_blocking=False"
    fix = (
        f"{_between(where[0], where[1])}, make the host wait for {stream.name}, "
        f'as devsafe.synchronize("{stream.device}") does; or {blocking}.'
    )
    if _are_one_call_of_torch(where[0], where[1]):
        fix = f"{blocking}. torch uses the memory before that call returns, so no wait after it can help."
    return Finding(race.rule, f"{what} {action} before its non-blocking {copy} was waited for", fix, where)


def numpy_overwrite(upload: Access, exposed: Place) -> Finding:
    device = upload.stream.device
    return Finding(
        "early-overwrite",
        f"the source of an upload was changed through NumPy before its copy to {device} was waited for",
        f"before refilling the array, make the host wait for {upload.stream.name}, "
        f'as devsafe.synchronize("{device}") does; or copy with non_blocking=False.',
        sites(("copy started", upload.site), ("array taken", exposed)),
    )


def stale_graph(write: bool, replayed: Place, freed: Place, captured: Place, began: Place) -> Finding:
    where = sites(
        ("replayed", replayed),
        ("freed", freed),
        (f"{_did(write)} in the capture", captured),
        ("capture began", began),
    )
    return Finding(
        "stale-graph",
        f"a replayed CUDA graph {'writes to' if write else 'reads'} memory that was freed after it was captured",
        f"keep the tensor that {_apart(where[1], where[0])} drops, and give it new values with copy_(); "
        "or capture the graph again after that line.",
        where,
    )


def mixed_devices(
    operator: str, stray: str, target: str, used: Place, created: Place | None, origin: Place | None
) -> Finding:
    parts = [("used", used)]
    if created and origin:
        parts.append(("stray tensor created", created))
        if origin[0] != created[0]:
            parts.append(("from a tensor created", origin))
    return Finding(
        "mixed-devices",
        f"{operator} got {stray} among tensors on {target}"
        + ("" if created else ", made before the check began"),
        f'create it with device="{target}", or move its module there, or pass its batch through '
        f'devsafe.move(batch, "{target}").',
        sites(*parts),
    )


def mixed_gpus(operator: str, used: Place, created: dict[str, Place | None]) -> Finding:
    """Nothing says which of two GPUs was meant, so neither tensor is blamed."""
    return Finding(
        "mixed-devices",
        f"{operator} got tensors on {' and '.join(created)}",
        "give the GPU that you mean, with its index, to the line that put a tensor on the other one.",
        sites(
            ("used", used), *((f"a tensor was put on {device}", place) for device, place in created.items())
        ),
    )


class Selection(NamedTuple):
    """What a thread had done about its GPU when it used one."""

    current: int
    chosen: int | None  # by its latest set_device
    is_main_thread: bool


def wrong_card(what: str, device: str, own: list[str], reason: str, where: Site, at: Selection) -> Finding:
    indices, line = [int(name.rpartition(":")[2]) for name in own], _editable(where)[-1]
    if at.current in indices or at.chosen in indices:
        fix = (
            f'see that {line} gets the device "{own[0]}", or load its file with devsafe.load(). '
            f"The right GPU is selected, but that line asks for {device}: "
            'safetensors takes "cuda" for the first GPU, and torch.load returns a tensor to where it was saved.'
        )
        if what != "allocated":
            fix = f'make {line} use "{own[0]}". The right GPU is selected, but that line uses {device}.'
    elif at.chosen is not None:
        fix = f'this thread selected GPU {at.chosen}. Give that set_device "{own[0]}" instead.'
    elif at.is_main_thread:
        fix = f'before {_editable(where)[0]}, call set_device("{own[0]}"). devsafe.resolve_device() gives that GPU.'
    else:
        fix = (
            f'call set_device("{own[0]}") at the start of this thread. A new thread begins on the first GPU.'
        )
    return Finding(
        "wrong-card", f"a rank whose GPU is {' or '.join(own)} {what} on {device}. {reason}", fix, (where,)
    )


def unsafe_export(device: str, reason: str, exported: Place, created: Place | None) -> Finding:
    return Finding(
        "unsafe-export",
        f"a tensor on {device} was about to be sent to another process as a device handle, but {reason}",
        "send devsafe.share(obj) and call .open() on the other side, or send tensor.cpu().",
        sites(("sent", exported), ("tensor created", created)),
    )


def mislabelled_import(device: str, card: str, found: str | None, received: Place, sent: Site) -> Finding:
    mine = f"is {found}" if found else "does not exist"
    return Finding(
        "mislabelled-import",
        f"a tensor on {card} was received as {device}, which in the receiver {mine}",
        "send devsafe.share(obj), which finds the GPU by UUID, or give both processes the same mask.",
        (site("received", received), sent),
    )


def ipc_race(now: Site, earlier: Site) -> Finding:
    lines = _editable(earlier)
    if earlier.role.endswith("started at"):  # That line is its parent's.
        lines = lines[1:] or ["its work"]
    return Finding(
        "ipc-race",
        "GPU memory that two processes share was used by one while the other's work on it was not waited for",
        f"make the other process synchronize after {lines[0]} and only then signal this one, "
        "which waits for that signal; or send devsafe.share(obj) each time.",
        (now, earlier),
    )


def mismatch(calls: dict[int, Call | None]) -> Finding:
    """`calls` are those of two ranks, at the same point in their group's order."""
    ranked = sorted(calls.items(), key=lambda entry: entry[0])
    accounts = [
        f"rank {rank} called {call}" if call else f"rank {rank} made no call" for rank, call in ranked
    ]
    if len({str(call) for call in calls.values()}) == 1:
        accounts.append("with sizes that do not fit together")
    return Finding(
        "mismatched-collectives",
        f"the ranks of a group are out of step: {', '.join(accounts)}",
        "make the same collectives on every rank, in the same order, with the same sizes and dtypes.",
        tuple(replace(call.site, role=f"rank {rank}{call.site.role}") for rank, call in ranked if call),
    )


def quote(error: BaseException, pattern: str) -> str:
    """The line of torch's message that matters."""
    lines = str(error).splitlines() or [""]
    line = next((line for line in lines if re.search(pattern, line)), lines[0])
    return f"torch raised {type(error).__name__}: {line.strip()[:300]}"
