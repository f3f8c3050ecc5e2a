"""Hooks on work that reaches a GPU's memory without any operator, so that the summary can list it."""

import itertools
import os
import re
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import torch

from devsafe._tools import inherit
from devsafe.sanitizer.hooks import _private
from devsafe.sanitizer.hooks._patches import wrap
from devsafe.sanitizer.hooks._tracker import Tracker
from devsafe.sanitizer.hooks._waits import current_stream
from devsafe.sanitizer.report._journal import ENTRY
from devsafe.sanitizer.report._sites import here

Call = Callable[[], Any]
TRITON = "triton.runtime.jit"


def install() -> None:
    wrap(getattr(sys.modules.get(TRITON), "JITFunction", None), "run", _launch_triton, pause=False)
    wrap(torch.utils.dlpack, "to_dlpack", hand_over)
    wrap(torch, "to_dlpack", hand_over)
    wrap(subprocess.Popen, "__init__", _start_program, pause=False)


def _launch_triton(tracker: Tracker, call: Call, kernel: Any, *args: Any, **kwargs: Any) -> Any:
    """A launch that torch dispatches as an operator has been seen, with its reads and writes."""
    with tracker.lock:
        before = _work_issued(tracker)
    result = call()
    with tracker.lock:
        if not kwargs.get("warmup") and _work_issued(tracker) == before:
            current_stream(tracker)  # The launch counts as a use of its GPU.
            tracker.cannot_see(f"the Triton kernel {kernel.__name__}", here())
    return result


def _work_issued(tracker: Tracker) -> int:
    return sum(stream.tick for stream in tracker.order.streams.values())


def _start_program(tracker: Tracker, call: Call, popen: Any, *args: Any, **kwargs: Any) -> None:
    """Packages start helpers in an environment of their own all the time, so only the user's calls count."""
    call()
    words, place = popen.args if isinstance(popen.args, list | tuple) else [], here()
    if not words or place[1] or not os.path.basename(os.fsdecode(words[0])).startswith("python"):
        return
    options = itertools.takewhile(lambda word: re.fullmatch("-[^cm]+", word), map(os.fsdecode, words[1:]))
    is_isolated = any(re.match("-[a-zA-Z]*[EIS]", option) for option in options)
    env = kwargs.get("env")
    if is_isolated or not inherit.reaches(os.environ if env is None else env, ENTRY):
        with tracker.lock:
            tracker.cannot_see("a Python process that ignores or lacks the check's environment", place)


def hand_over(tracker: Tracker, call: Call, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    result = call()
    with tracker.lock, _private.no_torch_function():
        if not tensor.is_cpu:
            tracker.cannot_see("what another library does with the GPU tensor that it was given", here())
    return result
