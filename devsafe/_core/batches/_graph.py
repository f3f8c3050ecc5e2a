"""Searches a graph without recursion, so that depth has no limit."""

from collections.abc import Callable, Iterable
from typing import Any


def reachable(starts: Iterable[Any], neighbours: Callable[[Any], Iterable[Any]]) -> list[Any]:
    """`starts` and all that they lead to. Outside a cycle, each comes after its neighbours."""
    order: list[Any] = []
    seen = set()
    path = [(None, iter(starts))]  # each vertex on the way, with the neighbours that it has left
    while path:
        for vertex in path[-1][1]:
            if vertex not in seen:
                seen.add(vertex)
                path.append((vertex, iter(neighbours(vertex))))
                break
        else:
            order.append(path.pop()[0])
    return order[:-1]
