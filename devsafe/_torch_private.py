"""The library's only uses of private torch APIs. tests/library/test_torch_private.py watches each one."""

from typing import Any

import torch


def has_handles(kind: str) -> bool:
    """Whether torch can export this backend's memory to another process."""
    return hasattr(torch.UntypedStorage, f"_share_{kind}_") and hasattr(
        torch.UntypedStorage, f"_new_shared_{kind}"
    )


def export_handle(buffer: torch.Tensor) -> tuple[Any, ...]:
    """A handle to a finished uint8 buffer. It opens any number of times while the caller keeps the buffer."""
    kind = buffer.device.type
    _, memory, nbytes, offset, counter, slot, event, _ = getattr(
        buffer.untyped_storage(), f"_share_{kind}_"
    )()
    # torch's count expects exactly one receiver, and leaks with none or two. So it is settled here.
    getattr(torch.UntypedStorage, f"_release_ipc_counter_{kind}")(counter, slot)
    return memory, nbytes, offset, event


def open_handle(handle: tuple[Any, ...], device: torch.device) -> torch.Tensor:
    """The exporter's buffer. `device` is this process's name for the card that it is on."""
    memory, nbytes, offset, event = handle
    torch.get_device_module(device.type).init()
    # torch ignores a count that it cannot find.
    arguments = device.index, memory, nbytes, offset, b"/devsafe_uncounted", 0, event, False
    storage = getattr(torch.UntypedStorage, f"_new_shared_{device.type}")(*arguments)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)


def allocator_settings() -> str:
    """The allocator's settings as last set, by the environment or by a call. Empty if torch cannot say."""
    return getattr(torch._C, "_accelerator_getAllocatorSettings", str)()
