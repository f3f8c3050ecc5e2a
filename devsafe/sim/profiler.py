"""`torch.profiler` times device operators with the events in native/profiler.h, and never starts CUPTI."""

import functools
import os
from types import SimpleNamespace
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from devsafe.sim.patching import assign


def install(backend: str) -> None:
    if "+cu" in torch.__version__:  # that wheel's profiler would complain at length that there is no driver
        os.environ.setdefault("KINETO_LOG_LEVEL", "5")
    on_host = {ProfilerActivity.CPU}
    offered = on_host | {ProfilerActivity.CUDA} if backend == "cuda" else on_host
    # Programs ask the first, and the profiler asks the second whether it can do better than events.
    assign(torch.autograd, _supported_activities=offered.copy)
    assign(torch.autograd.profiler, _supported_activities=on_host.copy)
    _always_record_the_host()
    if backend == "npu":  # there the profiler does not ask, and expects the vendor's plug-in
        states = dict(torch.autograd.ProfilerState.__members__)
        states["KINETO_PRIVATEUSE1"] = states["KINETO_PRIVATEUSE1_FALLBACK"]
        assign(torch.autograd.profiler, ProfilerState=SimpleNamespace(**states))


def _always_record_the_host() -> None:
    """A device's times hang on the host's operators here, so a profile of the device alone needs those too."""
    kind = torch.autograd.profiler.profile
    begin = kind.__init__

    @functools.wraps(begin)
    def with_host(profile: Any, *args: Any, **options: Any) -> None:
        if options.get("use_device") or options.get("use_cuda"):
            options["use_cpu"] = True
        begin(profile, *args, **options)

    assign(kind, __init__=with_host)
