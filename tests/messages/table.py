"""Reads wording.txt, makes its calls, and compares what they say.

python -m tests.messages.table    rewrites the messages that have changed; read the diff
"""

import contextlib
import doctest
import io
import os
import re
import sys
import tempfile
import textwrap
import warnings
from dataclasses import dataclass
from pathlib import Path

from tests.messages import scenes

FILE = Path(__file__).with_name("wording.txt")
CASE = re.compile(r"^(>>> .*\n(?:\.\.\.(?: .*)?\n)*)((?:(?!>>> |#).*\n)*)", re.MULTILINE)
ON_GPUS = "# ON TWO SIMULATED GPUS"
WIDTH = 120


@dataclass
class Case:
    prompt: str
    message: str
    needs_gpus: bool

    @property
    def source(self):
        return "\n".join(line[4:] for line in self.prompt.splitlines())

    def fits(self, said):
        flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
        return bool(said) and doctest.OutputChecker().check_output(self.message, said, flags)


def cases():
    text = FILE.read_text(encoding="utf-8")
    return [Case(*found.groups(), ON_GPUS in text[: found.start()]) for found in CASE.finditer(text)]


def provoke(case):
    """What the calls print, warn and raise, in an empty folder and with scenes.py's names."""
    output = io.StringIO()
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        folder = os.path.realpath(folder)
        stack.enter_context(contextlib.chdir(folder))
        stack.enter_context(contextlib.redirect_stdout(output))
        stack.enter_context(contextlib.redirect_stderr(output))
        caught = stack.enter_context(warnings.catch_warnings(record=True, action="always"))
        stack.enter_context(scenes.staged())
        Path("train.py").write_text(case.source)  # A finding quotes its lines.
        try:
            exec(compile(case.source, os.path.join(folder, "train.py"), "exec"), dict(vars(scenes)))
        except Exception as error:
            print(f"{type(error).__name__}: {error}")
        for warning in caught:
            if warning.filename.startswith(folder) or warning.filename == scenes.__file__:
                print(f"{warning.category.__name__}: {warning.message}")
    said = output.getvalue().replace(folder + os.sep, "")
    return said.replace(os.sep, "/")


def wrapped(said):
    lines = []
    for line in said.strip().splitlines():
        options = {"break_long_words": False, "break_on_hyphens": False, "subsequent_indent": "    "}
        lines += textwrap.wrap(line, WIDTH, **options) or [""]
    return "\n".join(lines) + "\n\n"


def changes(needs_gpus):
    """Each case whose message is not the pinned one, with what it says now."""
    found = [(case, provoke(case)) for case in cases() if case.needs_gpus == needs_gpus]
    assert found
    return [(case, wrapped(said)) for case, said in found if not case.fits(said)]


def rewrite():
    from devsafe import sim

    changed = changes(needs_gpus=False)
    if sys.platform == "linux":
        sim.install()
        changed += changes(needs_gpus=True)
    text = FILE.read_text(encoding="utf-8")
    for case, said in changed:
        text = text.replace(f"\n{case.prompt}{case.message}", f"\n{case.prompt}{said}", 1)
    FILE.write_text(text.rstrip() + "\n", encoding="utf-8")
    print(f"Rewrote {len(changed)} in {FILE}. Put `...` back where a part varies.")


if __name__ == "__main__":
    rewrite()
