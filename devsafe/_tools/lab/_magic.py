"""The `%%devsafe` cell magic."""

import argparse
import os
import shlex
import sys
import tempfile
from pathlib import Path
from typing import NoReturn

from IPython.core.error import UsageError
from IPython.core.magic import Magics, cell_magic, magics_class

from devsafe._tools.lab import Program, ProgramError, cell_file, release_folder


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. Write %%devsafe sim|check [OPTIONS] [--with PACKAGE==VERSION].")


@magics_class
class DevsafeMagics(Magics):
    @cell_magic
    def devsafe(self, line: str, cell: str) -> None:
        """Run the cell as a script in a new process, which sees none of the notebook's variables.

        %%devsafe sim [OPTIONS] [--with PACKAGE==VERSION]      on a simulated accelerator
        %%devsafe check [OPTIONS] [--with PACKAGE==VERSION]    under the sanitizer

        OPTIONS are those of `devsafe sim` and `devsafe check`, such as --devices 4 or --platform wsl2.
        --with puts another release of a package, without its dependencies, in place of the installed one.
        The cell fails if its code does. A finding is only printed.
        """
        assert self.shell is not None
        tool, options, releases = _parse(line)
        # The first line stands for the magic's own, so that line numbers are the editor's.
        script = cell_file(len(self.shell.user_ns["_ih"]) - 1, f"\n{cell}")
        with tempfile.TemporaryDirectory(prefix="devsafe-") as folder:
            finished = Path(folder, "finished")
            if tool == "check":
                options.append("--allow-empty")  # The summary says so, and a reader sees it.
            command = [sys.executable, "-m", "devsafe", tool, *options, "--"]
            command += [sys.executable, "-m", "devsafe._tools.lab._script", str(script), str(finished)]
            status = Program(command, name="the cell", releases=releases).wait()
            # `devsafe check` ends with status 1 both for a finding and for an error.
            has_only_findings = tool == "check" and status == 1 and finished.exists()
        if status and not has_only_findings:
            raise ProgramError(f"The cell's process ended with status {status}.")


def _parse(line: str) -> tuple[str, list[str], list[str]]:
    """The subcommand, its options, which it checks itself, and the releases, which are installed by now."""
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("tool", choices=["sim", "check"])
    parser.add_argument("--with", dest="releases", action="append", default=[])
    try:
        args, options = parser.parse_known_args(shlex.split(line, comments=True, posix=os.name == "posix"))
        for release in args.releases:
            release_folder(release)
    except (ValueError, RuntimeError) as error:
        raise UsageError(str(error)) from None
    return args.tool, options, args.releases
