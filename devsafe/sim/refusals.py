"""What cannot be simulated says so, before it reaches a compiler or a driver that is not there."""

import sys
from typing import Any, NoReturn

import torch

from devsafe._tools.inherit import when_imported
from devsafe.sim.patching import assign, refusal

_kernels = refusal("Custom device kernels", "Use a plain PyTorch path")


def install() -> None:
    _refuse_native_resources()
    assign(torch.cuda, _compile_kernel=_kernels)
    # CuPy and Numba would hand the address to a real driver.
    assign(torch.Tensor, __cuda_array_interface__=property(_no_interface))
    when_imported("torch.utils.cpp_extension", _refuse_extensions)


def _refuse_native_resources() -> None:
    allocators = refusal("Memory pools and custom allocators", "Use the default allocator")
    for name in ("MemPool", "HostMemPool", "CUDAPluggableAllocator", "LocalizedAllocator"):
        if hasattr(torch.cuda, name):
            assign(getattr(torch.cuda, name), __new__=allocators)
    assign(torch.cuda.gds.GdsFile, __new__=refusal("GPUDirect Storage", "Read the file on the host"))
    if hasattr(torch.cuda, "GreenContext"):
        contexts = refusal("Green contexts", "Use plain streams")
        assign(torch.cuda.GreenContext, __new__=contexts, create=contexts, max_workqueue_concurrency=contexts)
        assign(torch.cuda.green_contexts, _is_locality_software_supported=lambda: False)
        if hasattr(torch.cuda.green_contexts, "SMPartition"):
            assign(torch.cuda.green_contexts.SMPartition, __new__=contexts, from_device=contexts)
    if hasattr(torch.accelerator, "Graph"):
        assign(torch.accelerator.Graph, __new__=refusal("torch.accelerator.Graph", "Use torch.cuda.graph"))
    tuning = refusal("TunableOp", "Leave the tuning out")
    assign(torch.cuda.tunable, tune_gemm_in_file=tuning, mgpu_tune_gemm_in_file=tuning)
    capabilities = refusal("The list of a GPU's dtypes", "Try the dtype")
    assign(torch._C, _accelerator_getDeviceCapability=capabilities)


def _refuse_extensions() -> None:
    assign(sys.modules["torch.utils.cpp_extension"], _get_cuda_arch_flags=_kernels, _join_cuda_home=_kernels)


def _no_interface(tensor: Any) -> NoReturn:
    raise AttributeError(
        "__cuda_array_interface__ cannot be simulated by devsafe: custom kernels need real hardware."
    )
