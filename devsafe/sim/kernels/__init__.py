"""Operators whose CPU kernel is missing, or is not what a device does. They are written with other operators."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from devsafe.sim.kernels import (
    attention_choice,
    autocast,
    dtypes,
    efficient_attention,
    elementwise,
    flash_attention,
    norms,
    products,
    quirks,
    recurrent,
    softmax,
)

DISPATCH_KEYS = {"cuda": "CUDA", "npu": "PrivateUse1", "mps": "MPS"}
_libraries: list[torch.library.Library] = []  # kernels last as long as their library

_TRIVIAL = {
    "_use_cudnn_ctc_loss": lambda *arguments: False,
    "_use_cudnn_ctc_loss.Tensor": lambda *arguments: False,
    "_use_miopen_ctc_loss": lambda *arguments: False,
    "_use_miopen_ctc_loss.Tensor": lambda *arguments: False,
}


def install(backend: str) -> None:
    key = DISPATCH_KEYS[backend]
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    kernels: dict[str, Any] = dict(_TRIVIAL)
    for module in (efficient_attention, flash_attention, elementwise, norms, products, quirks, recurrent):
        kernels.update(module.KERNELS)
    if backend == "cuda":
        kernels.update({name: functools.partial(quirks.no_kernel, name) for name in quirks.ONLY_ON_THE_HOST})
    composites: dict[str, Callable[..., Any]] = {"scaled_dot_product_attention": attention_choice.choose}
    if backend == "npu":
        # Without this, Module.to("npu") makes new parameters, which unties shared weights.
        composites["_has_compatible_shallow_copy_type"] = _same_layout

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns about overriding
        for name, kernel in kernels.items():
            if _exists(name):
                library.impl(name, kernel, key, allow_override=True)
        for name, kernel in composites.items():
            library.impl(name, kernel, key, allow_override=True)
            library.impl(name, kernel, f"Autograd{key}", allow_override=True)
        for name, adapter in (softmax.ADAPTERS | dtypes.ADAPTERS | quirks.ADAPTERS).items():
            library.impl(name, _around(adapter, name, key), key, allow_override=True)
    if backend == "npu":
        _install_autocast(library)


def _install_autocast(library: torch.library.Library) -> None:
    every_namespace = torch.library.Library("_", "IMPL")
    _libraries.append(every_namespace)
    every_namespace.fallback(torch.library.fallthrough_kernel, autocast.KEY)
    for name, kernel in autocast.kernels():
        library.impl(name, kernel, autocast.KEY)


def _exists(name: str) -> bool:
    """Older releases lack some of these operators."""
    packet, _, overload = name.partition(".")
    return hasattr(getattr(torch.ops.aten, packet, None), overload or "default")


def _around(adapter: Callable[..., Tensor], name: str, key: str) -> Callable[..., Tensor]:
    """`adapter`, with the kernel that it replaces as its first argument."""
    keys = torch.DispatchKeySet(getattr(torch.DispatchKey, key))
    plain = functools.partial(torch.library.get_kernel(f"aten::{name}", key).call_boxed, keys)
    return functools.partial(adapter, plain)


def _same_layout(tensor: Tensor, other: Tensor) -> bool:
    return tensor.layout == other.layout and tensor.is_meta == other.is_meta
