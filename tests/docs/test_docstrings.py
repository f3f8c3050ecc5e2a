"""Every public name is in the reference, with a whole docstring and an example that runs."""

import json
import re
import sys

import pytest

from tests.docs.examples import run_example
from tests.docs.public_names import faults
from tests.processes import ROOT, run

# `make vllm-check` and the like run these, with the packages that they need.
ELSEWHERE = tuple(f"devsafe.integrations.{name}." for name in ("vllm", "sglang", "verl"))
SIMULATED = ["-m", "devsafe", "sim", "--devices", "2", "--", sys.executable]
ON_RAY = """
import sys
from casebook.local_ray import join_ray
from tests.docs.examples import main

with join_ray():
    main(sys.argv[1:])
"""


@pytest.fixture(scope="module")
def survey():
    """From another process, since it imports devsafe's modules over mocks of their frameworks."""
    return json.loads(run("-m", "tests.docs.public_names").stdout)


def examples(survey, *, on_ray):
    here = {name: text for name, text in survey["examples"].items() if not name.startswith(ELSEWHERE)}
    names = [name for name, text in here.items() if (">>> import ray" in text) == on_ray]
    assert names
    return names


def test_every_docstring_is_whole(survey):
    assert {name: found for name, found in survey["faults"].items() if found} == {}


def test_the_reference_lists_the_public_names_and_no_others(survey):
    listed = re.findall(
        r"^\.\. auto\w+:: ([\w.]+)", (ROOT / "docs/reference/api.md").read_text(), re.MULTILINE
    )
    assert sorted(listed) == sorted(survey["faults"])


def test_the_examples_run(survey):
    run(*SIMULATED, "-m", "tests.docs.examples", *examples(survey, on_ray=False))


def test_the_examples_that_need_ray_run(survey, shared_ray):
    run(*SIMULATED, "-c", ON_RAY, *examples(survey, on_ray=True), env=shared_ray)


def test_each_gap_in_a_docstring_is_noticed():
    class Scale:
        """Scales.

        Args:
            size: an old name.
        """

        def __init__(self, factor: int) -> None:
            raise ValueError(factor)

        def apply(self, value: int) -> int:
            """Scale a value."""

        def undo(self) -> None:
            pass

    assert faults(Scale) == [
        "Args lacks factor",
        "Args has size, which is no parameter",
        "no Raises",
        "apply: Args lacks value",
        "apply: no Returns",
        "undo: no docstring",
        "no Example",
    ]
    assert faults(lambda: None) == ["no docstring"]


@pytest.mark.parametrize(("docstring", "complaint"), [(">>> 1 + 1\n3", "Expected"), ("Adds.", "no example")])
def test_a_wrong_or_missing_example_fails(docstring, complaint):
    with pytest.raises(AssertionError, match=complaint):
        run_example(docstring)
