"""Names the line that misuses a device, on real or simulated hardware."""

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator

from devsafe.sanitizer import _journal, _silence
from devsafe.sanitizer._findings import Finding, Report, SanitizerError, Site

__all__ = ["Finding", "Report", "SanitizerError", "Site", "sanitize"]


@contextlib.contextmanager
def sanitize(*, raises: bool = True, ignore: str | Iterable[str] = ()) -> Iterator[Report]:
    """Check the block, and the threads and processes that it starts. The report is filled when it ends.

    raises: end in SanitizerError if there is a finding. An error from the block itself goes first,
        with the report as a note.
    ignore: findings to silence, each as "RULE", "RULE:FILE" or "RULE:FILE:LINE".
    """
    report = Report()
    with _checking(ignore) as journal:
        try:
            yield report
        except BaseException as error:
            vars(report).update(vars(journal.take()))
            if raises and report.findings and not isinstance(error, SanitizerError):
                error.add_note(f"\n{report}")
            raise
        vars(report).update(vars(journal.take()))
    if raises and report.findings:
        raise SanitizerError(f"\n{report}")


@contextlib.contextmanager
def _checking(ignore: str | Iterable[str]) -> Iterator[_journal.Journal]:
    # First and alone: under `devsafe check`, this import runs _join.
    import torch  # noqa: F401

    from devsafe.sanitizer._watch import watching

    with _journal.new_journal(os.environ, _silence.patterns(ignore)) as journal, watching(journal):
        yield journal


def _join() -> None:
    """Called in each process of a check as soon as it has imported torch."""
    folder = os.environ.get(_journal.VARIABLE)
    # The throwaway processes that try out IPC must be free to do the damage.
    is_trial = any("devsafe._sharing._ipc_probe import _serve" in argument for argument in sys.orig_argv)
    if folder and os.path.isdir(folder) and not is_trial:
        from devsafe.sanitizer._watch import start

        start(_journal.Journal(folder))
