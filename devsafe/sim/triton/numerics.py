"""Mends where Triton's interpreter computes something else than a compiled kernel does.

NumPy has no bfloat16 or float8, so the interpreter keeps their bits in integers. It then adds and multiplies those
integers, and truncates where a GPU rounds. It also leaves a float argument a Python number, which has no `.to`.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

from devsafe.sim.patching import assign

_NARROW = {
    "bf16": (torch.bfloat16, torch.uint16),
    "fp8e4nv": (torch.float8_e4m3fn, torch.uint8),
    "fp8e5": (torch.float8_e5m2, torch.uint8),
}


def install() -> None:
    builder = interpreter.InterpreterBuilder
    for name in ("unary_op", "binary_op", "ternary_op", "create_fma", "create_dot"):
        setattr(builder, name, _in_float32(getattr(builder, name)))
    assign(builder, cast_impl=_casting(builder.cast_impl), create_fp_to_fp=_casting(builder.create_fp_to_fp))
    assign(builder, get_bf16=lambda self, value: _narrowed(self.get_fp32(value), tl.bfloat16))
    assign(builder, create_atomic_rmw=_atomic(builder.create_atomic_rmw))
    for kind in (interpreter.ReduceOps, interpreter.ScanOps):
        assign(kind, apply_impl=_reducing(kind.apply_impl))
    assign(interpreter, _implicit_cvt=functools.partial(_argument, interpreter._implicit_cvt))


def _is_narrow(value: Any) -> bool:
    return isinstance(value, TensorHandle) and value.dtype.scalar.name in _NARROW and value.data.dtype != bool


def _widened(value: Any) -> Any:
    if not _is_narrow(value):
        return value
    dtype, _ = _NARROW[value.dtype.scalar.name]
    return TensorHandle(torch.from_numpy(np.array(value.data)).view(dtype).float().numpy(), tl.float32)


def _narrowed(value: Any, kind: Any) -> Any:
    dtype, bits = _NARROW[kind.name]
    numbers = torch.from_numpy(np.array(value.data, dtype=np.float32))
    if bits == torch.uint8:  # a GPU saturates
        numbers = numbers.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return TensorHandle(numbers.to(dtype).view(bits).numpy(), kind)


def _in_float32(operation: Callable[..., Any]) -> Callable[..., Any]:
    def compute(builder: Any, *arguments: Any) -> Any:
        result = operation(builder, *map(_widened, arguments))
        last = [argument for argument in arguments if isinstance(argument, TensorHandle)][-1]
        if _is_narrow(last) and result.data.dtype != bool:
            return _narrowed(result, last.dtype.scalar)
        return result

    return compute


def _casting(cast: Callable[..., Any]) -> Callable[..., Any]:
    def convert(builder: Any, value: Any, kind: Any, rounding: Any = None) -> Any:
        target = kind.scalar
        if rounding is not None and rounding.name == "RTZ":
            return cast(builder, value, kind, rounding)
        if target.name in _NARROW:
            return _narrowed(_widened(value), target)
        return TensorHandle(_widened(value).data.astype(interpreter._get_np_dtype(target)), target)

    return convert


def _reducing(reduce: Callable[..., Any]) -> Callable[..., Any]:
    def compute(operation: Any, blocks: tuple[Any, ...]) -> Any:
        cast = interpreter.interpreter_semantic.cast
        wide = [cast(block, tl.float32) if block.dtype.name in _NARROW else block for block in blocks]
        results = reduce(operation, tuple(wide))
        if not isinstance(results, list | tuple):
            results = [results]
        return [
            cast(result, block.dtype) if block.dtype.name in _NARROW else result
            for result, block in zip(results, blocks, strict=True)
        ]

    return compute


def _atomic(update: Callable[..., Any]) -> Callable[..., Any]:
    def compute(builder: Any, operation: Any, pointers: Any, values: Any, mask: Any, *order: Any) -> Any:
        if not _is_narrow(values) or operation.name != "FADD":
            return update(builder, operation, pointers, values, mask, *order)
        before, memory = values.clone(), interpreter._interpreter
        for lane in np.ndindex(values.data.shape):  # one by one, since two may have the same address
            address, value, active = (np.array([each.data[lane]]) for each in (pointers, values, mask))
            old = memory.load(address, active, value, value.dtype)
            total = builder.create_fadd(TensorHandle(old, values.dtype), TensorHandle(value, values.dtype))
            memory.store(address, total.data, active)
            before.data[lane] = old[0]
        return before

    return compute


def _argument(convert: Callable[[Any], Any], value: Any) -> Any:
    builder = interpreter.interpreter_builder
    if isinstance(value, bool):
        return tl.tensor(builder.get_int1(value), tl.int1)
    if isinstance(value, float):
        return tl.tensor(builder.get_fp32(value), tl.float32)
    return convert(value)
