"""Runs a program under `devsafe check` on the simulator."""

import json
import sys
import textwrap

from tests.processes import run


def check(folder, source, options="--devices 2", *, launcher=(), status=1, command_status=0, **keywords):
    """The JSON report, with the run's standard error under "text"."""
    script = folder / "script.py"
    script.write_text(textwrap.dedent(source))
    command = ["--", sys.executable, *launcher, script]
    done = run("-m", "devsafe", "check", *options.split(), "--json", *command, status=status, **keywords)
    report = json.loads(done.stdout)
    assert report["command_status"] == command_status, done.stderr
    return {**report, "text": done.stderr}


def where(finding):
    """The source text of each site."""
    return [site["code"] for site in finding["sites"]]
