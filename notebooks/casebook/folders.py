"""Where the notebooks read and write, in a checkout, in an installed wheel, or in a copy of either."""

import os
from importlib import resources
from pathlib import Path

from casebook.kernel import SetupError

NOTEBOOKS = Path(__file__).resolve().parent.parent
# `devsafe run-all DIR` sets the variable.
OUTPUT = Path(os.environ.get("DEVSAFE_OUTPUT") or NOTEBOOKS.parent / "build" / "notebooks")
RESULTS = OUTPUT / "results"


def _find(name: str, file: str, *homes: Path) -> Path:
    """The folder that has `file`. In a wheel its name begins with an underscore."""
    for home in homes:
        for folder in (home / name, home / f"_{name}"):
            if (folder / file).exists():
                return folder
    raise SetupError(
        f"The notebooks need devsafe's `{name}` folder beside their own. Copy it into {homes[0]}."
    )


def examples() -> Path:
    """Only notebook 08 needs these, so a copy without them uses the installed ones."""
    package = Path(str(resources.files("devsafe")))
    return _find("examples", "verl_grpo.py", NOTEBOOKS.parent, package, package.parent)


DATA = _find("data", "cases.json", NOTEBOOKS.parent)
