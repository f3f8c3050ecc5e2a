"""Process groups that ask for the vendor's library are carried by gloo, on loopback."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d


def install(device_type: str) -> None:
    if not dist.is_available():
        return
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.Backend.default_device_backend_map[device_type] = "gloo"
    if device_type not in dist.Backend.backend_capability["gloo"]:
        dist.Backend.backend_capability["gloo"].append(device_type)
    replacements = {
        "init_process_group": _on_gloo(dist.init_process_group, position=0),
        "new_group": _on_gloo(dist.new_group, position=2),
    }
    for module in (dist, distributed_c10d):
        for name, function in replacements.items():
            setattr(module, name, function)
    if device_type == "cuda":
        # Only the public name: torch's own code would go on to import NCCL's classes.
        dist.is_nccl_available = lambda: True


def _on_gloo(function: Callable[..., Any], position: int) -> Callable[..., Any]:
    def vendors(backend: object) -> bool:
        return isinstance(backend, str) and any(name in backend.lower() for name in ("nccl", "hccl"))

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if len(args) > position and vendors(args[position]):
            args = (*args[:position], "gloo", *args[position + 1 :])
        if vendors(kwargs.get("backend")):
            kwargs["backend"] = "gloo"
        kwargs.pop("pg_options", None)
        return function(*args, **kwargs)

    return call
