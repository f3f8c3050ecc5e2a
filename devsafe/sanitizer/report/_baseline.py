"""A file of known findings. It holds no line numbers, so it still applies when lines have moved."""

import json
import os
from collections.abc import Iterable
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from devsafe.sanitizer.report._findings import Finding, Site, identity
from devsafe.sanitizer.report._sites import within_packages
from devsafe.sanitizer.report._statements import statement_at, statements

FORMAT = 1


class _Mark(NamedTuple):
    """One site of a known finding."""

    file: str  # the end of its path
    function: str
    statement: str
    inside: str  # a package's file

    @classmethod
    def of(cls, site: Site) -> "_Mark":
        path = PurePath(within_packages(site.file))
        if path.is_absolute():
            path = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else PurePath(path.name)
        statement = statement_at(site)
        return cls(path.as_posix(), statement.function, statement.text, _package_file(site))

    def fits(self, site: Site) -> bool:
        statement = statement_at(site)
        is_file = f"/{site.file.replace(os.sep, '/')}".endswith(f"/{self.file}")
        if not is_file or (self.statement, self.inside) != (statement.text, _package_file(site)):
            return False
        # In another function it has moved if it has left its own. Otherwise it is a copy, and a new fault.
        return statement.function == self.function or not any(
            (other.function, other.text) == (self.function, self.statement) for other in statements(site.file)
        )


def _package_file(site: Site) -> str:
    """Not torch's, which a site shows only beside another on the same line."""
    file = (site.inside or "").rpartition(":")[0]
    return "" if file.startswith("torch/") else file


class Baseline:
    def __init__(self, entries: list[dict[str, Any]]) -> None:
        self._known = [(entry["rule"], [_Mark(**mark) for mark in entry["sites"]]) for entry in entries]
        self._used: set[int] = set()
        self._verdicts: dict[object, bool] = {}

    def knows(self, finding: Finding) -> bool:
        """Each entry answers for one finding, so a second that reads the same is new."""
        key = identity(finding)
        if key not in self._verdicts:
            fitting = [index for index, entry in enumerate(self._known) if _fits(finding, *entry)]
            free = [index for index in fitting if index not in self._used]
            self._verdicts[key] = bool(free)
            if free:
                self._used.add(free[0])
        return self._verdicts[key]


def _fits(finding: Finding, rule: str, marks: list[_Mark]) -> bool:
    sites = finding.sites[:2]
    if (rule, len(marks)) != (finding.rule, len(sites)):
        return False
    # Of two processes that race, either may be the one that finds out.
    orders = [sites, sites[::-1]] if rule == "ipc-race" else [sites]
    return any(all(map(_Mark.fits, marks, order)) for order in orders)


def text(findings: Iterable[Finding]) -> str:
    """Sorted, so that writing it again changes only what has changed."""
    known = sorted((finding.rule, tuple(map(_Mark.of, finding.sites[:2]))) for finding in findings)
    entries = [{"rule": rule, "sites": [mark._asdict() for mark in marks]} for rule, marks in known]
    return json.dumps({"format": FORMAT, "baseline": entries}, indent=1) + "\n"


def read(path: Path) -> list[dict[str, Any]]:
    remedy = f"Write it with `devsafe check --write-baseline {path} -- COMMAND`."
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] > FORMAT:
            raise ValueError(f"it has format {stored['format']}, from a newer devsafe")
        Baseline(stored["baseline"])
    except OSError as error:
        raise ValueError(f"Cannot read the baseline {path}: {error.strerror}. {remedy}") from None
    except ValueError as error:
        raise ValueError(f"Cannot read the baseline {path}: {error}. {remedy}") from None
    except (KeyError, TypeError):
        raise ValueError(f"{path} is not a baseline. {remedy}") from None
    return stored["baseline"]
