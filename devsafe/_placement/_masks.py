"""Which devices a visibility variable leaves, by each vendor's own rules.

A visible list holds the mask's entries in torch's index order, so that a Ray id can be looked up in it.
"""

import re
from collections.abc import Callable, Mapping
from itertools import takewhile

Env = Mapping[str, str]

# More devices than any machine has: stands in for a count that is not known.
UNLIMITED = 1024

VARIABLES = {
    "cuda": ("CUDA_VISIBLE_DEVICES",),
    "rocm": ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
    "npu": ("ASCEND_RT_VISIBLE_DEVICES",),
    "xpu": ("ZE_AFFINITY_MASK", "ONEAPI_DEVICE_SELECTOR"),
    "hpu": ("HABANA_VISIBLE_MODULES",),
    "mlu": ("CN_VISIBLE_DEVICES", "MLU_VISIBLE_DEVICES"),
    "musa": ("MUSA_VISIBLE_DEVICES",),
}

_RULES = {
    "cuda": "a repeated entry hides every device, and the list ends at the first entry that does not exist",
    "rocm": "ROCR_VISIBLE_DEVICES filters first, and the HIP or CUDA variable counts what it leaves from 0",
    "npu": "entries must exist, in ascending order and without repeats",
}


def masks(backend: str, env: Env) -> dict[str, str]:
    """The variables that are in force for `backend`."""
    found = {name: env[name] for name in VARIABLES.get(backend, ()) if name in env}
    if "HIP_VISIBLE_DEVICES" in found:
        found.pop("CUDA_VISIBLE_DEVICES", None)
    if "CN_VISIBLE_DEVICES" in found:
        found.pop("MLU_VISIBLE_DEVICES", None)
    # Intel's driver takes an empty mask for none.
    return {name: value for name, value in found.items() if backend != "xpu" or value.strip()}


def hidden_on_purpose(backend: str, env: Env) -> bool:
    return any(value.strip() in ("", "-1", "NoDevFiles") for value in masks(backend, env).values())


def visible(backend: str, env: Env, physical_count: int) -> list[str]:
    devices = _numbered(physical_count)
    for name, mask in masks(backend, env).items():
        devices = _PARSERS.get(name, _hip if backend == "rocm" else _cuda)(mask, devices)
    return devices


def canonical(entry: str) -> str:
    """One spelling for " 1", "+1" and "01". Ray hands out entries as they were typed."""
    number = re.fullmatch(r"\s*\+?0*([0-9]{1,9})(?![0-9]|\.[0-9]).*", entry, re.DOTALL)
    return number[1] if number else entry.strip()


def _numbered(count: int) -> list[str]:
    return [str(number) for number in range(count)]


def _cuda(mask: str, devices: list[str]) -> list[str]:
    if mask.startswith(("GPU-", "MIG-")):
        entries = list(takewhile(lambda entry: entry.startswith(mask[:4]), mask.split(",")))
        # One card can hold several MIG instances.
        found = entries if devices and mask.startswith("MIG-") else entries[: len(devices)]
    else:
        entries = list(takewhile(str.isdigit, (canonical(part.split(".")[0]) for part in mask.split(","))))
        found = list(takewhile(_numbered(len(devices)).__contains__, entries))
    return found if len(set(entries)) == len(entries) else []


def _rocr(mask: str, devices: list[str]) -> list[str]:
    found: list[str] = []
    for entry in map(str.strip, mask.split(",")):
        if entry in found or not (entry in devices or entry.startswith("GPU-")):
            break
        found.append(entry)
    # The layer above numbers these afresh.
    return _numbered(min(len(found), len(devices)))


def _hip(mask: str, devices: list[str]) -> list[str]:
    entries = takewhile(lambda entry: entry in devices or entry.startswith("GPU-"), mask.split(","))
    return list(dict.fromkeys(entries))[: len(devices)]


def _ascend(mask: str, devices: list[str]) -> list[str]:
    readable = re.split(r"[^0-9,]", mask)[0]
    entries = list(takewhile(devices.__contains__, map(canonical, readable.split(","))))
    return entries if entries == sorted(set(entries), key=int) else []


def _level_zero(mask: str, devices: list[str]) -> list[str]:
    entries = {canonical(entry) for entry in mask.split(",")}
    # "0.1" is tile 1 of card 0.
    found = [e for e in entries if re.fullmatch(r"[0-9]+(\.[0-9]{1,9})*", e) and e.split(".")[0] in devices]
    return sorted(found, key=lambda entry: [int(part) for part in entry.split(".")])


def _oneapi(selector: str, devices: list[str]) -> list[str]:
    # Only a plain list is modelled. For the rest of the grammar, the runtime's own count decides.
    plain = re.fullmatch(r"(?:level_zero|\*):([0-9]+(?:,[0-9]+)*)", selector.strip())
    if not plain:
        return devices
    return [device for index, device in enumerate(devices) if str(index) in plain[1].split(",")]


def _gaudi(mask: str, devices: list[str]) -> list[str]:
    # Module ids name slots in the chassis, so they can exceed the number of devices.
    return _cuda(mask, _numbered(UNLIMITED))[: len(devices)]


_PARSERS: dict[str, Callable[[str, list[str]], list[str]]] = {
    "ROCR_VISIBLE_DEVICES": _rocr,
    "ASCEND_RT_VISIBLE_DEVICES": _ascend,
    "ZE_AFFINITY_MASK": _level_zero,
    "ONEAPI_DEVICE_SELECTOR": _oneapi,
    "HABANA_VISIBLE_MODULES": _gaudi,
}


def rule(backend: str) -> str:
    """How a mask can leave nothing."""
    return _RULES.get(backend, "entries must name devices that exist")


def describe(backend: str, env: Env) -> str:
    in_force = " and ".join(f"{name}={value!r}" for name, value in masks(backend, env).items())
    return in_force or "no visibility mask"
