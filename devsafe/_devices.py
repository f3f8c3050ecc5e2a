"""Names for devices: the index that this process uses, and the identity that all processes agree on."""

import torch

from devsafe._errors import DeviceResolutionError

DeviceLike = torch.device | str | int


def indexed(device: DeviceLike) -> torch.device:
    """The device as a tensor on it reports it. A bare "cuda" means the calling thread's current card."""
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise DeviceResolutionError(
            f'{device!r} is not a device here. Pass one such as "cpu" or "cuda:0". torch says: {error}'
        ) from None
    if device.type in ("cpu", "meta"):
        return torch.device(device.type)
    if device.index is not None:
        return device
    module = getattr(torch, device.type, None)
    if module is None or not module.is_available():
        raise DeviceResolutionError(
            f"This process sees no {device.type} device. devsafe.resolve_device() gives one that it can use."
        )
    # MPS has one device and no notion of a current one.
    return torch.device(device.type, getattr(module, "current_device", lambda: 0)())


def existing(device: DeviceLike) -> torch.device:
    """`indexed(device)`, checked against the devices that this process sees."""
    device = indexed(device)
    if device.type in ("cpu", "meta"):
        return device
    module = getattr(torch, device.type, None)
    count = module.device_count() if module else 0
    if device.index >= count:
        raise DeviceResolutionError(
            f"There is no {device}: this process sees {count} {device.type} device(s), numbered from 0 "
            "whatever its mask names. devsafe.resolve_device() gives one that it can use."
        )
    return device


def device_id(device: DeviceLike) -> str | None:
    """The physical card behind `device`, the same in every process. None if it has no known identity."""
    device = existing(device)
    if device.type in ("cpu", "meta"):
        return None
    properties = getattr(torch.get_device_module(device.type), "get_device_properties", None)
    uuid = str(getattr(properties(device.index), "uuid", "")) if properties else ""
    uuid = uuid.removeprefix("GPU-").removeprefix("MIG-").lower()
    # Some Ascend drivers report all zeros for every card.
    return uuid if uuid.strip("0-") else None
