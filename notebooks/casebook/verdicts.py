"""Says what a run showed. A reader may change anything, so a surprise fails only under `devsafe run-all`."""

import html
import os

from IPython.display import display


def verdict(reproduced: bool, evidence: str, *, expected: bool | None) -> None:
    """One line, to follow the results: "bug reproduced" or "bug absent", and the evidence with its machine.

    expected: what the notebook's code gives, unedited, for its parameters. None where nobody knows.
    """
    # No one colour of text is legible in both a light and a dark theme, so the words bring their background.
    word, tint = ("bug reproduced", "#ffc9a0") if reproduced else ("bug absent", "#b5dcf5")
    surprising = expected is not None and bool(reproduced) != expected
    if surprising:
        evidence += " Unedited, this notebook gives the other verdict."
    line = f'<b style="color: black; background-color: {tint}; padding: 1px 5px">{word}</b>: {html.escape(evidence)}'
    display({"text/plain": f"{word}: {evidence}", "text/html": f"<p>{line}</p>"}, raw=True)
    if surprising:
        _fail_run_all(f"{word}: {evidence}")


def expect(holds: bool, claim: str) -> None:
    """Check a claim of the notebook's text against the run. It is silent if the claim holds."""
    if not holds:
        print(f"In this run it is not so that {claim}.")
        _fail_run_all(f"It is not so that {claim}.")


def _fail_run_all(reason: str) -> None:
    if os.environ.get("DEVSAFE_STRICT"):
        raise AssertionError(reason)
