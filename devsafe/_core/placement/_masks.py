"""Which devices a mask, such as CUDA_VISIBLE_DEVICES, leaves visible by each vendor's own rules."""

import re
from collections.abc import Mapping
from itertools import takewhile

Env = Mapping[str, str]
UNLIMITED = 1024  # More devices than any machine has: stands in for a count that is not known.

# A mask for one device: "3" or a UUID, perhaps ended by "," or ",-1". Intel's: "1.1", "level_zero:3", "*:gpu".
_ONE_DEVICE = re.compile(r"(\+?\d+|(GPU|MIG)-[\w/-]+)(,|,-1)?")
_ONE_INTEL_DEVICE = re.compile(r"([a-z_*]+:)?(\d+(\.\d)*|gpu|\*),?")
# The number that an entry starts with, as C's strtol reads it, unless it names a tile as "0.1" does.
_LEADING_NUMBER = re.compile(r"\s*\+?0*([0-9]{1,9})(?![0-9]|\.[0-9])")
# Intel's "1" for a GPU, or "0.1" for tile 1 of GPU 0.
_CARD_OR_TILE = re.compile(r"[0-9]+(\.[0-9]{1,9})*")
# A oneAPI selector that only lists numbers, such as "level_zero:0,2".
_PLAIN_SELECTOR = re.compile(r"(?:level_zero|\*):([0-9]+(?:,[0-9]+)*)")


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


def lists_several(backend: str, env: Env) -> bool:
    """Whether the masks were written for more than one device, whatever the driver makes of them."""
    one_device = _ONE_DEVICE
    if backend == "xpu":
        one_device = _ONE_INTEL_DEVICE
    lists = [mask.strip() for mask in masks(backend, env).values()]
    return bool(lists) and not any(map(one_device.fullmatch, lists))


def describe(backend: str, env: Env) -> str:
    in_force = " and ".join(f"{name}={value!r}" for name, value in masks(backend, env).items())
    return in_force or "no visibility mask"


def visible(backend: str, env: Env, physical_count: int) -> list[str]:
    """The masks' entries in torch's index order, so that a Ray id can be looked up among them."""
    devices = [str(number) for number in range(physical_count)]
    for name, mask in masks(backend, env).items():
        devices = VARIABLES[backend][name](mask, devices)
    return devices


def canonical(entry: str) -> str:
    """One spelling for " 1", "+1" and "01". Ray hands out entries as they were typed."""
    if number := _LEADING_NUMBER.match(entry):
        return number[1]
    return entry.strip()


def _cuda(mask: str, devices: list[str]) -> list[str]:
    prefix = mask[:4]
    if prefix in ("GPU-", "MIG-"):
        entries = list(takewhile(lambda entry: entry.startswith(prefix), mask.split(",")))
        found = entries[: len(devices)]
        if prefix == "MIG-" and devices:  # One GPU can hold several MIG instances.
            found = entries
    else:
        numbers = [canonical(entry.split(".")[0]) for entry in mask.split(",")]
        entries = list(takewhile(str.isdigit, numbers))
        found = list(takewhile(devices.__contains__, entries))
    if len(set(entries)) < len(entries):
        return []
    return found


def _rocr(mask: str, devices: list[str]) -> list[str]:
    found: list[str] = []
    for entry in map(str.strip, mask.split(",")):
        if entry in found or not (entry in devices or entry.startswith("GPU-")):
            break
        found.append(entry)
    return devices[: len(found)]  # The layer above numbers these afresh.


def _hip(mask: str, devices: list[str]) -> list[str]:
    entries = takewhile(lambda entry: entry in devices or entry.startswith("GPU-"), mask.split(","))
    return list(dict.fromkeys(entries))[: len(devices)]


def _ascend(mask: str, devices: list[str]) -> list[str]:
    readable = re.split(r"[^0-9,]", mask)[0]
    entries = list(takewhile(devices.__contains__, map(canonical, readable.split(","))))
    if entries != sorted(set(entries), key=int):
        return []
    return entries


def _level_zero(mask: str, devices: list[str]) -> list[str]:
    entries = {canonical(entry) for entry in mask.split(",")}
    found = [entry for entry in entries if _CARD_OR_TILE.fullmatch(entry) and entry.split(".")[0] in devices]
    return sorted(found, key=lambda entry: [int(part) for part in entry.split(".")])


def _oneapi(mask: str, devices: list[str]) -> list[str]:
    plain = _PLAIN_SELECTOR.fullmatch(mask.strip())
    if plain is None:  # For the rest of the grammar, the runtime's own count decides.
        return devices
    return [device for index, device in enumerate(devices) if str(index) in plain[1].split(",")]


def _gaudi(mask: str, devices: list[str]) -> list[str]:
    # Module ids name slots in the chassis, so they can exceed the number of devices.
    return _cuda(mask, visible("hpu", {}, UNLIMITED))[: len(devices)]


# Each backend's variables in the order that they filter, with the function that reads each.
VARIABLES = {
    "cuda": {"CUDA_VISIBLE_DEVICES": _cuda},
    "rocm": {"ROCR_VISIBLE_DEVICES": _rocr, "HIP_VISIBLE_DEVICES": _hip, "CUDA_VISIBLE_DEVICES": _hip},
    "npu": {"ASCEND_RT_VISIBLE_DEVICES": _ascend},
    "xpu": {"ZE_AFFINITY_MASK": _level_zero, "ONEAPI_DEVICE_SELECTOR": _oneapi},
    "hpu": {"HABANA_VISIBLE_MODULES": _gaudi},
    "mlu": {"CN_VISIBLE_DEVICES": _cuda, "MLU_VISIBLE_DEVICES": _cuda},
    "musa": {"MUSA_VISIBLE_DEVICES": _cuda},
}
