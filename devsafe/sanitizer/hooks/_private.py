"""The sanitizer's uses of private torch APIs. tests/sanitizer/test_private.py watches each one."""

import ctypes
import functools
import gc
import re
import sys
from collections.abc import Callable, Container
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

__all__ = ["Mode", "tree_leaves"]

_IMMUTABLE_TYPE = 1 << 8
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_OWN_KERNELS = ("CPU", "CUDA", "MPS", "XPU", "PrivateUse1", "CompositeExplicitAutograd")

current_stream = torch._C._accelerator_getStream
modes_on = torch._C._len_torch_dispatch_stack
no_torch_function = torch._C.DisableTorchFunction

# (owner, attribute) of the private functions that are wrapped.
BACKWARD = (torch.autograd, "_engine_run_backward")
SYNCHRONIZE = (torch._C, "_accelerator_synchronizeDevice")
CUDA_SYNCHRONIZE = (torch._C, "_cuda_synchronize")
CUDA_INIT = (torch._C, "_cuda_init")
SET_STREAM = ((torch._C, "_cuda_setStream"), (torch._C, "_accelerator_setStream"))
END_BATCH = "_end_coalescing"  # of a process group
FUTURE = torch._C.Future
COLLECT_FUTURES = (torch._C, "_collect_all")
NEW_DEFAULT_GROUP = (sys.modules.get("torch.distributed.distributed_c10d"), "_update_default_pg")
EXPORT = (torch.UntypedStorage, "_share_cuda_")
IMPORT = (torch.UntypedStorage, "_new_shared_cuda")
SHARE_HOST = ((torch.UntypedStorage, "_share_fd_cpu_"), (torch.UntypedStorage, "_share_filename_cpu_"))


class Mode(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # torch's way imports the compiler, which takes seconds, and wraps every call.
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        # Otherwise torch.compile would give up, and run its function eagerly.
        return True

    def is_innermost(self) -> bool:
        depth = modes_on()
        return depth > 0 and torch._C._get_dispatch_stack_at(depth - 1) is self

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


def takes_numbers(function: Any) -> bool:
    return function.namespace == "aten" and torch._C._should_allow_numbers_as_tensors(function._opname)


def native_call(function: Any) -> Callable[..., Any]:
    """The shortest way to run one of torch's own operators. It passes no `__torch_function__` if it can help it."""
    if takes_numbers(function) or not torch._C._dispatch_has_kernel(function.name()):
        return function._op
    return functools.partial(torch._C._dispatch_call_boxed, function._handle)


def hide_from_compiler(function: Callable[..., Any]) -> None:
    """When a compiled function calls this one, Dynamo runs it as it is, with all that it calls."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def graph_waits(graph: Any) -> bool:
    """Whether code that Inductor has written waits for a stream, an event or a collective."""
    if "_devsafe_waits" not in vars(graph):
        graph._devsafe_waits = bool(re.search(r"wait_\w+|\.wait\(|synchronize", graph.source_code or ""))
    return graph._devsafe_waits


def written_inputs(graph: Any) -> Container[int]:
    return graph.mutated_input_idxs


def plain_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Those inside a subclass such as DTensor, or the tensor itself."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    parts = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    return [plain for part in parts if isinstance(part, torch.Tensor) for plain in plain_tensors(part)]


def refresh_compiler() -> None:
    """Dynamo knows torch's functions by identity, and remembers what it found under their names."""
    rules: Any = sys.modules.get("torch._dynamo.trace_rules")
    if hasattr(rules, "clear_lru_cache"):
        rules.clear_lru_cache()


def has_context(index: int) -> bool:
    """Whether this process holds a CUDA context on that GPU."""
    return vars(torch._C)["_cuda_hasPrimaryContext"](index)


def backend_name(group: Any, device: torch.device) -> str | None:
    """None if the process group takes no tensors on that device."""
    if device.type not in [known.type for known in group._device_types]:
        return None
    return group._get_backend(device).name()


def group_named(name: Any) -> Any:
    resolve: Any = torch._C._distributed_c10d._resolve_process_group
    return resolve(name) if isinstance(name, str) else name


def calls_so_far(group: Any) -> list[int]:
    try:
        return [group._get_backend(device)._get_sequence_number_for_group() for device in group._device_types]
    except RuntimeError:  # Not every backend counts.
        return []


@functools.cache
def tells_reductions() -> bool:
    """In older releases, the ReduceOp that an operator gets cannot be read."""
    schemas = vars(torch._C)["_jit_get_custom_class_schemas"]()
    return any(str(found).startswith("op(__torch__.torch.classes.c10d.ReduceOp") for found in schemas)


def reduction_name(reduction: Any) -> str:
    """Of a functional collective's string, or of a ReduceOp as an operator gets it."""
    if isinstance(reduction, str):
        return reduction.upper()
    return torch.distributed.ReduceOp.RedOpType(reduction.op()).name


def dispatches(kind: Any) -> bool:
    """Whether a type of tensor has a `__torch_dispatch__` of its own."""
    return kind.__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl


def is_fake(tensor: torch.Tensor) -> bool:
    """Whether it stands in for a tensor while a program is traced."""
    return dispatches(type(tensor))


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
