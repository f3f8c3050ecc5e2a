"""The pytest plugin of gpu-check. It records outcomes as they come, since the run may be killed at its limit."""

from typing import Any

import pytest

from benchmarks.record import save

FIRST = ("test_weights", "test_load")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--out", metavar="FILE", help="where the tests' outcomes are recorded")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Recorder(config.getoption("out")))


class Recorder:
    def __init__(self, path: str) -> None:
        self.path = path
        self.outcomes: dict[str, str] = {}  # by node id

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.note_failure(report, "error")

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items.sort(key=lambda item: not item.path.name.startswith(FIRST))

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.outcomes |= {item.nodeid: "not_run" for item in session.items}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self.note_failure(report, "failure" if report.when == "call" else "error")
        elif report.skipped or report.when == "call":
            self.outcomes[report.nodeid] = report.outcome

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> Any:
        result = yield
        if nextitem is not None and nextitem.path != item.path:
            self.write()
        return result

    def pytest_sessionfinish(self) -> None:
        self.write()

    def note_failure(self, report: pytest.TestReport | pytest.CollectReport, outcome: str) -> None:
        self.outcomes[report.nodeid] = outcome
        print(f"\n{outcome}: {report.nodeid}\n{report.longreprtext}")

    def write(self) -> None:
        files: dict[str, dict[str, list[str]]] = {}
        for nodeid, outcome in self.outcomes.items():
            path, _, test = nodeid.partition("::")
            module = path.removesuffix(".py").replace("/", ".")
            files.setdefault(module, {}).setdefault(outcome, []).append(test)
        rows = [{"file": module, **outcomes} for module, outcomes in files.items()]
        save(self.path, rows, command="make gpu-check STAGES=tests")
