"""Runs each scenario of a program twice, as a near miss and as a trigger, each in a check of its own."""

import inspect
import json
import os
from pathlib import Path

from devsafe.sanitizer import sanitize


def play(namespace, settle=lambda: None):
    """A scenario is a function of `faulty`. `settle` runs at the end of each check."""
    results = {}
    for name, scenario in list(namespace.items()):
        if not inspect.isfunction(scenario) or list(inspect.signature(scenario).parameters) != ["faulty"]:
            continue
        for faulty in (False, True):
            with sanitize(raises=False) as report:
                try:
                    scenario(faulty)
                except (RuntimeError, TypeError, ValueError):
                    if not faulty:
                        raise
                settle()
            results[f"{name} {faulty}"] = report.to_dict()["findings"]
    Path(f"findings-{os.getpid()}.json").write_text(json.dumps(results))
