"""What each rule says: what happened, where, and the fix."""

from devsafe.sanitizer._findings import Finding, Site
from devsafe.sanitizer._order import Race
from devsafe.sanitizer._sites import Place, site


def race(race: Race) -> Finding:
    if race.stream is None:
        return _host_race(race)
    earlier, actor = race.earlier, race.stream.name
    before = "written" if earlier.write else "read"
    if race.rule == "early-free":
        return Finding(
            race.rule,
            f"a tensor was freed while {earlier.stream.name} may still use it, and {actor} may reuse it",
            "call tensor.record_stream(stream) for the stream that uses it, or wait for that stream first.",
            (site("freed", race.site), site(before, earlier.site), site("next allocation", race.reused)),
        )
    now = "written" if race.write else "read"
    return Finding(
        race.rule,
        f"a tensor was {before} on {earlier.stream.name} and then {now} on {actor}, with no wait between",
        "call second_stream.wait_stream(first_stream) between the two.",
        (site(now, race.site), site(f"{before} earlier", earlier.site)),
    )


def _host_race(race: Race) -> Finding:
    device = race.earlier.stream.device
    action = "overwritten" if race.write else "read"
    what = "host memory was" if race.earlier.write else "the source of an upload was"
    copy = f"copy {'from' if race.earlier.write else 'to'} {device}"
    sites = [site(action, race.site), site(f"copy started on {race.earlier.stream.name}", race.earlier.site)]
    if race.wrong_wait:
        sites.append(site(f"this wait {race.wrong_wait.covers}", race.wrong_wait.site))
    return Finding(
        race.rule,
        f"{what} {action} before its non-blocking {copy} was waited for",
        f'call devsafe.synchronize("{device}") between the two, or copy with non_blocking=False.',
        tuple(sites),
    )


def numpy_overwrite(device: str, exposed: Place, upload: Place) -> Finding:
    return Finding(
        "early-overwrite",
        f"the source of an upload was changed through NumPy before its copy to {device} was waited for",
        f'call devsafe.synchronize("{device}") before refilling the array, or copy with non_blocking=False.',
        (site("copy started", upload), site("array taken", exposed)),
    )


def mixed_devices(
    operator: str, stray: str, target: str, used: Place, created: Place | None, origin: Place | None
) -> Finding:
    sites = [site("used", used)]
    if created and origin:
        sites.append(site("stray tensor created", created))
        if origin[:2] != created[:2]:
            sites.append(site("from a tensor created", origin))
    return Finding(
        "mixed-devices",
        f"{operator} got {stray} among tensors on {target}"
        + ("" if created else ", made before the check began"),
        f'create it with device="{target}", or pass its batch through devsafe.move(batch, "{target}").',
        tuple(sites),
    )


def wrong_card(device: str, own: str, reason: str, allocated: Place) -> Finding:
    return Finding(
        "wrong-card",
        f"a rank whose card is {own} allocated on {device}. {reason}",
        "name the card with its index, as devsafe.resolve_device() gives it; load files with devsafe.load().",
        (site("allocated", allocated),),
    )


def unsafe_export(device: str, reason: str, exported: Place, created: Place | None) -> Finding:
    return Finding(
        "unsafe-export",
        f"a tensor on {device} was about to be sent to another process as a device handle, but {reason}",
        "send devsafe.share(obj) and call .open() on the other side, or send tensor.cpu().",
        (site("sent", exported), *([site("tensor created", created)] if created else [])),
    )


def mislabelled_import(device: str, card: str, found: str | None, received: Place, sent: Site) -> Finding:
    mine = f"is card {found}" if found else "does not exist"
    return Finding(
        "mislabelled-import",
        f"a tensor on card {card} was received as {device}, which in the receiver {mine}",
        "send devsafe.share(obj), which finds the card by UUID, or give both processes the same mask.",
        (site("received", received), sent),
    )
