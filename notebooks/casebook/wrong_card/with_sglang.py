"""Runs an experiment in a process that has imported a release of SGLang."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

from casebook import experiments

# What `sglang.srt.utils` imports and this environment lacks.
_NEEDS = ["fastapi==0.115.12", "starlette==0.46.2", "triton==3.7.1"]


def run(version: str, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """As `experiments.run`."""

    @functools.wraps(function)
    def call() -> Any:
        _import_sglang()
        return function(*args)

    releases = [f"sglang=={version}", *_NEEDS]
    return experiments.run(call, releases=releases, env=experiments.OFFLINE, **options)


def _import_sglang() -> None:
    from triton.runtime import cache

    # The stand-ins: SGLang imports these names, which Triton has dropped. Its serializer does not use them.
    cache.default_cache_dir = cache.default_dump_dir = cache.default_override_dir = None
    import sglang.srt.utils  # noqa: F401

    # A release that has the patch makes this call in both processes: in VerlEngine and in the model runner.
    if importlib.util.find_spec("sglang.srt.patch_torch"):
        from sglang.srt.patch_torch import monkey_patch_torch_reductions

        monkey_patch_torch_reductions()
