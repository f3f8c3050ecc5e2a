"""What real GPUs have shown: the records in data/hardware, and the findings that data/cases.json confirms."""

import json
from typing import Any, NamedTuple

import pandas as pd

from casebook.folders import DATA


class Record(NamedTuple):
    rows: pd.DataFrame
    label: str  # for the note of every figure that shows it


def hardware(name: str) -> Record:
    """The record called "race", "weights", "move", "load", "sanitizer" or "tests"."""
    record = json.loads((DATA / "hardware" / f"{name}.json").read_text())
    machine = record["machine"]
    label = (
        f"Measured on hardware, not in this run: one {machine['accelerator']}, torch {machine['torch']} "
        f"and devsafe as it was on {record['date']} (data/hardware/{name}.json)."
    )
    return Record(pd.DataFrame(record["rows"]), label)


def catalogue() -> dict[str, dict[str, Any]]:
    """The entries of data/cases.json that have a script, by name."""
    cases = json.loads((DATA / "cases.json").read_text())
    releases = [release for entry in cases["cases"] + cases["findings"] for release in entry["releases"]]
    return {release["name"]: release for release in releases if "name" in release}


def confirmation(name: str) -> str:
    """A sentence on whether the finding's script has shown the bug on a real GPU."""
    finding = catalogue()[name]
    state = "has been confirmed" if finding["confirmed_on_hardware"] else "has not been confirmed"
    return f"In {finding['package']} {finding['checked'][-1]}, this bug {state} on real hardware (data/cases.json)."
