"""The sanitizer's uses of private torch APIs. tests/sanitizer/test_private.py watches each one."""

import ctypes
import gc
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

__all__ = ["Mode", "tree_leaves"]

_IMMUTABLE_TYPE = 1 << 8
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_OWN_KERNELS = ("CPU", "CUDA", "MPS", "XPU", "PrivateUse1", "CompositeExplicitAutograd")

current_stream = torch._C._accelerator_getStream

# (owner, attribute) of the private functions that are wrapped.
BACKWARD = (torch.autograd, "_engine_run_backward")
SYNCHRONIZE = (torch._C, "_accelerator_synchronizeDevice")
CUDA_SYNCHRONIZE = (torch._C, "_cuda_synchronize")
EXPORT = (torch.UntypedStorage, "_share_cuda_")
IMPORT = (torch.UntypedStorage, "_new_shared_cuda")
SHARE_HOST = ((torch.UntypedStorage, "_share_fd_cpu_"), (torch.UntypedStorage, "_share_filename_cpu_"))


class Mode(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # torch's way imports the compiler, which takes seconds, and wraps every call.
        return False

    def is_on(self) -> bool:
        depth = torch._C._len_torch_dispatch_stack()
        return any(torch._C._get_dispatch_stack_at(level) is self for level in range(depth))

    def turn_on(self) -> None:
        """For this thread alone: `with mode` also sets process-wide flags, which threads would garble."""
        torch._C._push_on_torch_dispatch_stack(self)

    def turn_off(self) -> None:
        torch._C._pop_torch_dispatch_stack(None)

    def decompose(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.turn_on()
        try:
            return function._op_dk(_COMPOSITE, *args, **kwargs)
        finally:
            self.turn_off()


def is_operator(function: object) -> bool:
    return isinstance(function, torch._ops.OpOverload)


def schema(function: Any) -> tuple[str, str, list[Any], list[Any]]:
    found = function._schema
    namespace, name = found.name.split("::")
    return namespace, name, found.arguments, found.returns


def is_composite(function: Any) -> bool:
    """Such operators, `to` and `item` among them, reach a mode in one piece under inference_mode."""
    name, has_kernel = function.name(), torch._C._dispatch_has_kernel_for_dispatch_key
    if not torch._C._dispatch_has_kernel(name) or not has_kernel(name, _COMPOSITE):
        return False
    return not any(has_kernel(name, key) for key in _OWN_KERNELS)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def set_attribute(owner: Any, name: str, value: object | None) -> None:
    """Set an attribute, or delete it given None, even on torch.Event and torch.Stream.

    Those types are immutable, and torch makes their instances in C++, where a subclass would not reach.
    """
    if isinstance(owner, type) and owner.__flags__ & _IMMUTABLE_TYPE:
        (namespace,) = gc.get_referents(vars(owner))
        replaced = namespace.pop(name, None)  # It must outlive the interpreter's cached lookups.
        if value is not None:
            namespace[name] = value
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))
        del replaced
    elif value is None:
        delattr(owner, name)
    else:
        setattr(owner, name, value)
