"""NVIDIA's library of mathematics for kernels. Triton's interpreter has none of it, so torch's functions stand in."""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

import torch

from devsafe.sim.patching import refusal

_SAME_IN_TORCH = (
    "abs acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf erfc erfinv exp exp2 expm1 floor fmod "
    "hypot isinf isnan lgamma log log10 log1p log2 nextafter pow rsqrt signbit sin sinh sqrt tan tanh trunc"
)
_FUNCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    **{name: getattr(torch, name) for name in _SAME_IN_TORCH.split()},
    "div_rn": torch.div,
    "fast_dividef": torch.div,
    "fast_expf": torch.exp,
    "fast_logf": torch.log,
    "fast_tanhf": torch.tanh,
    "finitef": torch.isfinite,
    "llrint": lambda x: x.round().long(),
    "nearbyint": torch.round,
    "rint": torch.round,
    "round": lambda x: x.trunc() + (x.frac() * 2).trunc(),  # halves go away from zero
}


def install() -> None:
    for path in ("triton.language.extra.libdevice", "triton.language.extra.cuda.libdevice"):
        module = importlib.import_module(path)
        for name, original in inspect.getmembers(module, inspect.isfunction):
            if original.__module__ != path:
                continue
            if name in _FUNCTIONS:
                setattr(module, name, functools.partial(_apply, _FUNCTIONS[name]))
            else:
                setattr(module, name, refusal(f"libdevice.{name}", "Use triton.language's own functions"))


def _apply(function: Callable[..., torch.Tensor], *arguments: Any) -> Any:
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle, interpreter_semantic

    blocks = [interpreter_semantic.to_tensor(argument) for argument in arguments]
    for block in blocks:
        if block.dtype.is_floating() and block.dtype.primitive_bitwidth < 32:
            raise ValueError(f"libdevice takes no {block.dtype}. Convert with .to(tl.float32) first.")
    result = function(*(torch.from_numpy(block.handle.data.copy()) for block in blocks))
    dtype = tl.int1 if result.dtype == torch.bool else getattr(tl, str(result.dtype).removeprefix("torch."))
    is_block = any(block.type.is_block() for block in blocks)
    kind = tl.block_type(dtype, list(result.shape)) if is_block else dtype
    return tl.tensor(TensorHandle(result.numpy(), dtype), kind)
