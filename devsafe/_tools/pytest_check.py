"""`pytest --devsafe-check`: a finding fails the test, or the fixture, that was running."""

import contextlib
from collections.abc import Generator

import pytest

from devsafe.sanitizer import Report, _checking
from devsafe.sanitizer.report._findings import NO_CARD, REFUSALS
from devsafe.sanitizer.report._journal import Journal

_JOURNAL = pytest.StashKey[Journal]()
_OUTSIDE_TESTS = pytest.StashKey[Report]()


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session: pytest.Session) -> None:
    # One check for the whole session, so that workers which outlive a test are still followed.
    stack = contextlib.ExitStack()
    try:
        session.config.stash[_JOURNAL] = stack.enter_context(_checking(()))
    except ValueError as error:
        raise pytest.UsageError(str(error)) from None
    session.config.stash[_OUTSIDE_TESTS] = Report()
    session.config.add_cleanup(stack.close)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    from devsafe.sanitizer.hooks._outcomes import show
    from devsafe.sanitizer.hooks._watch import forget_rank

    result = yield
    if call.excinfo:
        show(call.excinfo.value)
    found = item.config.stash[_JOURNAL].take()
    if not result.failed:  # The test has dealt with whatever torch raised.
        found.findings = [finding for finding in found.findings if finding.rule not in REFUSALS]
    forget_rank()
    if found.findings and (result.failed or hasattr(result, "wasxfail")):
        result.sections.append(("devsafe sanitizer", str(found)))
    elif found.findings:
        result.outcome, result.longrepr = "failed", str(found)
    return result


def pytest_collection_finish(session: pytest.Session) -> None:
    if hasattr(session.config, "workerinput"):
        return  # An xdist worker has no say in the summary, so these go to its first test.
    stash = session.config.stash
    stash[_OUTSIDE_TESTS].findings += stash[_JOURNAL].take().findings


def pytest_sessionfinish(session: pytest.Session) -> None:
    pytest_collection_finish(session)
    if session.config.stash[_OUTSIDE_TESTS].findings and session.exitstatus == pytest.ExitCode.OK:
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter, config: pytest.Config) -> None:
    if config.stash[_OUTSIDE_TESTS].findings:
        terminalreporter.section("devsafe sanitizer: outside any test", red=True)
        terminalreporter.line(str(config.stash[_OUTSIDE_TESTS]))
    elif not config.stash[_JOURNAL].take().processes_on_cards:
        terminalreporter.line(
            f"devsafe sanitizer: {NO_CARD}. --devsafe-sim=cuda simulates some.", yellow=True
        )
