"""`pytest --devsafe-check`: a finding fails the test, or the fixture, that was running."""

import contextlib
from collections.abc import Generator
from typing import Any

import pytest

from devsafe.sanitizer import Finding, Report, SanitizerError, Site, _checking
from devsafe.sanitizer.report._findings import NO_GPU, REFUSALS, merge
from devsafe.sanitizer.report._journal import Journal
from devsafe.sanitizer.report._settings import of_project

_JOURNAL = pytest.StashKey[Journal]()
# The findings outside any test, and the whole session's unseen work.
_SUMMARY = pytest.StashKey[Report]()


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session: pytest.Session) -> None:
    try:
        settings = of_project(session.config.rootpath)
    except ValueError as error:
        raise pytest.UsageError(str(error)) from None
    # One check for the whole session, so that workers which outlive a test are still followed.
    stack = contextlib.ExitStack()
    session.config.stash[_JOURNAL] = stack.enter_context(_checking(settings))
    session.config.stash[_SUMMARY] = Report()
    session.config.add_cleanup(stack.close)


# Outermost, and before the report is made, so that xfail and other plugins see a finding as the test's own error.
@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    from devsafe.sanitizer.hooks._outcomes import show
    from devsafe.sanitizer.hooks._watch import forget_rank

    journal = item.config.stash[_JOURNAL]
    found = journal.take().findings
    # A test that passes has dealt with whatever torch raised.
    faults = Report([finding for finding in found if finding.rule not in REFUSALS])
    ours = None
    if faults.findings and call.excinfo is None:
        try:
            raise SanitizerError(str(faults))
        except SanitizerError:
            ours = call.excinfo = pytest.ExceptionInfo.from_current()
    result = yield
    if call.excinfo and call.excinfo is not ours:
        show(call.excinfo.value)
    found = merge([*found, *journal.take().findings])
    forget_rank()
    has_own_failure = call.excinfo is not ours and (result.failed or hasattr(result, "wasxfail"))
    if has_own_failure and found:
        result.sections.append(("devsafe sanitizer", str(Report(found))))
    elif faults.findings and not hasattr(result, "wasxfail"):
        result.outcome, result.longrepr = "failed", str(faults)
    return result


def pytest_collection_finish(session: pytest.Session) -> None:
    summary, taken = session.config.stash[_SUMMARY], session.config.stash[_JOURNAL].take()
    _add(summary, taken.findings, taken.unseen)
    summary.processes_on_cards = taken.processes_on_cards


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: Any) -> None:
    """pytest-xdist's worker has ended."""
    sent = getattr(node, "workeroutput", {}).get("devsafe")
    if sent:
        _add(
            node.config.stash[_SUMMARY],
            [Finding.from_dict(finding) for finding in sent["findings"]],
            [Site.from_dict(site) for site in sent["unseen"]],
        )


def _add(summary: Report, findings: list[Finding], unseen: list[Site]) -> None:
    summary.findings = merge([*summary.findings, *findings])
    summary.unseen = list(dict.fromkeys([*summary.unseen, *unseen]))


def pytest_sessionfinish(session: pytest.Session) -> None:
    pytest_collection_finish(session)
    summary = session.config.stash[_SUMMARY]
    if hasattr(session.config, "workeroutput"):
        session.config.workeroutput["devsafe"] = summary.to_dict()
    elif summary.findings and session.exitstatus == pytest.ExitCode.OK:
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter, config: pytest.Config) -> None:
    summary = config.stash[_SUMMARY]
    if summary.findings:
        terminalreporter.section("devsafe sanitizer: outside any test", red=True)
        terminalreporter.line(str(Report(summary.findings)))
    if summary.unseen:
        terminalreporter.section("devsafe sanitizer: it could not check this work", yellow=True)
        terminalreporter.line("\n".join(map(str, summary.unseen)))
    if summary.is_empty:
        terminalreporter.line(f"devsafe sanitizer: {NO_GPU}. --devsafe-sim=cuda simulates some.", yellow=True)
