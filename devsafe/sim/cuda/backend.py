"""The native half of `torch.cuda`. The Python half stays torch's own, and so does its handling of arguments."""

import importlib
import itertools
import logging
import re
import threading
import types
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any

import torch

from devsafe.sim.cuda import comm, graphs, legacy
from devsafe.sim.cuda.cudart import Runtime
from devsafe.sim.cuda.ipc import Ipc
from devsafe.sim.kernels import attention_choice
from devsafe.sim.model.identity import CUDA_VERSION, CUDNN_VERSION, Properties
from devsafe.sim.patching import assign, nothing, refusal, replace_everywhere
from devsafe.sim.runtime.devices import Devices
from devsafe.sim.runtime.memory import Memory
from devsafe.sim.runtime.streams import EventBase, StreamBase, handle_of, stream_at

_NATIVE_NAME = r"_(?:cuda|nccl|gds)_\w+"


def hide() -> None:
    """Keep a real GPU from a program that runs on another backend."""
    if torch.cuda._is_compiled():
        assign(torch._C, _cuda_getDeviceCount=lambda: 0)
        assign(torch.cuda, _cached_device_count=0)


def install(devices: Devices, memory: Memory) -> None:
    calls = {name: _unsupported(name) for name in _native_calls()}
    calls |= _device_calls(devices) | _memory_calls(memory) | _library_calls() | comm.calls()
    calls |= {"_CudaStreamBase": StreamBase, "_CudaEventBase": EventBase, **graphs.calls(devices)}
    # Python modules hold these under names of their own.
    replaced = [(getattr(torch._C, name), call) for name, call in calls.items() if hasattr(torch._C, name)]
    replaced += [
        (torch.cuda._exchange_device, calls["_cuda_exchangeDevice"]),
        (torch.cuda._maybe_exchange_device, calls["_cuda_maybeExchangeDevice"]),
        (torch.cuda._is_in_bad_fork, calls["_cuda_isInBadFork"]),
        (torch.cuda._CudaDeviceProperties, Properties),
    ]
    assign(torch._C, **calls, _CudaDeviceProperties=Properties, _has_cuda=True)
    reduce_event = ForkingPickler._extra_reducers[torch.cuda.Event]  # type: ignore[attr-defined]
    replaced += _rebuilt(torch.cuda.streams, "Stream", "ExternalStream", "Event")
    replaced += _rebuilt(torch.cuda.graphs, "CUDAGraph", "graph")
    replace_everywhere(*replaced)
    ForkingPickler.register(torch.cuda.Event, reduce_event)  # the class is a new one

    runtime = Runtime(devices, memory)
    assign(torch._C, _cudart=runtime)
    assign(torch.cuda, _cudart=runtime, _get_device_properties=devices.properties, _cached_device_count=None)
    assign(torch.cuda.nvtx, _nvtx=_Markers())
    assign(torch.version, cuda=torch.version.cuda or "{}.{}".format(*CUDA_VERSION))
    # Once it sees that version, torch complains if Triton is missing, which is optional here.
    logging.getLogger("torch.utils.flop_counter").addFilter(lambda entry: "triton" not in str(entry.msg))
    # Programs compare cuDNN's version, and torch asks is_acceptable before it calls cuDNN's own operators.
    assign(torch.backends.cudnn, is_available=lambda: True, version=lambda: CUDNN_VERSION)
    assign(torch.backends.cudnn, is_acceptable=lambda tensor: False)
    Ipc(devices.driver).install()
    legacy.install()


def _native_calls() -> set[str]:
    """The functions that a CUDA build has. The CPU wheel lacks them, but its type stubs list most."""
    stubs = Path(torch.__file__).with_name("_C") / "__init__.pyi"
    names = {name for name in dir(torch._C) if re.fullmatch(_NATIVE_NAME, name)}
    names = {name for name in names if not name.startswith("_cuda_CUDAAllocator")}  # classes
    if stubs.exists():
        names.update(re.findall(rf"^def ({_NATIVE_NAME})", stubs.read_text(), re.MULTILINE))
    return names | {
        "_cuda_attach_out_of_memory_observer",
        "_cuda_record_untuned_enable",
        "_cuda_tunableop_get_rotating_buffer_size",
    }


def _unsupported(name: str) -> Any:
    return refusal(f"torch._C.{name}, which needs NVIDIA's own libraries or allocator,", "Leave the call out")


def _device_calls(devices: Devices) -> dict[str, Any]:
    driver = devices.driver

    def start() -> None:
        driver.start()
        assign(torch.cuda, default_generators=devices.generators[: driver.count()])

    def exchange_device(index: int) -> int:
        if index >= 0:
            torch.cuda._lazy_init()
        return devices.exchange(index)

    def maybe_exchange_device(index: int) -> int:
        return devices.restore(index)

    def set_device(index: int) -> None:
        torch.cuda._lazy_init()
        devices.select(index)

    return {
        "_cuda_init": start,
        "_cuda_isInBadFork": lambda: driver.forked,
        "_cuda_getDeviceCount": driver.count,
        "_cuda_getDevice": devices.current,
        "_cuda_setDevice": set_device,
        "_cuda_exchangeDevice": exchange_device,
        "_cuda_maybeExchangeDevice": maybe_exchange_device,
        "_cuda_hasPrimaryContext": driver.has_context,
        "_cuda_canDeviceAccessPeer": devices.can_access_peer,
        "_cuda_getArchFlags": lambda: f"sm_{Properties.major}{Properties.minor}",
        "_cuda_getCompiledVersion": lambda: CUDA_VERSION[0] * 1000 + CUDA_VERSION[1] * 10,
        "_cuda_synchronize": devices.synchronize,
        "_cuda_sleep": devices.sleep,
        "_cuda_get_sync_debug_mode": devices.sync_debug_mode,
        "_cuda_set_sync_debug_mode": devices.set_sync_debug_mode,
        "_cuda_getCurrentStream": devices.current_stream,
        "_cuda_getDefaultStream": devices.default_stream,
        "_cuda_getCurrentRawStream": lambda index: handle_of(devices.current_stream(index)),
        "_cuda_getStreamFromExternal": stream_at,
        "_cuda_setStream": devices.set_stream,
    }


def _memory_calls(memory: Memory) -> dict[str, Any]:
    refuse_history = refusal("The allocator's history", "Use memory_stats() or devsafe.sim.stats()")

    def record_history(enabled: object, *options: object) -> None:
        if enabled:
            refuse_history()

    def snapshot(pool: tuple[int, ...] | None = None) -> dict[str, Any]:
        if not pool or not any(pool[:2]):
            refuse_history()
        return {"segments": graphs.segments(pool)}

    return {
        "_cuda_memoryStats": memory.stats,
        "_cuda_resetPeakMemoryStats": memory.reset_peak,
        "_cuda_resetAccumulatedMemoryStats": memory.reset_accumulated,
        "_cuda_getMemoryFraction": memory.fraction,
        "_cuda_setMemoryFraction": memory.set_fraction,
        "_cuda_emptyCache": memory.empty_cache,
        "_cuda_ipc_collect": memory.collect_exports,
        "_cuda_getAllocatorBackend": lambda: "native",
        "_cuda_cudaCachingAllocator_raw_alloc": memory.allocate,
        "_cuda_cudaCachingAllocator_raw_delete": memory.free,
        "_cuda_cudaCachingAllocator_set_allocator_settings": nothing,
        **_setting("_cuda_cudaCachingAllocator_is_enabled", "_cuda_cudaCachingAllocator_enable", True),
        **_setting("_cuda_getMemoryMetadata", "_cuda_setMemoryMetadata", ""),
        "_cuda_memorySnapshot": snapshot,
        "_cuda_record_memory_history": record_history,
        "_cuda_record_memory_history_legacy": record_history,
        "_cuda_isHistoryEnabled": lambda: False,
        "_host_emptyCache": nothing,
        # torch.compiler imports these two, and uses them only for CUDA graphs.
        "_cuda_CUDAAllocator_AllocatorState": type("AllocatorState", (), {}),
        "_set_cached_tensors_enabled": nothing,
    }


def _library_calls() -> dict[str, Any]:
    """cuBLAS and cuDNN are absent, and their settings change no result."""
    return {
        "_cuda_clearCublasWorkspaces": nothing,
        "_cuda_resetCublasWorkspaceSize": nothing,
        "_cuda_resetCublasLtWorkspaceSize": nothing,
        **_setting("_cuda_getCublasWorkspaceSize", "_cuda_setCublasWorkspaceSize", 0),
        **_setting("_cuda_getCublasLtWorkspaceSize", "_cuda_setCublasLtWorkspaceSize", 0),
        **_setting("_cuda_get_cudnn_benchmark_limit", "_cuda_set_cudnn_benchmark_limit", 10),
        "_cuda_tunableop_is_enabled": lambda: False,
        "_cuda_record_untuned_is_enabled": lambda: False,
        "_is_flash_attention_available": lambda: True,
        "_can_use_flash_attention": attention_choice.can_use_flash,
        "_can_use_mem_efficient_attention": attention_choice.can_use_efficient,
        "_can_use_cudnn_attention": lambda *_: False,
    }


def _setting(getter: str, setter: str, value: object) -> dict[str, Callable[..., Any]]:
    def change(new: object) -> None:
        nonlocal value
        value = new

    return {getter: lambda: value, setter: change}


def _rebuilt(module: types.ModuleType, *classes: str) -> list[tuple[type, type]]:
    """A class cannot change its native base, so torch's module is run again. Gives (old, new) for each class."""
    old = [getattr(module, name) for name in classes]
    importlib.reload(module)
    return [(kind, getattr(module, kind.__name__)) for kind in old]


class _Markers(threading.local):
    """NVTX with no profiler attached, which only counts."""

    depth = 0
    _ranges = itertools.count(1)

    def rangePushA(self, message: str) -> int:
        self.depth += 1
        return self.depth - 1

    def rangePop(self) -> int:
        if not self.depth:
            return -1
        self.depth -= 1
        return self.depth

    def rangeStartA(self, message: str, stream: int = 0) -> int:
        return next(self._ranges)

    deviceRangeStart = rangeStartA
    markA = rangeEnd = deviceRangeEnd = staticmethod(nothing)
