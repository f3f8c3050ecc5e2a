"""The `%%devsafe` cell magic."""

import argparse
import os
import re
import shlex
import sys
import tempfile
from pathlib import Path
from typing import Any, NoReturn

from IPython.core.error import UsageError
from IPython.core.magic import Magics, line_cell_magic, magics_class

from devsafe._tools.cli import check, sim
from devsafe._tools.lab import Program, ProgramError, Stopped, cell_file, release_folder
from devsafe.sim.model.machine import VARIABLE

_ABOUT = """\
Run the cell as a script in a new process, which sees none of the notebook's variables.

  %%devsafe sim [OPTIONS]      on simulated GPUs
  %%devsafe check [OPTIONS]    under the sanitizer, on your own GPUs if you have any
                               and give no option of the simulated machine

The cell fails if its code does. A finding is only printed. The notebook's
CUDA_VISIBLE_DEVICES applies to your own GPUs, and not to simulated ones."""
_EXAMPLE = """\
Example:
  %%devsafe {} --devices 2
  import torch
  rewards = torch.ones(3, device="cuda:1").to("cpu", non_blocking=True)
  print(rewards.mean())  # read before the copy has landed"""


class _Parser(argparse.ArgumentParser):
    """The options of `devsafe sim` or `devsafe check`, for a cell in place of a command."""

    def __init__(self) -> None:
        super().__init__(usage=argparse.SUPPRESS, add_help=False)
        self.set_defaults(parser=self)
        self.add_argument(
            "--with",
            action="append",
            default=[],
            dest="releases",
            metavar="PACKAGE==VERSION",
            help="use this release, without its dependencies, in place of the installed one; may be repeated",
        )

    def add_argument(self, *names: str, **settings: Any) -> Any:
        return None if names == ("command",) else super().add_argument(*names, **settings)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message.rstrip('.')}. `%%devsafe --help` lists the options.")


_PARSERS = {"sim": _Parser(), "check": _Parser()}
sim.add_arguments(_PARSERS["sim"])
check.add_arguments(_PARSERS["check"])


def _help(*tools: str) -> str:
    options = [f"%%devsafe {tool} {_PARSERS[tool].format_help().strip()}" for tool in tools]
    return "\n\n".join([_ABOUT, _EXAMPLE.format(tools[-1]), *options])


@magics_class
class DevsafeMagics(Magics):
    def __init__(self, shell: Any) -> None:
        super().__init__(shell)
        shell.input_transformers_cleanup.insert(0, _magic_first)

    @line_cell_magic
    def devsafe(self, line: str, cell: str | None = None) -> None:
        try:
            words = shlex.split(line, comments=True, posix=os.name == "posix")
        except ValueError as error:
            raise UsageError(f"{error} in {line!r}.") from None
        tool = words[0] if words else ""
        if "-h" in words or "--help" in words:
            print(_help(tool) if tool in _PARSERS else _help(*_PARSERS))
            return
        if tool not in _PARSERS or cell is None:
            raise UsageError("Begin a cell with %%devsafe sim|check. `%%devsafe --help` lists the options.")
        assert self.shell is not None
        # The first line stands for the magic's own, so that line numbers are the editor's.
        script = cell_file(len(self.shell.user_ns["_ih"]) - 1, f"\n{cell}")
        try:
            _run(script, tool, *_parse(tool, words[1:]))
        except KeyboardInterrupt:
            raise Stopped from None

    devsafe.__doc__ = _help(*_PARSERS)


def _magic_first(lines: list[str]) -> list[str]:
    """IPython drops blank lines above a cell magic, and takes none after a comment. Move both below it."""
    for above, line in enumerate(lines):
        if re.match(r"\s*%%devsafe\s", line):
            # The last line lets `%%devsafe --help` through, since IPython refuses an empty body.
            return [line, *["\n"] * above, *lines[above + 1 :], "\n"]
        if line.strip() and not line.lstrip().startswith("#"):
            break
    return lines


def _parse(tool: str, words: list[str]) -> tuple[list[str], list[str]]:
    """The command's options, which are valid, and the releases, which are installed by now."""
    args = _PARSERS[tool].parse_args(words)
    if sim.wanted(args):
        with sim.simulated(args, {}):  # It refuses a machine that cannot be.
            pass
    try:
        for release in args.releases:
            release_folder(release)
    except (ValueError, RuntimeError) as error:
        raise UsageError(str(error)) from None
    return _Parser().parse_known_args(words)[1], args.releases


def _run(script: Path, tool: str, options: list[str], releases: list[str]) -> None:
    with tempfile.TemporaryDirectory(prefix="devsafe-") as folder:
        finished = Path(folder, "finished")
        if tool == "check":
            options.append("--allow-empty")  # The summary says so, and a reader sees it.
        command = [sys.executable, "-m", "devsafe", tool, *options, "--"]
        command += [sys.executable, "-m", "devsafe._tools.lab._script", str(script), str(finished)]
        command.append(os.environ.get(VARIABLE, ""))
        status = Program(command, name="the cell", releases=releases).wait()
        # `devsafe check` ends with status 1 both for a finding and for an error.
        has_only_findings = tool == "check" and status == 1 and finished.exists()
    if status and not has_only_findings:
        raise ProgramError(f"The cell's process ended with status {status}.")
