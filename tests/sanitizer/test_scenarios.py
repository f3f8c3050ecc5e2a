"""The rules on ranks and processes. Each scenario in programs/ is a trigger and a near miss."""

import ast
import json
import re
import sys
from pathlib import Path

import pytest
import torch

from devsafe.sanitizer.hooks._private import tells_reductions
from devsafe.sanitizer.report._findings import RULES
from tests.processes import LOOPBACK, run, torchrun

PROGRAMS = Path(__file__).with_name("programs")
LAUNCHERS = {"collectives.py": torchrun(2), "processes.py": []}


def scenarios(program):
    """For each, the (rule, line) pairs that its comments promise."""
    text = (PROGRAMS / program).read_text()
    marks = [
        (found[1], number)
        for number, line in enumerate(text.splitlines(), 1)
        if (found := re.search(r"# (\S+)$", line))
    ]
    for node in ast.parse(text).body:
        if isinstance(node, ast.FunctionDef) and [argument.arg for argument in node.args.args] == ["faulty"]:
            expected = {
                (rule, line)
                for rule, line in marks
                if rule in RULES and node.lineno <= line <= node.end_lineno
            }
            yield pytest.param(
                program, node.name, expected, id=node.name, marks=pytest.mark.xdist_group(program)
            )


@pytest.fixture(scope="module")
def findings_of(tmp_path_factory):
    results = {}

    def findings_of(program, name, faulty):
        if program not in results:
            results[program], folder = None, tmp_path_factory.mktemp("scenarios")
            command = [sys.executable, *LAUNCHERS[program], PROGRAMS / program]
            run("-m", "devsafe", "sim", "--devices", "4", "--", *command, env=LOOPBACK, cwd=folder)
            results[program] = [json.loads(file.read_text()) for file in folder.glob("findings-*.json")]
        assert results[program], f"{program} has failed"
        return [finding for process in results[program] for finding in process[f"{name} {faulty}"]]

    return findings_of


@pytest.mark.parametrize(
    ("program", "name", "expected"), [case for program in LAUNCHERS for case in scenarios(program)]
)
def test_the_trigger_is_named_and_the_near_miss_is_not(findings_of, program, name, expected):
    assert findings_of(program, name, False) == []
    named = {
        (finding["rule"], site["line"])
        for finding in findings_of(program, name, True)
        for site in finding["sites"]
        if not site["code"].endswith("# forked")
    }
    assert expected
    # It binds each rank to a card of its own.
    if name == "ranks_share_a_card" and torch.__version__ >= "2.16":
        expected = {("device-error", line) for _, line in expected}
    is_hidden = (
        name == "different_reductions_on_gloo" and torch.__version__ < "2.13" and not tells_reductions()
    )
    assert named == (set() if is_hidden else expected)
