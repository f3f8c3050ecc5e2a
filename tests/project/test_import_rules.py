"""The three parts stay apart, and importing them changes nothing."""

import ast
import json
import re

import pytest
import torch
from torch.distributed.tensor import DeviceMesh, DTensor

from tests.processes import ROOT, run

PACKAGE = ROOT / "devsafe"


def sources(*parts):
    return [path for part in parts for path in sorted((PACKAGE / part).rglob("*.py"))]


CORE = sources("_core")
LIBRARY = [*CORE, *sources("_ipc", "_sharing", "_weights"), PACKAGE / "relay.py"]
CHECKS, SIMULATOR, SANITIZER = sources("_tools/verify"), sources("sim"), sources("sanitizer")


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


def parts_used_by(paths):
    return {name.split(".")[1] for name in imports(paths) if name.startswith("devsafe.")}


@pytest.mark.parametrize("paths", [LIBRARY, SANITIZER, CHECKS], ids=["library", "sanitizer", "checks"])
def test_the_simulator_is_neither_imported_nor_detected(paths):
    assert "torch" in imports(paths)
    assert [name for name in imports(paths) if name.startswith("devsafe.sim")] == []
    assert [path.name for path in paths if "devsafe_sim" in path.read_text().lower()] == []


def test_the_simulator_never_imports_the_library():
    assert parts_used_by(SIMULATOR) == {"sim", "_tools"}
    tools = {name.split(".")[2] for name in imports(SIMULATOR) if name.startswith("devsafe._tools")}
    assert tools == {"inherit"}
    assert parts_used_by(sources("_tools/inherit")) == set()


def test_the_simulators_model_stands_alone():
    used = imports(sources("sim/model"))
    assert [name for name in used if name.startswith("torch")] == []
    assert {name.split(".")[2] for name in used if name.startswith("devsafe.sim")} == {"model"}


def test_the_core_stays_inside_one_process():
    assert parts_used_by(CORE) == {"_core"}


def test_the_library_never_imports_what_is_built_on_it():
    assert parts_used_by(LIBRARY) == {"_core", "_ipc", "_sharing", "_weights"}


def test_the_sanitizer_reaches_the_library_through_one_module():
    users = [path.name for path in SANITIZER if parts_used_by([path]) - {"sanitizer", "_tools"}]
    assert users == ["_library.py"]


def test_a_newcomer_sees_twelve_entries_at_most():
    assert len([path for path in PACKAGE.iterdir() if path.name != "__pycache__"]) <= 12


def is_private(name):
    return bool(re.fullmatch(r"_[a-zA-Z]\w*", name))


def private_torch_names(source):
    """The private names of torch's that `source` reaches: by import, by attribute on anything, or by string."""
    owners = (torch, torch.nn.Module(), torch.Tensor, torch.UntypedStorage, torch.cuda, DTensor, DeviceMesh)
    theirs = {name for owner in owners for name in dir(owner) if is_private(name)} - {"_replace"}
    found = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            owner = ast.unparse(node.value)
            if owner.split(".")[0] in ("torch", "nn", "dist") or (owner != "self" and node.attr in theirs):
                found.add(node.attr)
        elif isinstance(node, ast.Constant) and node.value in theirs:
            found.add(node.value)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                parts = f"{getattr(node, 'module', None) or alias.name}.{alias.name}".split(".")
                found.update(filter(is_private, parts) if parts[0] == "torch" else ())
    return found


@pytest.mark.parametrize(
    "line",
    [
        "torch._C",
        "torch.utils._pytree",
        "import torch._dynamo",
        "from torch.utils import _pytree",
        "module._parameters",
        "self.shard._local_tensor",
        "vars(module).pop('_buffers')",
    ],
)
def test_the_rule_on_private_torch_can_fail(line):
    assert private_torch_names(line)


def test_private_torch_stays_in_one_library_module():
    users = {path.name: names for path in LIBRARY if (names := private_torch_names(path.read_text()))}
    assert users.pop("_torch_private.py") and users == {}


def code_of(notebook):
    return "".join(line for cell in json.loads(notebook.read_text())["cells"] for line in cell["source"])


def test_integrations_examples_and_notebooks_use_public_names_only():
    paths = [
        *PACKAGE.glob("integrations/**/*.py"),
        *ROOT.glob("examples/*.py"),
        *ROOT.glob("notebooks/**/*.py"),
    ]
    assert [path.name for path in ROOT.glob("notebooks/*.ipynb") if "devsafe._" in code_of(path)] == []
    ours = [name for name in imports(paths) if name.startswith("devsafe")]
    assert ours and [name for name in ours if "._" in name] == []
    assert [path.name for path in paths if "devsafe._" in path.read_text()] == []


def test_the_models_the_plugin_and_the_command_line_start_without_torch():
    modules = "sim.model.machine sim.model.masks sim.model.timeline sim.vendors"
    modules += " sanitizer.rules._order _tools.pytest_plugin"
    modules += " _tools.cli.sim _tools.cli.check _tools.cli.doctor _tools.cli.run_all"
    program = f"import sys, {', '.join(f'devsafe.{name}' for name in modules.split())}; print('torch' in sys.modules)"
    assert run("-c", program, fresh=True).stdout == "False\n"


def test_importing_changes_nothing_in_torch_and_needs_no_other_package():
    program = """
import sys, packaging.version, torch, safetensors.torch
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
    assert run("-c", program, fresh=True).stdout == "['devsafe']\n"
