"""Searches a graph without recursion, so that depth has no limit."""

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

Vertex = TypeVar("Vertex", bound=Hashable)


def reachable(starts: Iterable[Vertex], neighbours: Callable[[Vertex], Iterable[Vertex]]) -> list[Vertex]:
    """`starts` and all that they lead to. Outside a cycle, each comes after its neighbours."""
    order: list[Vertex] = []
    seen: set[Vertex] = set()
    path: list[Vertex] = []  # from a start to the vertex being searched
    untried = [iter(starts)]  # the remaining starts, then the remaining neighbours of each vertex of `path`
    while untried:
        for vertex in untried[-1]:
            if vertex not in seen:
                seen.add(vertex)
                path.append(vertex)
                untried.append(iter(neighbours(vertex)))
                break
        else:
            untried.pop()
            if path:
                order.append(path.pop())
    return order
