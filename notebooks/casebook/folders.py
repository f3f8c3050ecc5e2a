"""Where the notebooks read and write."""

import os
from pathlib import Path

NOTEBOOKS = Path(__file__).resolve().parent.parent
_IN_CHECKOUT = (NOTEBOOKS.parent / "pyproject.toml").exists()
_BUILD = NOTEBOOKS.parent / "build" if _IN_CHECKOUT else Path.cwd()

OUTPUT = Path(os.environ.get("DEVSAFE_OUTPUT") or _BUILD / "notebooks")  # `devsafe run-all DIR` sets it
RESULTS = OUTPUT / "results"
DATA = NOTEBOOKS.parent / ("data" if _IN_CHECKOUT else "_data")
EXAMPLES = NOTEBOOKS.parent / ("examples" if _IN_CHECKOUT else "_examples")
