"""Findings and reports, as values, as text and as JSON."""

import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from devsafe.sanitizer._library import DevsafeError

FORMAT = 1
RULES = (
    "unwaited-read",
    "early-overwrite",
    "stream-race",
    "early-free",
    "mixed-devices",
    "wrong-card",
    "unsafe-export",
    "mislabelled-import",
    "unwaited-collective",
    "mismatched-collectives",
    "host-collective",
    "shared-card",
    "ipc-race",
    "device-error",
)
# torch raises an error for these, which a test may well be asking for.
REFUSALS = ("mixed-devices", "mismatched-collectives", "host-collective", "shared-card", "device-error")
NO_CARD = "no process used a GPU, so there was nothing to check"


class SanitizerError(DevsafeError):
    """The sanitizer found a fault, or stopped a harmful export."""


@dataclass(frozen=True)
class Site:
    """A line of the user's code and its part in a finding. `inside` is where a package it called acted."""

    role: str
    file: str
    line: int
    code: str = ""
    inside: str | None = None

    def __str__(self) -> str:
        here = os.path.join(os.getcwd(), "")
        lines = [f"  {self.role}: {self.file.removeprefix(here)}:{self.line}"]
        lines += [f"      {self.code}"] if self.code else []
        lines += [f"      inside {self.inside}"] if self.inside else []
        return "\n".join(lines)


@dataclass(frozen=True)
class Finding:
    """One fault. The first site is where it struck, and the others led to it."""

    rule: str
    message: str
    fix: str
    sites: tuple[Site, ...]
    count: int = 1
    processes: int = 1

    def __str__(self) -> str:
        repeats = f"{self.count:,} times" if self.count > 1 else ""
        repeats += f" in {self.processes} processes" if self.processes > 1 else ""
        head = f"{self.rule}: {self.message}" + (f" ({repeats})" if repeats else "")
        return "\n".join([head, *map(str, self.sites), f"  Fix: {self.fix}"])


def identity(finding: Finding) -> tuple[object, ...]:
    """Repeats share this, whatever their shapes, cards and processes."""
    lines = [(site.file, site.line) for site in finding.sites[:2]]
    if len(lines) == 2 and lines[0] == lines[1]:  # One call, such as trainer.train(), may hold many faults.
        return (finding.rule, *lines, *(site.inside for site in finding.sites[:2]))
    return (finding.rule, *lines)


def merge(findings: Iterable[Finding]) -> list[Finding]:
    merged: dict[tuple[object, ...], Finding] = {}
    for finding in findings:
        first = merged.setdefault(identity(finding), replace(finding, count=0, processes=0))
        merged[identity(finding)] = replace(
            first, count=first.count + finding.count, processes=first.processes + finding.processes
        )
    return list(merged.values())


@dataclass(repr=False)
class Report:
    """What a check found, in order of first appearance.

    `processes` counts those that it followed, and `processes_on_cards` those of them that used an accelerator.
    """

    findings: list[Finding] = field(default_factory=list)
    silenced: list[Finding] = field(default_factory=list)
    processes: int = 0
    processes_on_cards: int = 0

    @property
    def rules(self) -> set[str]:
        return {finding.rule for finding in self.findings}

    def to_dict(self) -> dict[str, Any]:
        return {"format": FORMAT, **asdict(self)}

    def __repr__(self) -> str:
        count = len(self.findings)
        summary = f"devsafe sanitizer: {count or 'no'} finding{'' if count == 1 else 's'}"
        summary += f" in {self.processes} processes" if self.processes > 1 else ""
        summary += f" ({len(self.silenced)} silenced)" if self.silenced else ""
        if self.processes and not (self.processes_on_cards or self.findings or self.silenced):
            summary += f", but {NO_CARD}"
        return "\n\n".join([*map(str, self.findings), summary])
