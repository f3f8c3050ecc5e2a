"""Report this machine's GPUs, the device that a process would get, IPC, shared memory and known bugs."""

import argparse
import contextlib
import json
import platform
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

import devsafe
from devsafe._tools.cli import _known_bugs

Section = dict[str, Any]

_FORMAT = 1
# Docker gives 64 MiB unless told otherwise, which holds no real model.
_LITTLE_SHARED_MEMORY = 2**30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="write the report as JSON")
    parser.add_argument(
        "--verify",
        action="store_true",
        help="instead, try the simulator's claims and the library on this accelerator, and write a record",
    )
    parser.add_argument("--out", metavar="FILE", help="the record of --verify (default devsafe-verify.json)")
    parser.add_argument("--only", metavar="TOPIC", action="append", help="verify this topic; may be repeated")


def run(args: argparse.Namespace) -> int:
    if args.verify:
        from devsafe._tools.cli import _verification

        return _verification.run(args)
    if args.out or args.only:
        args.parser.error("--out and --only belong to --verify. Add that.")
    # The device comes first, because listing the GPUs starts the runtime.
    checks = {"device": _device, "hardware": _hardware, "ipc": _ipc, "shared_memory": _shared_memory}
    sections = {name: _attempt(check) for name, check in checks.items()}
    report = {"format": _FORMAT, "versions": _versions(), **sections, "known_bugs": _known_bugs.find()}
    print(json.dumps(report, indent=1) if args.json else "\n".join(_lines(report)))
    return int(any("error" in section for section in sections.values()))


def _attempt(check: Callable[[], Section]) -> Section:
    """The doctor is called on broken machines, so one failed check must not hide the others."""
    try:
        return check()
    except (RuntimeError, OSError, ImportError, ValueError) as error:
        return {"error": str(error)}


def _versions() -> dict[str, str | None]:
    return {
        "devsafe": devsafe.__version__,
        "torch": _known_bugs.installed("torch"),
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.release()}",
    }


def _device() -> Section:
    choice = devsafe.explain_device()
    return {"device": str(choice.device), "reason": choice.reason}


def _hardware() -> Section:
    import torch

    from devsafe._core.placement._hardware import backend

    cards = []
    for device in _visible():
        # Properties need no context, so a GPU that another job has filled is left alone.
        describe = getattr(torch.get_device_module(device.type), "get_device_properties", None)
        properties = describe(device.index) if describe else None
        name, memory = getattr(properties, "name", None), getattr(properties, "total_memory", None)
        cards.append({"device": str(device), "name": name, "bytes": memory, "id": devsafe.device_id(device)})
    return {"backend": backend(), "cards": cards}


def _visible() -> list[Any]:
    import torch

    from devsafe._core._backend import visible

    accelerator = torch.accelerator.current_accelerator()
    return [] if accelerator is None else visible(accelerator.type)


def _own_card() -> Any:
    cards = _visible()
    if not cards:
        return None
    try:
        return cards[devsafe.resolve_device().index or 0]
    except devsafe.DeviceResolutionError:
        return cards[0]


def _ipc() -> Section:
    from devsafe._ipc._probe import probe_ipc

    card = _own_card()
    if card is None:
        return {"device": None, "works": None, "reason": "there is no GPU", "remedy": None}
    works, reason, _ = probe_ipc(card)
    remedy = "Do not pickle device tensors to other processes. devsafe.share stages them through the host."
    return {"device": str(card), "works": works, "reason": reason, "remedy": None if works else remedy}


def _shared_memory() -> Section:
    from devsafe._ipc._regions import folder, free_bytes

    free = free_bytes()
    remedy = "That is little. Enlarge it (docker run --shm-size), or set DEVSAFE_SHM_DIR to a larger folder."
    return {
        "folder": folder(),
        "free_bytes": free,
        "registers": _registers(),
        "remedy": remedy if free < _LITTLE_SHARED_MEMORY else None,
    }


def _registers() -> bool | None:
    """Whether the driver pins a file of that folder. None if there is no GPU, or it is too full to ask."""
    from devsafe._core._backend import register
    from devsafe._ipc._regions import Region

    card = _own_card()
    if card is None:
        return None
    with contextlib.suppress(RuntimeError), contextlib.closing(Region.create("@doctor-", 2**16)) as region:
        unregister = register(region.bytes, card)
        if unregister is None:
            return False
        unregister()
        return True
    return None


def _lines(report: dict[str, Any]) -> Iterator[str]:
    yield ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    for title, name, describe in (
        ("GPUs", "hardware", _card_lines),
        ("Device", "device", lambda section: [section["reason"]]),
        ("IPC", "ipc", _ipc_lines),
        ("Shared memory", "shared_memory", _memory_lines),
    ):
        section = report[name]
        lines = [f"Error: {section['error']}"] if "error" in section else describe(section)
        yield f"\n{title}"
        yield from (textwrap.indent(line, "  ") for line in [*lines, section.get("remedy")] if line)
    yield "\nKnown bugs in installed releases"
    yield from _known_bugs.lines(report["known_bugs"])


def _card_lines(section: Section) -> list[str]:
    rows = [
        (
            card["device"],
            card["name"],
            card["bytes"] and _size(card["bytes"]),
            card["id"] or "no known identity",
        )
        for card in section["cards"]
    ]
    none = f"None is visible. This torch was built for {section['backend']}."
    return ["  ".join(filter(None, row)) for row in rows] or [none]


def _ipc_lines(section: Section) -> list[str]:
    if section["works"] is None:
        return [f"Not tried: {section['reason']}."]
    return [
        f"{'Works' if section['works'] else 'Does not work'} on {section['device']}: {section['reason']}."
    ]


def _memory_lines(section: Section) -> list[str]:
    lines = [f"{_size(section['free_bytes'])} free in {section['folder']}."]
    if section["registers"]:
        lines.append("The GPU reaches weights there directly.")
    elif section["registers"] is False:
        lines.append(
            "The driver does not pin it, so weights cross through staging buffers. On CUDA, try a tmpfs."
        )
    return lines


def _size(nbytes: int) -> str:
    return f"{nbytes / 2**30:,.1f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:,.0f} MiB"
