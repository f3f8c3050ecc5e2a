"""What each rule says: what happened, where, and the fix."""

import re
from dataclasses import replace

from devsafe.sanitizer.report._findings import Finding, Site
from devsafe.sanitizer.report._sites import Place, site, sites
from devsafe.sanitizer.rules._ledger import Call
from devsafe.sanitizer.rules._order import Race


def race(race: Race) -> Finding:
    if race.earlier.stream.collective:
        return _unwaited_collective(race)
    if race.stream is None:
        return _host_race(race)
    earlier, actor = race.earlier, race.stream.name
    before = "written" if earlier.write else "read"
    if race.rule == "early-free":
        return Finding(
            race.rule,
            f"a tensor was freed while {earlier.stream.name} may still use it, and {actor} may reuse it",
            "call tensor.record_stream(stream) for the stream that uses it, or wait for that stream first.",
            sites(("freed", race.site), (before, earlier.site), ("next allocation", race.reused)),
        )
    now = "written" if race.write else "read"
    return Finding(
        race.rule,
        f"a tensor was {before} on {earlier.stream.name} and then {now} on {actor}, with no wait between",
        "call second_stream.wait_stream(first_stream) between the two.",
        sites((now, race.site), (f"{before} earlier", earlier.site)),
    )


def _unwaited_collective(race: Race) -> Finding:
    now = "written" if race.write else "read"
    where = f" on {race.stream.name}" if race.stream and not race.stream.collective else ""
    return Finding(
        "unwaited-collective",
        f"a tensor was {now}{where} while an asynchronous collective may still "
        + ("write to it" if race.earlier.write else "read it"),
        "call work.wait() first, while the stream that uses the tensor is current.",
        sites((now, race.site), ("collective started", race.earlier.site)),
    )


def _host_race(race: Race) -> Finding:
    device = race.earlier.stream.device
    action = "overwritten" if race.write else "read"
    what = "host memory was" if race.earlier.write else "the source of an upload was"
    copy = f"copy {'from' if race.earlier.write else 'to'} {device}"
    parts = [(action, race.site), (f"copy started on {race.earlier.stream.name}", race.earlier.site)]
    if race.wrong_wait:
        parts.append((f"this wait {race.wrong_wait.covers}", race.wrong_wait.site))
    return Finding(
        race.rule,
        f"{what} {action} before its non-blocking {copy} was waited for",
        f'call devsafe.synchronize("{device}") between the two, or copy with non_blocking=False.',
        sites(*parts),
    )


def numpy_overwrite(device: str, exposed: Place, upload: Place) -> Finding:
    return Finding(
        "early-overwrite",
        f"the source of an upload was changed through NumPy before its copy to {device} was waited for",
        f'call devsafe.synchronize("{device}") before refilling the array, or copy with non_blocking=False.',
        sites(("copy started", upload), ("array taken", exposed)),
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
        f'create it with device="{target}", or pass its batch through devsafe.move(batch, "{target}").',
        sites(*parts),
    )


def wrong_card(what: str, device: str, own: str, reason: str, where: Site) -> Finding:
    return Finding(
        "wrong-card",
        f"a rank whose card is {own} {what} on {device}. {reason}",
        "call set_device(devsafe.resolve_device()) first, in each thread; load files with devsafe.load().",
        (where,),
    )


def unsafe_export(device: str, reason: str, exported: Place, created: Place | None) -> Finding:
    return Finding(
        "unsafe-export",
        f"a tensor on {device} was about to be sent to another process as a device handle, but {reason}",
        "send devsafe.share(obj) and call .open() on the other side, or send tensor.cpu().",
        sites(("sent", exported), ("tensor created", created)),
    )


def mislabelled_import(device: str, card: str, found: str | None, received: Place, sent: Site) -> Finding:
    mine = f"is card {found}" if found else "does not exist"
    return Finding(
        "mislabelled-import",
        f"a tensor on card {card} was received as {device}, which in the receiver {mine}",
        "send devsafe.share(obj), which finds the card by UUID, or give both processes the same mask.",
        (site("received", received), sent),
    )


def ipc_race(now: Site, earlier: Site) -> Finding:
    return Finding(
        "ipc-race",
        "GPU memory that two processes share was used by one while the other's work on it was not waited for",
        "in both processes, synchronize before signalling the other one; or send devsafe.share(obj) each time.",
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
        tuple(replace(call.site, role=f"rank {rank}") for rank, call in ranked if call),
    )


def quote(error: BaseException, pattern: str) -> str:
    """The line of torch's message that matters."""
    lines = str(error).splitlines() or [""]
    line = next((line for line in lines if re.search(pattern, line)), lines[0])
    return f"torch raised {type(error).__name__}: {line.strip()[:300]}"
