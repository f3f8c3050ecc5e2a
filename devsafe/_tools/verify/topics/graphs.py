"""What a CUDA graph holds, and what its replay is."""

from collections.abc import Callable

import torch

from devsafe._tools.verify.checks import CUDA_LIKE, check, expect
from devsafe._tools.verify.rig import Rig
from devsafe._tools.verify.topics.races import ORDERS

_SIZE = 4096


def _captured(step: Callable[[], torch.Tensor]) -> tuple[torch.cuda.CUDAGraph, torch.Tensor]:
    step()  # Kernels are loaded outside the capture.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step()
    return graph, result


def _successors(rig: Rig, address: int) -> list[torch.Tensor]:
    """Tensors of sevens, until one has this address. The allocator may have other blocks to hand out first."""
    made = [torch.full((_SIZE,), 7.0, device=rig.card)]
    while made[-1].data_ptr() != address and len(made) < 4096:
        made.append(torch.full((_SIZE,), 7.0, device=rig.card))
    return made


def _between_neighbours(rig: Rig) -> list[torch.Tensor]:
    """Three tensors of ones. The outer two keep the middle one's block from being merged or released."""
    return [torch.ones(_SIZE, device=rig.card) for _ in range(3)]


@check(backends=CUDA_LIKE)
def a_graph_holds_addresses(rig: Rig) -> None:
    """A graph does not keep its inputs. A replay reads, and writes, whichever tensor has their memory by then."""
    weights = _between_neighbours(rig)
    graph, answer = _captured(lambda: weights[1].add_(1) * 1)
    address, before = weights[1].data_ptr(), rig.api.memory_allocated(0)
    del weights[1]
    expect("the bytes freed", before - rig.api.memory_allocated(0), 4 * _SIZE)
    graph.replay()
    expect("the answer while the memory is vacant", answer[0].item(), 3)
    tenant = _successors(rig, address)[-1]
    graph.replay()
    expect("the answer and the next tensor", (answer[0].item(), tenant[0].item()), (8, 8))


@check(backends=CUDA_LIKE)
def a_graph_keeps_its_pool(rig: Rig) -> None:
    """What a capture allocated stays reserved until the graph is gone, and a replay allocates nothing."""
    nbytes = 2**25
    graph, total = _captured(lambda: torch.ones(nbytes // 4, device=rig.card)[:4].sum())
    rig.api.empty_cache()
    rig.api.reset_peak_memory_stats(0)
    reserved = rig.api.memory_reserved(0)
    graph.replay()
    expect("the sum", total.item(), 4)
    expect("the bytes that it took", rig.api.max_memory_allocated(0) - rig.api.memory_allocated(0), 0)
    del graph, total
    rig.api.empty_cache()
    expect("the pool came back only now", reserved - rig.api.memory_reserved(0) >= nbytes, True)


@check(ORDERS, backends=CUDA_LIKE)
def a_replay_is_work_on_the_current_stream(rig: Rig, order: str) -> None:
    """A replay runs on the current stream, so a refill on another overtakes all of it unless that waits."""
    side, tokens = rig.api.Stream(), torch.empty(_SIZE, device=rig.card).fill_(1)
    graph, answer = _captured(lambda: sum((tokens for _ in range(600)), tokens * 0))
    graph.replay()  # The first one uploads the graph.
    rig.wait()
    rig.stall()
    graph.replay()
    if order == "ordered":
        side.wait_stream(rig.api.current_stream())
    with rig.api.stream(side):
        tokens.fill_(2)
    rig.wait()
    expect("the answer", answer[0].item(), 600 if order == "ordered" else 1200)
