"""What real GPUs have shown: the records that `make gpu-check` leaves in data/hardware."""

import json
from typing import NamedTuple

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
