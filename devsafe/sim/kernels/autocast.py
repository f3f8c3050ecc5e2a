"""Autocast for `npu`, which torch leaves to the vendor. It follows CUDA's lists, read from torch's header."""

import functools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

KEY = "AutocastPrivateUse1"
_HEADER = Path(torch.__file__).with_name("include") / "ATen/autocast_mode.h"


def kernels() -> Iterator[tuple[str, Callable[..., Any]]]:
    policies = {
        "LOWER_PRECISION_FP": _lower,
        "FP32": _single,
        "FP32_SET_OPT_DTYPE": _single_unless_told,
        "PROMOTE": _widest,
    }
    header = _HEADER.read_text()
    for macro, policy in policies.items():
        body = header.partition(f"#define AT_FORALL_{macro}(_)")[2].partition("\n\n")[0]
        for packet, overload in re.findall(r"_\((\w+)(?:, (\w+))?\)", body):
            operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
            yield operator.name().removeprefix("aten::"), functools.partial(_run, operator, policy)


def _run(operator: Any, policy: Callable[..., torch.dtype | None], *args: Any, **kwargs: Any) -> Any:
    dtype = policy(args, kwargs)

    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if dtype and _eligible(tensor) else tensor

    with torch._C._ExcludeDispatchKeyGuard(torch.DispatchKeySet(getattr(torch.DispatchKey, KEY))):
        args, kwargs = tree_map_only(Tensor, cast, (args, kwargs))
        return operator(*args, **kwargs)


def _eligible(value: object) -> bool:
    if not isinstance(value, Tensor):
        return False
    return value.device.type == "npu" and value.is_floating_point() and value.dtype != torch.float64


def _lower(args: Any, kwargs: Any) -> torch.dtype:
    return torch.get_autocast_dtype("npu")


def _single(args: Any, kwargs: Any) -> torch.dtype:
    return torch.float32


def _single_unless_told(args: Any, kwargs: Any) -> torch.dtype | None:
    told = any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values()))
    return None if told else torch.float32


def _widest(args: Any, kwargs: Any) -> torch.dtype:
    dtypes = [value.dtype for value in tree_leaves((args, kwargs)) if _eligible(value)]
    return functools.reduce(torch.promote_types, dtypes, torch.get_autocast_dtype("npu"))
