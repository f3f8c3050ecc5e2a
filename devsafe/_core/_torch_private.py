"""The library's only uses of private torch APIs. tests/library/test_torch_private.py watches each one."""

from collections.abc import Callable
from operator import attrgetter, itemgetter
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


def is_expandable(handle: tuple[Any, ...]) -> bool:
    """Whether the memory is in an expandable segment. The first byte is a version, and the next says so."""
    return handle[0][1:2] == b"e"


def open_handle(handle: tuple[Any, ...], device: torch.device) -> torch.Tensor:
    """The exporter's buffer. `device` is this process's name for the GPU that it is on."""
    memory, nbytes, offset, event = handle
    torch.get_device_module(device.type).init()
    # torch ignores a count that it cannot find.
    arguments = device.index, memory, nbytes, offset, b"/devsafe_uncounted", 0, event, False
    storage = getattr(torch.UntypedStorage, f"_new_shared_{device.type}")(*arguments)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)


def allocator_settings() -> str:
    """The allocator's settings as last set, by the environment or by a call. Empty if torch cannot say."""
    if hasattr(torch._C, "_accelerator_getAllocatorSettings"):
        return torch._C._accelerator_getAllocatorSettings()
    return ""


def has_context(card: torch.device) -> bool | None:
    """Whether this process has a context on `card`. None if its backend cannot say."""
    ask = getattr(torch._C, f"_{card.type}_hasPrimaryContext", None)
    return ask and ask(card.index)


def is_in_bad_fork(device_module: Any) -> bool:
    """Whether this process was forked from one that had started the backend, and so cannot use it."""
    return hasattr(device_module, "_is_in_bad_fork") and device_module._is_in_bad_fork()


# A module's own parameters, buffers and children. The public iterators are several times slower.
module_tables = attrgetter("_parameters", "_buffers", "_modules")
# The same from `vars(module)`, which is faster still.
tables_in_vars = itemgetter("_parameters", "_buffers", "_modules")
unsaved_buffers = attrgetter("_non_persistent_buffers_set")
_HOOK_TABLES = attrgetter(
    "_state_dict_pre_hooks",
    "_state_dict_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)
_STATE_METHODS = ("state_dict", "_save_to_state_dict", "load_state_dict", "_load_from_state_dict")
_state_methods = attrgetter(*_STATE_METHODS)
# The overrides of the norms only complete the state dicts of older releases.
_STOCK = list(map(_state_methods, (torch.nn.Module, torch.nn.BatchNorm1d, torch.nn.InstanceNorm1d)))


def state_hooks(module: torch.nn.Module) -> list[Any]:
    """The hooks that run when the module is saved or loaded."""
    return [hook for table in _HOOK_TABLES(module) for hook in table.values()]


def overrides_state_methods(module: torch.nn.Module) -> bool:
    """Whether code other than torch's own saves or loads the module."""
    return not vars(module).keys().isdisjoint(_STATE_METHODS) or _state_methods(type(module)) not in _STOCK


def metadata_of(state: Any) -> dict[str, Any]:
    """What `state_dict()` notes about each module, and `load_state_dict` gives back to it."""
    return dict(getattr(state, "_metadata", {}))


def set_metadata(state: Any, metadata: dict[str, Any]) -> None:
    state._metadata = metadata


def local_tensor(sharded: Any) -> torch.Tensor:
    """A DTensor's shard itself. `to_local` may give a new view, with autograd history."""
    return sharded._local_tensor


def split_factor(placement: Any) -> int:
    """Into how many pieces a dimension had been cut before this placement cut it. 1 for a plain Shard."""
    return int(getattr(placement, "split_factor", 1))


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def is_wrapper_tensor(tensor: torch.Tensor) -> bool:
    """Whether a subclass, such as DTensor, stands between the tensor and its memory."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def storage_users(storage: torch.UntypedStorage) -> int:
    """How many tensors in this process use the storage."""
    return torch._C._storage_Use_Count(storage._cdata) - 1  # One use is the Python object's.


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that a view keeps alive, or the tensor itself."""
    return tensor if tensor._base is None else tensor._base


def layout_guard(tensors: list[torch.Tensor]) -> Callable[..., bool]:
    """A test of whether tensors still have these types, devices, shapes and strides. It keeps none alive."""
    try:
        # Four times faster than asking each tensor. It also says no when autocast or inference mode changes.
        guards: Any = torch._C._dynamo.guards.TensorGuards
        return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    except (AttributeError, TypeError):
        return lambda *_: False
