"""What a notebook ran on, and the tables that it leaves behind."""

import json
import platform
from importlib.metadata import version

import pandas as pd

from casebook.folders import RESULTS


def versions(*packages: str) -> dict[str, str]:
    return {"python": platform.python_version(), **{name: version(name) for name in ("torch", *packages)}}


def describe(*packages: str) -> None:
    listed = ", ".join(f"{name} {number}" for name, number in versions(*packages).items())
    print(f"{listed}.\nEach result says whether it is simulated or measured on hardware.")


def record(notebook: str, hardware: str = "simulated", /, **tables: pd.DataFrame) -> None:
    """Save a notebook's result tables, such as record("04_grad_norm", summary=frame)."""
    result = {
        "format": 1,
        "command": f"make notebooks ONLY={notebook[:2]}",
        "hardware": hardware,
        "versions": versions(),
        "tables": {name: _rows(table) for name, table in tables.items()},
    }
    RESULTS.mkdir(parents=True, exist_ok=True)
    (RESULTS / f"{notebook}.json").write_text(json.dumps(result, indent=1) + "\n")


def _rows(table: pd.DataFrame) -> list[dict]:
    flat = table.reset_index(drop=not any(table.index.names))
    return json.loads(flat.to_json(orient="records", double_precision=6))
