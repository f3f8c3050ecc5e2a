"""Runs the programs in programs/. Each is ordinary code that knows nothing of devsafe, and checks its own results."""

import json
import os
import sys
from pathlib import Path

from devsafe._tools.lab._releases import release_folder
from tests.processes import LOOPBACK, environment, run

PROGRAMS = Path(__file__).with_name("programs")
OFFLINE = {**LOOPBACK, "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
TRITON = "triton==3.7.1"


def with_releases(*releases):
    """The variable that puts these releases ahead of the installed packages."""
    folders = [str(release_folder(release)) for release in releases]
    return {"PYTHONPATH": os.pathsep.join([*folders, environment()["PYTHONPATH"]])}


def run_stack(tool, folder, program, *, launcher=(), machine="--devices 2", finds=None, releases=()):
    """`tool` is "sim" or "check". `program` is a file's name and its arguments. Returns the finished process.

    finds: the rule that a package really breaks, and the file in which a check must find that.
    releases: packages to put on the path, such as "triton==3.7.1".
    """
    name, *arguments = program.split()
    options = [*machine.split(), *(["--late", "1", "--json"] if tool == "check" else [])]
    command = [sys.executable, *launcher, PROGRAMS / name, *arguments]
    command = ["-m", "devsafe", tool, *options, "--", *command]
    env = {**OFFLINE, **with_releases(*releases)}
    done = run(*command, env=env, cwd=folder, timeout=900, status=int(tool == "check" and bool(finds)))
    if tool == "check":
        report = json.loads(done.stdout)
        assert report["command_status"] == 0
        for finding in report["findings"]:
            assert finding["rule"] == finds[0] and finds[1] in json.dumps(finding["sites"][-1])
    return done
