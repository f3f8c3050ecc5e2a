"""What cannot be simulated says so, before it reaches a compiler or a driver that is not there."""

import sys
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from devsafe._inherit import when_imported


def _refusal(what: str, instead: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(
            f"{what} cannot be simulated by devsafe. {instead}, or run this on real hardware."
        )

    return refuse


def install(backend: str) -> None:
    graphs = _refusal("CUDA graphs", "Run the step eagerly")
    kernels = _refusal("Custom device kernels", "Use a plain PyTorch path")
    cuda: Any = torch.cuda
    cuda.CUDAGraph.__new__ = cuda.graph.__init__ = cuda.graph_pool_handle = cuda.make_graphed_callables = (
        graphs
    )
    cuda._compile_kernel = cuda.ExternalStream.__new__ = cuda.caching_allocator_alloc = kernels
    cuda.jiterator._create_jit_fn = cuda.jiterator._create_multi_output_jit_fn = kernels
    torch.mps.compile_shader = kernels
    # CuPy and Numba would hand the address to a real driver.
    torch.Tensor.__cuda_array_interface__ = property(_no_interface)  # type: ignore[assignment]

    def triton() -> None:
        refuse = _refusal("Triton kernels", "Use a plain PyTorch path")
        sys.modules["triton.runtime.jit"].JITFunction.run = refuse
        sys.modules["triton.runtime.autotuner"].Autotuner.run = refuse

    def extensions() -> None:
        module: Any = sys.modules["torch.utils.cpp_extension"]
        module._get_cuda_arch_flags = module._join_cuda_home = kernels

    when_imported("triton", triton)
    when_imported("torch.utils.cpp_extension", extensions)
    _refuse_inductor(backend)


def _no_interface(tensor: torch.Tensor) -> NoReturn:
    raise AttributeError(
        "__cuda_array_interface__ cannot be simulated by devsafe: custom kernels need real hardware."
    )


def _refuse_inductor(backend: str) -> None:
    wrapper: Any = torch._TorchCompileInductorWrapper
    compile_graph = wrapper.__call__
    refuse = _refusal(
        "Triton kernels from torch.compile", 'Pass backend="aot_eager" or set TORCH_COMPILE_DISABLE=1'
    )

    def call(self: Any, graph: Any, inputs: Any, **options: Any) -> Any:
        values = [node.meta.get("example_value") for node in graph.graph.nodes]
        if any(isinstance(value, torch.Tensor) and value.device.type == backend for value in values):
            refuse()
        return compile_graph(self, graph, inputs, **options)

    wrapper.__call__ = call
