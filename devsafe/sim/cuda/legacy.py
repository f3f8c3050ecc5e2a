"""The typed tensor classes, such as `torch.cuda.FloatTensor`, which torch implements in native code."""

from typing import Any

import torch
from torch import Tensor

from devsafe.sim.patching import assign, refusal

_TYPES = ("BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short")
_refuse_sparse = refusal("A typed sparse constructor", "Use torch.sparse_coo_tensor")


class _TensorType(type):
    on_host: Any
    dtype: torch.dtype

    def __call__(cls, *args: Any, device: Any = "cuda") -> Tensor:
        if not isinstance(device, int) and torch.device(device).type != "cuda":
            raise RuntimeError(
                f"legacy constructor expects device type: cuda but device type: {device} was passed"
            )
        if len(args) != 1 or not (isinstance(args[0], Tensor) or torch.is_storage(args[0])):
            return cls.on_host(*args).to(device)
        source: Any = args[0]
        if source.device.type != "cuda" or getattr(source, "dtype", cls.dtype) != cls.dtype:
            raise TypeError(f"expected {cls.__name__} (got {source.type()})")
        if isinstance(source, Tensor):
            return torch.ops.aten.alias(source)
        return torch.empty(0, dtype=cls.dtype, device=source.device).set_(source)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, Tensor) and value.type() == cls.__name__


def install() -> None:
    for name in _TYPES:
        on_host = getattr(torch, f"{name}Tensor")
        members = {"on_host": on_host, "dtype": on_host.dtype, "layout": torch.strided}
        members |= {"is_cuda": True, "is_sparse": False}
        setattr(torch.cuda, f"{name}Tensor", _TensorType(f"torch.cuda.{name}Tensor", (), members))
        if name != "Bool":
            sparse = type(f"torch.cuda.sparse.{name}Tensor", (), {"__new__": _refuse_sparse})
            setattr(torch.cuda.sparse, f"{name}Tensor", sparse)

    set_on_host = torch._C._set_default_tensor_type
    default_is_on_card = False

    def set_default_type(kind: Any) -> None:
        nonlocal default_is_on_card
        on_card = isinstance(kind, _TensorType)
        set_on_host(kind.on_host if on_card else kind)
        if on_card != default_is_on_card:
            torch.set_default_device("cuda" if on_card else None)
        default_is_on_card = on_card

    assign(torch._C, _set_default_tensor_type=set_default_type)
