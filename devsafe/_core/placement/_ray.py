"""What Ray has given this worker, and what the worker's own program has chosen instead."""

import os
import sys
from typing import Any

from devsafe._core._errors import DeviceResolutionError
from devsafe._core.placement import _masks

# The resource and the mask that Ray has for each backend.
_NAMES = {
    "cuda": ("GPU", "CUDA_VISIBLE_DEVICES"),
    "rocm": ("GPU", "HIP_VISIBLE_DEVICES"),
    "xpu": ("GPU", "ZE_AFFINITY_MASK"),
    "mps": ("GPU", ""),
    "npu": ("NPU", "ASCEND_RT_VISIBLE_DEVICES"),
    "hpu": ("HPU", "HABANA_VISIBLE_MODULES"),
    "mlu": ("MLU", "CN_VISIBLE_DEVICES"),
}


def _context(backend: str) -> Any:
    """None outside a worker: a driver is assigned nothing."""
    ray: Any = sys.modules.get("ray")
    if backend not in _NAMES or not hasattr(ray, "is_initialized") or not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    if getattr(context.worker, "mode", None) != ray.WORKER_MODE:
        return None
    return context


def has_given_mask(backend: str) -> bool:
    """Whether the mask came through `runtime_env`. Many workers may have been given the same."""
    context = _context(backend)
    if context is None:
        return False
    variable = _NAMES[backend][1]
    return context.runtime_env.get("env_vars", {}).get(variable) == os.environ.get(variable, "")


def assigned_ids(backend: str) -> list[str] | None:
    """The devices that Ray gave this worker. None outside a worker, or if the program has named them instead."""
    context = _context(backend)
    if context is None:
        return None
    resource, variable = _NAMES[backend]
    ids = context.get_accelerator_ids().get(resource)
    if ids != [] or variable not in os.environ or _masks.hidden_on_purpose(backend, os.environ):
        return ids
    if has_given_mask(backend):
        return None
    mask = os.environ[variable].split(",")
    if getattr(context.worker, "original_visible_accelerator_ids", {}).get(resource, mask) == mask:
        return ids  # The mask is only the node's.
    if context.get_actor_id() is None:
        raise DeviceResolutionError(
            f"Ray assigned no accelerator to this task, and {variable} was changed by it or by an earlier task in "
            "the same process. Ask Ray for the GPU with num_gpus=, or give the mask through runtime_env."
        )
    return None  # An actor has set its own, as verl's vLLM server does.
