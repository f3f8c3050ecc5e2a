"""What Ray has given this worker, and what the worker's own program has chosen instead."""

import os
import sys
from typing import Any

from devsafe._core.placement import _masks

# The mask that Ray reads and writes for each backend.
_VARIABLES = {
    "cuda": "CUDA_VISIBLE_DEVICES",
    "rocm": "HIP_VISIBLE_DEVICES",
    "npu": "ASCEND_RT_VISIBLE_DEVICES",
    "xpu": "ZE_AFFINITY_MASK",
    "hpu": "HABANA_VISIBLE_MODULES",
    "mlu": "CN_VISIBLE_DEVICES",
}


def _context() -> Any:
    """None outside a worker: a driver is assigned nothing."""
    ray = sys.modules.get("ray")
    if ray is None or not hasattr(ray, "is_initialized") or not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    if getattr(context.worker, "mode", None) != ray.WORKER_MODE:
        return None
    return context


def _resource(backend: str) -> str:
    if backend in ("cuda", "rocm", "xpu", "mps"):
        return "GPU"
    return backend.upper()


def assigned_ids(backend: str) -> list[str] | None:
    """The devices that Ray gave this worker. None outside a worker."""
    context = _context()
    if context is None:
        return None
    return context.get_accelerator_ids().get(_resource(backend))


def _mask(backend: str) -> str | None:
    """The value of Ray's variable, if it names any device."""
    if _masks.hidden_on_purpose(backend, os.environ):
        return None
    return os.environ.get(_VARIABLES.get(backend, ""))


def _has_changed(backend: str, mask: str) -> bool:
    at_start = getattr(_context().worker, "original_visible_accelerator_ids", {})
    now = mask.split(",")
    return at_start.get(_resource(backend), now) != now


def actor_has_set_its_mask(backend: str) -> bool:
    """Whether it has named its devices itself, as verl's vLLM server does. A task may see an earlier task's."""
    mask = _mask(backend)
    return mask is not None and _has_changed(backend, mask) and _context().get_actor_id() is not None


def mask_that_may_be_meant(backend: str) -> str | None:
    """A mask, in words, if there are signs that the program and not Ray decides this worker's devices."""
    mask = _mask(backend)
    if mask is None:
        return None
    variable = _VARIABLES[backend]
    is_given = variable in _context().runtime_env.get("env_vars", {})
    ray_stands_back = os.environ.get(f"RAY_EXPERIMENTAL_NOSET_{variable}", "").lower() in ("1", "true")
    if is_given or ray_stands_back or _has_changed(backend, mask):
        return f"{variable}={mask!r}"
    return None
