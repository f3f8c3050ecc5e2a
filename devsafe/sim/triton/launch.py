"""A launch is one operator, `devsafe_sim::triton_kernel`, whose arguments are the memory that it reads and writes.

Only running a kernel shows what it stores to. So it runs first as a trial, in place, and its stores are taken back.
The operator then makes them again, or runs the kernel anew if a race or a graph's replay gives it other input.
"""

import functools
import inspect
import io
import pickle
import threading
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from devsafe.sim.patching import assign
from devsafe.sim.runtime.copies import buffer, on_host
from devsafe.sim.runtime.driver import Driver, unobserved
from devsafe.sim.triton import numerics
from devsafe.sim.triton.traffic import Range, Traffic

_SCHEMA = "triton_kernel(str name, Tensor[] read, Tensor(a!)[] written, int[] slots, str call) -> ()"
_interpreting = threading.RLock()  # The interpreter keeps its state in modules.
_functions: dict[int, object] = {}  # kernels, and other arguments that pickle cannot carry, by id


class _Thread(threading.local):
    trial: tuple[str, Traffic, int] | None = None  # of the launch under way: its call, traffic and digest


_thread = _Thread()


@dataclass
class _Pointer:
    address: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.address


class _InPlace(interpreter.GridExecutor):
    """A simulated GPU's addresses are the host's, so nothing is copied."""

    __call__ = interpreter.GridExecutor.__call__  # as it is before `install`

    def _init_args_hst(self, args: Any, kwargs: Any) -> Any:
        return args, kwargs

    def _restore_args_dev(self, *arguments: Any) -> None:
        pass


def install(driver: Driver) -> None:
    numerics.install()
    driver.operators.define(_SCHEMA)
    driver.operators.impl("triton_kernel", functools.partial(_operator, driver), "CPU")
    driver.native.sim_route(b"devsafe_sim::triton_kernel", b"")

    def run(kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        for hook in kernel.pre_run_hooks:
            hook(*args, **kwargs)
        if not warmup:
            _launch(driver, _interpreted(kernel.fn).rewrite(), grid, args, kwargs)

    def run_interpreted(executor: Any, /, *args: Any, **kwargs: Any) -> None:
        """With TRITON_INTERPRET=1 a program may mean to run a kernel on the CPU."""
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        if tensors and all(tensor.is_cpu for tensor in tensors):
            with _interpreting:
                _InPlace.__call__(executor, *args, **kwargs)
            return
        for hook in getattr(executor, "pre_run_hooks", ()):
            hook(*args, **kwargs)
        _launch(driver, executor.fn, executor.grid, args, kwargs)

    assign(JITFunction, run=run, __call__=_call_in_kernel)
    assign(interpreter.GridExecutor, __call__=run_interpreted)
    for name, member in list(vars(interpreter.tl.tensor).items()):
        if isinstance(member, JITFunction):  # such as `block.sum()`, which Triton's compiler binds
            setattr(interpreter.tl.tensor, name, functools.partialmethod(_as_method, member))


def _as_method(block: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function(block, *args, **kwargs)


@functools.cache
def _interpreted(function: Callable[..., Any]) -> Any:
    kernel = interpreter.InterpretedFunction(function)
    enclosing = inspect.getclosurevars(function).nonlocals
    if enclosing:  # The interpreter compiles the source again, at the top of its module.
        plain = kernel.rewrite()
        closed = types.FunctionType(
            plain.__code__, plain.__globals__ | dict(enclosing), argdefs=plain.__defaults__
        )
        closed.__annotations__ = plain.__annotations__
        kernel.rewritten_fn[function] = closed
    return kernel


def _call_in_kernel(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(interpreter._interpreter, Traffic):
        raise RuntimeError("Cannot call @triton.jit'd outside of the scope of a kernel")
    return _interpreted(function.fn)(*args, **kwargs)


def _launch(
    driver: Driver, function: Callable[..., Any], grid: Any, args: Any, kwargs: dict[str, Any]
) -> None:
    bound = _bind(function, args, kwargs)
    grid = tuple(int(size) for size in (grid(bound) if callable(grid) else grid))
    with unobserved():
        for position, value in enumerate(bound.values()):
            _check_reach(driver, position, value)
        call, tensors = _pack((function, grid, bound))
        storages = list({tensor.untyped_storage(): None for tensor in tensors})
        for tensor in tensors:
            stream = driver.stream(driver.index(None if tensor.is_cpu else tensor.device))
            driver.timeline.touch(stream, buffer(on_host(tensor)))
        traffic = Traffic(storages, _storage_at)
        try:
            _interpret(driver, call, traffic)
        finally:
            traffic.swap()
        read, written = _used(driver, traffic, tensors)
    if not read and not written:
        return
    listed = [tensor.untyped_storage() for tensor in read + written]
    slots = [listed.index(storage) for storage in storages]
    _thread.trial = call, traffic, traffic.digest()
    try:
        # Autograd knows nothing of a launch on a GPU either.
        with torch._C.DisableTorchFunction(), torch._C._AutoDispatchBelowADInplaceOrView():
            torch.ops.devsafe_sim.triton_kernel.default(function.__name__, read, written, slots, call)
    finally:
        _thread.trial = None


def _bind(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    signature = inspect.signature(function)
    # The other keywords are the compiler's, such as num_warps.
    bound = signature.bind(*args, **{name: kwargs[name] for name in signature.parameters if name in kwargs})
    bound.apply_defaults()
    return bound.arguments


def _check_reach(driver: Driver, position: int, value: Any) -> None:
    if isinstance(value, tuple):
        for item in value:
            _check_reach(driver, position, item)
    tensor = getattr(value, "base", value)  # of a descriptor, or of `triton.reinterpret`
    if not isinstance(tensor, Tensor) or not tensor.data_ptr():
        return
    if tensor.is_cpu:
        reachable = tensor.is_pinned()
    else:
        reachable = tensor.device.index == driver.index() or driver.spec.peer_access
    if not reachable:
        raise ValueError(f"Pointer argument (at {position}) cannot be accessed from Triton (cpu tensor?)")


def _pack(call: object) -> tuple[str, list[Tensor]]:
    """The call as text, in which each tensor is an offset into a numbered storage, and those tensors."""
    tensors: list[Tensor] = []
    numbers: dict[torch.UntypedStorage, int] = {}

    class Packer(pickle.Pickler):
        def persistent_id(self, value: Any) -> Any:
            if isinstance(value, Tensor):
                tensors.append(value)
                number = numbers.setdefault(value.untyped_storage(), len(numbers))
                return number, value.storage_offset() * value.itemsize, value.dtype
            if isinstance(value, interpreter.tl.constexpr) or not callable(value):
                return None
            _functions[id(value)] = value
            return id(value)

    file = io.BytesIO()
    Packer(file).dump(call)
    return file.getvalue().hex(), tensors


def _interpret(driver: Driver, call: str, traffic: Traffic) -> None:
    class Unpacker(pickle.Unpickler):
        def persistent_load(self, key: Any) -> Any:
            if isinstance(key, int):
                return _functions[key]
            number, offset, dtype = key
            return _Pointer(traffic.buffers[number].begin + offset, dtype)

    function, grid, arguments = Unpacker(io.BytesIO(bytes.fromhex(call))).load()
    with (
        _interpreting,
        np.errstate(all="ignore"),
    ):  # A GPU says nothing of overflows, in masked lanes least of all.
        native, interpreter._interpreter = interpreter._interpreter, traffic
        try:
            _InPlace(function, list(arguments), grid)(*arguments.values())
        finally:
            interpreter._interpreter = native
    if traffic.stray_store is not None:
        raise driver.error(
            f"an illegal memory access was encountered\nThe Triton kernel {function.__name__} stores to "
            f"{traffic.stray_store:#x}, which is in no tensor. Check the mask and the offsets of its stores."
        )


def _operator(
    driver: Driver, name: str, read: list[Tensor], written: list[Tensor], slots: list[int], call: str
) -> None:
    with unobserved():
        if _thread.trial is not None and _thread.trial[0] == call:
            (_, traffic, digest), _thread.trial = _thread.trial, None
            if traffic.digest() == digest:
                traffic.swap()
                return
        storages = [(read + written)[slot].untyped_storage() for slot in slots]
        _interpret(driver, call, Traffic(storages, _storage_at))


def _storage_at(address: int) -> torch.UntypedStorage | None:
    tensor = torch.ops.devsafe_sim.tensor_at(address) if address < 2**63 else None
    return None if tensor is None else tensor.untyped_storage()


def _used(driver: Driver, traffic: Traffic, tensors: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """What the kernel has read and what it has written. An argument that it has left alone counts as read."""
    # A replay may get other indices than the capture, so there an argument counts whole.
    capturing = driver.backend == "cuda" and torch.cuda.is_current_stream_capturing()
    read, written = [], []
    for used in traffic.buffers:
        arguments = [tensor for tensor in tensors if tensor.untyped_storage() is used.storage]
        if used.stored:
            written.append(_part(used.storage, used.stored, arguments, capturing))
        if used.loaded:
            read.append(_part(used.storage, used.loaded, arguments, capturing))
        if not used.loaded and not used.stored:
            read += arguments
    return read, written


def _part(storage: torch.UntypedStorage, used: Range, arguments: list[Tensor], whole: bool) -> Tensor:
    """The used bytes. An argument with gaps describes them better, since others may be using the gaps."""
    begin, end = used
    for tensor in arguments:
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        own = tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize
        if own[0] <= begin and end <= own[1] and (whole or own == used or not tensor.is_contiguous()):
            return tensor
    empty = torch.empty(0, dtype=torch.uint8, device=storage.device)
    return empty.set_(storage, begin - storage.data_ptr(), (end - begin,), (1,))
