"""Run by Python at start-up when this folder is on PYTHONPATH. See the package above."""

import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType


def _execute(spec: importlib.machinery.ModuleSpec | None) -> None:
    if spec and spec.loader:
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    find = importlib.machinery.PathFinder.find_spec

    def ours(name: str) -> ModuleType:
        # The child may run in an environment that has torch but not devsafe.
        if importlib.util.find_spec("devsafe") is None:
            _execute(find("devsafe", [os.path.normpath(os.path.join(here, "../../../.."))]))
        return importlib.import_module(f"devsafe.{name}")

    _execute(importlib.util.spec_from_file_location("_devsafe_inherit", os.path.join(here, "../__init__.py")))
    inherit = sys.modules["_devsafe_inherit"]
    inherit.when_imported("torch", lambda: ours("_tools.inherit").run_entries())
    if os.environ.get("DEVSAFE_SIM"):
        inherit.when_sought(("pynvml", "torch_npu"), lambda: ours("sim.vendors").join())
    # This file hides the environment's own sitecustomize, so run that too.
    others = [
        path for path in sys.path if not os.path.abspath(path).endswith(os.path.join("inherit", "site"))
    ]
    _execute(find("sitecustomize", others))


_start()
