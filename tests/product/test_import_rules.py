"""The three parts stay apart, and importing them changes nothing."""

import ast

import pytest

from tests.processes import ROOT, run

PACKAGE = ROOT / "devsafe"
LIBRARY = [*PACKAGE.glob("_[a-z]*.py"), PACKAGE / "relay.py"]
LIBRARY += [path for path in PACKAGE.glob("_*/*.py") if path.parent.name != "_inherit"]
SIMULATOR, SANITIZER = (sorted((PACKAGE / part).glob("*.py")) for part in ("sim", "sanitizer"))


def imports(paths):
    names = set()
    for path in paths:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path}: a relative import would slip past these rules"
                names |= {f"{node.module}.{alias.name}" for alias in node.names}
    return names


@pytest.mark.parametrize("paths", [LIBRARY, SANITIZER], ids=["library", "sanitizer"])
def test_the_simulator_is_neither_imported_nor_detected(paths):
    assert "torch" in imports(paths)
    assert [name for name in imports(paths) if name.startswith("devsafe.sim")] == []
    assert [path.name for path in paths if "devsafe_sim" in path.read_text().lower()] == []


def test_the_simulator_never_imports_the_library():
    ours = {name.split(".")[1] for name in imports(SIMULATOR) if name.startswith("devsafe.")}
    assert ours == {"sim", "_inherit"}


def test_private_torch_stays_in_one_library_module():
    def private(node):
        hidden = (
            isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.startswith("__")
        )
        return hidden and ast.unparse(node).startswith("torch.")

    users = [path for path in LIBRARY if any(map(private, ast.walk(ast.parse(path.read_text()))))]
    users += [
        path
        for path in LIBRARY
        if any(name.startswith("torch.") and "._" in name for name in imports([path]))
    ]
    assert {path.name for path in users} == {"_torch_private.py"}


def test_the_models_the_plugin_and_the_command_line_start_without_torch():
    modules = "sim.machine sim.masks sim.timeline sanitizer._order pytest_plugin"
    modules += " cli.sim cli.check cli.doctor cli.run_all"
    program = f"import sys, {', '.join(f'devsafe.{name}' for name in modules.split())}; print('torch' in sys.modules)"
    assert run("-c", program).stdout == "False\n"


def test_importing_changes_nothing_in_torch_and_needs_no_other_package():
    program = """
import sys, torch, safetensors.torch
from multiprocessing.reduction import ForkingPickler

def state():
    owners = (torch, torch.cuda, torch.Tensor, torch.UntypedStorage, torch.multiprocessing.reductions, torch._C)
    reducers = {kind: reducer for kind, reducer in ForkingPickler._extra_reducers.items() if kind.__name__ != "Parcel"}
    return [{name: id(value) for name, value in vars(owner).items()} for owner in owners], reducers

before, modules = state(), set(sys.modules)
from devsafe import *
import devsafe.sanitizer, devsafe.sim
assert state() == before and not torch.cuda.is_initialized()
print(sorted({name.split(".")[0] for name in set(sys.modules) - modules} - sys.stdlib_module_names - {"torch"}))
"""
    assert run("-c", program).stdout == "['devsafe']\n"
