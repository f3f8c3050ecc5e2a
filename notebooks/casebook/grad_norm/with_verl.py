"""Runs an experiment in a process that has a release of verl, and one of tensordict."""

import functools
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from casebook import experiments

# What `import verl` needs and this environment lacks.
_NEEDS = ["omegaconf==2.4.0", "antlr4-python3-runtime==4.9.3"]


def run(function: Callable[..., Any], *args: Any, verl: str, tensordict: str, **options: Any) -> Any:
    """As `experiments.run`, with these two versions."""

    @functools.wraps(function)
    def call() -> Any:
        # The stand-in: on an NPU, verl imports patches for models that Transformers 5 has since changed.
        sys.modules["verl.models.transformers"] = SimpleNamespace(npu_patch=None)
        return function(*args)

    releases = [f"verl=={verl}", f"tensordict=={tensordict}", *_NEEDS]
    return experiments.run(call, releases=releases, env=experiments.OFFLINE, **options)


def reply(**tensors: Any) -> Any:
    """What a verl worker returns. Call it only in such an experiment."""
    from verl import DataProto

    return DataProto.from_dict(tensors)
