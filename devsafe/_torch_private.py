"""The library's only uses of private torch APIs. tests/library/test_torch_private.py watches each one."""

from collections.abc import Callable
from operator import attrgetter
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


# A module's own parameters, buffers and children. The public iterators are several times slower.
module_tables = attrgetter("_parameters", "_buffers", "_modules")


def unsaved_buffers(module: torch.nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def is_wrapper_tensor(tensor: torch.Tensor) -> bool:
    """Whether a subclass, such as DTensor, stands between the tensor and its memory."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def storage_is_shared(tensor: torch.Tensor) -> bool:
    """Whether another tensor in this process uses the same storage."""
    storage = tensor.untyped_storage()
    # One use is the tensor's, and one is the Python storage object's.
    return torch._C._storage_Use_Count(storage._cdata) > 2


def layout_guard(tensors: list[torch.Tensor]) -> Callable[..., bool]:
    """A test of whether tensors still have these types, devices, shapes and strides. It keeps none alive."""
    try:
        # Four times faster than asking each tensor. It also says no when autocast or inference mode changes.
        guards: Any = torch._C._dynamo.guards.TensorGuards
        return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    except (AttributeError, TypeError):
        return lambda *_: False
