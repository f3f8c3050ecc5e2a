"""Compiled operators of other packages, such as torchvision's. Each runs with its CPU kernel, or is refused.

A library may be loaded at any time, so an operator is looked at when Python first asks for it by name.
"""

import functools
import re
from typing import Any

import torch

from devsafe.sim.kernels import DISPATCH_KEYS
from devsafe.sim.patching import assign
from devsafe.sim.runtime.driver import Driver

_ROUTED_ALREADY = ("aten", "c10d", "devsafe_sim")


def install(driver: Driver) -> None:
    kind = torch._ops._OpNamespace
    look_up = kind.__getattr__

    @functools.wraps(look_up)
    def look_up_and_route(namespace: Any, name: str) -> Any:
        operator = look_up(namespace, name)
        if namespace.name not in _ROUTED_ALREADY:
            _route(driver, operator)
        return operator

    assign(kind, __getattr__=look_up_and_route)
    for namespace in list(vars(torch.ops).values()):
        if type(namespace) is kind and namespace.name not in _ROUTED_ALREADY:
            for name in list(namespace):
                if operator := vars(namespace).get(name):
                    _route(driver, operator)


def _route(driver: Driver, operator: Any) -> None:
    """A kernel written in Python runs as it is, and an operator that Python gave only to the CPU stays so."""
    name = operator._qualified_op_name
    for overload in operator._overload_names:
        kernels = torch._C._dispatch_dump(f"{name}.{overload}" if overload else name)
        files = dict(re.findall(r"^(\w+): registered at (\S+?):\d", kernels, re.MULTILINE))
        file = files.get(DISPATCH_KEYS[driver.backend]) or files.get("CPU", "")
        if file.endswith((".cpp", ".cc", ".cxx", ".cu", ".h", ".hpp", ".cuh")):
            driver.native.sim_route(name.encode(), overload.encode())
