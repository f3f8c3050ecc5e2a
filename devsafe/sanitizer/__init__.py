"""Names the line that misuses a device, on real or simulated hardware."""

import contextlib
import os
from collections.abc import Iterable, Iterator

from devsafe.sanitizer._library import TRIAL_VARIABLE
from devsafe.sanitizer.report import _journal, _silence
from devsafe.sanitizer.report._findings import Finding, Report, SanitizerError, Site
from devsafe.sanitizer.report._settings import Settings

__all__ = ["Finding", "Report", "SanitizerError", "Site", "current_check", "join", "sanitize"]

_memberships: list[contextlib.ExitStack] = []


@contextlib.contextmanager
def sanitize(*, raises: bool = True, ignore: str | Iterable[str] = ()) -> Iterator[Report]:
    """Check a block for misuse of a GPU, together with the threads and processes that it starts.

    It works on real and on simulated GPUs. `devsafe check` does the same for a whole command.

    Args:
        raises: whether a finding ends the block in `SanitizerError`. An error from the block itself goes first,
            with the report as a note. If False, the report also lists errors that a test has asserted.
        ignore: findings to silence, each as "RULE", "RULE:FILE" or "RULE:FILE:LINE".

    Yields:
        A `Report`, which is filled in when the block ends.

    Raises:
        SanitizerError: there is a finding, and `raises` is true.
        ValueError: a pattern in `ignore` or in `DEVSAFE_IGNORE` names no rule.

    Example:
        >>> import torch
        >>> from devsafe.sanitizer import sanitize
        >>> with sanitize(raises=False) as report:
        ...     loss = torch.ones(1, device="cuda").to("cpu", non_blocking=True)
        ...     logged = loss.item()  # before the copy has finished
        >>> report.rules
        {'unwaited-read'}
    """
    report = Report()
    with _checking(Settings(_silence.patterns(ignore), keeps_asserted=not raises)) as journal:
        from devsafe.sanitizer.hooks._outcomes import show

        try:
            yield report
        except BaseException as error:
            show(error)
            vars(report).update(vars(journal.take()))
            if raises and report.findings and not isinstance(error, SanitizerError):
                error.add_note(f"\n{report}")
            raise
        vars(report).update(vars(journal.take()))
    if raises and report.findings:
        raise SanitizerError(f"\n{report}")


def current_check() -> str:
    """Name the check that covers this process, so that a running worker can `join` it.

    Returns:
        A string that holds on this machine until the check ends.

    Raises:
        SanitizerError: no check is running.

    Example:
        >>> from devsafe.sanitizer import current_check, sanitize
        >>> with sanitize():
        ...     check = current_check()  # Send this to the workers.
        >>> current_check()
        Traceback (most recent call last):
        devsafe...SanitizerError: No check is running...
    """
    name = os.environ.get(_journal.VARIABLE)
    if not name or not _journal.is_open(name):
        raise SanitizerError("No check is running. Call this inside sanitize(), or under `devsafe check`.")
    return name


def join(check: str) -> contextlib.ExitStack:
    """Bring this process under a check that began after it started, as a Ray actor may need.

    Args:
        check: what `current_check()` gave, on this machine. Findings go to its report.

    Returns:
        The membership. Close it, or use it in `with`, to leave the check.

    Raises:
        SanitizerError: that check has ended, or runs on another machine.

    Example:
        After `ray.init()`:

        >>> import ray, torch
        >>> from devsafe.sanitizer import current_check, join, sanitize
        >>> @ray.remote(num_gpus=1)
        ... def step(check):  # Ray's processes are not children of the block below.
        ...     with join(check):
        ...         return torch.ones(1, device="cuda").to("cpu", non_blocking=True).item()
        >>> with sanitize(raises=False) as report:
        ...     loss = ray.get(step.remote(current_check()))
        >>> report.rules
        {'unwaited-read'}
    """
    if not _journal.is_open(check):
        raise SanitizerError(
            f"Cannot join {check!r}: that check has ended, or runs on another machine. "
            "Pass what current_check() gives while the check runs, or use sanitize() in this process."
        )
    import torch  # noqa: F401

    from devsafe.sanitizer.hooks._watch import watching

    with contextlib.ExitStack() as leave:
        _journal.pass_on(os.environ, check, leave)
        leave.enter_context(watching(_journal.Journal(check)))
        membership = leave.pop_all()
    # Garbage collection would close it, and a worker may well drop the result.
    _memberships.append(membership)
    membership.callback(_memberships.remove, membership)
    return membership


@contextlib.contextmanager
def _checking(settings: Settings) -> Iterator[_journal.Journal]:
    # First and alone: under `devsafe check`, this import runs _join.
    import torch  # noqa: F401

    from devsafe.sanitizer.hooks._watch import watching

    with (
        _journal.new_journal(os.environ, settings) as journal,
        watching(journal),
    ):
        yield journal


def _join() -> None:
    """Called in each process of a check as soon as it has imported torch."""
    folder = os.environ.get(_journal.VARIABLE)
    if folder and _journal.is_open(folder) and TRIAL_VARIABLE not in os.environ:
        from devsafe.sanitizer.hooks._watch import start

        start(_journal.Journal(folder))
