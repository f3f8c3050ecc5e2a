"""`torch.compile` traces as it does on a GPU. Where Inductor would write device kernels, the graph runs as traced."""

import functools
import sys
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from devsafe._tools.inherit import when_imported
from devsafe.sim.patching import notice, refusal, replace_everywhere


def install(backend: str) -> None:
    when_imported("torch._dynamo", _prepare_dynamo)
    when_imported("torch._inductor.compile_fx", functools.partial(_bypass_inductor, backend))
    when_imported("torch._inductor.cudagraph_trees", _bypass_graph_trees)


def _prepare_dynamo() -> None:
    rules = sys.modules["torch._dynamo.trace_rules"]
    rules.add("devsafe.sim")  # it stands for native code, which is never traced
    rules.clear_lru_cache()  # dynamo knows functions by identity, and some have been replaced
    sys.modules["torch._dynamo.utils"].common_constant_types.add(torch.cuda._CudaDeviceProperties)


def _bypass_inductor(backend: str) -> None:
    compile_graph = sys.modules["torch._inductor.compile_fx"].compile_fx

    @functools.wraps(compile_graph)
    def compile_on_host_only(
        model_: torch.fx.GraphModule, example_inputs_: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not _uses(backend, model_, example_inputs_):
            return compile_graph(model_, example_inputs_, *args, **kwargs)
        if sys.modules["torch._inductor.virtualized"].V.aot_compilation:
            refusal("AOTInductor's device kernels", "Run the exported program's module()")()
        _say_once()
        if _checkpoints(model_):  # as traced, the second pass would draw other random numbers
            return torch._dynamo.lookup_backend("aot_eager")(model_, example_inputs_)
        return model_.forward

    replace_everywhere((compile_graph, compile_on_host_only))


def _bypass_graph_trees() -> None:
    """The "cudagraphs" backend. Its recordings need the real allocator's pools."""

    def as_it_is(model: Any, *args: Any, **kwargs: Any) -> Any:
        _say_once()
        return model

    replace_everywhere((sys.modules["torch._inductor.cudagraph_trees"].cudagraphify_impl, as_it_is))


def _checkpoints(graph: torch.fx.GraphModule) -> bool:
    for part in graph.modules():
        nodes = part.graph.nodes if isinstance(part, torch.fx.GraphModule) else ()
        if any(node.target is torch.ops.higher_order.tag_activation_checkpoint for node in nodes):
            return True
    return False


def _uses(backend: str, graph: torch.fx.GraphModule, inputs: Any) -> bool:
    values = [inputs]
    for node in graph.graph.nodes:
        values += [node.meta.get("example_value"), node.meta.get("val")]
    return any(
        isinstance(value, torch.Tensor) and value.device.type == backend for value in tree_leaves(values)
    )


@functools.cache
def _say_once() -> None:
    notice(
        "torch.compile traces as usual, but its graphs run eagerly: Inductor's device kernels need real hardware"
    )
