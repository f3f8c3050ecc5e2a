"""Findings and reports, as values, as text and as JSON."""

import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from devsafe.sanitizer._library import DevsafeError

FORMAT = 1
RULES = {
    "unwaited-read": "The host reads the target of a non-blocking download before waiting for it",
    "early-overwrite": "The host overwrites the memory of a non-blocking copy before waiting for it",
    "stream-race": "Two streams use the same bytes, one of them writing, with no wait between",
    "early-free": "A tensor is freed, and its memory reused, while another stream may use it",
    "stale-graph": "A CUDA graph is replayed after memory that it uses was freed",
    "mixed-devices": "An operator gets tensors on different devices",
    "wrong-card": "A rank uses another rank's GPU",
    "unsafe-export": "A GPU tensor is sent as a handle where that does not work",
    "mislabelled-import": "A handle is opened under the index of another GPU",
    "unwaited-collective": "A tensor of an asynchronous collective is used before the wait",
    "mismatched-collectives": "The ranks of a group make different collectives",
    "host-collective": "A host tensor is given to an NCCL group",
    "shared-card": "Two ranks of an NCCL group are on one GPU",
    "ipc-race": "Two processes use the same bytes of a GPU, one of them writing, with no wait between",
    "device-error": "torch raises another error about a device",
}
# torch raises an error for these, which a test may well be asking for.
REFUSALS = ("mixed-devices", "mismatched-collectives", "host-collective", "shared-card", "device-error")
NO_GPU = "no process used a GPU, so there was nothing to check"


class SanitizerError(DevsafeError):
    """Raised when a check has a finding or stops a harmful export, and when there is no check to join.

    It is a `DevsafeError`. After a finding, its message is the report.

    Example:
        >>> import torch
        >>> from devsafe.sanitizer import SanitizerError, sanitize
        >>> try:
        ...     with sanitize():
        ...         logged = torch.ones(1, device="cuda").to("cpu", non_blocking=True).item()
        ... except SanitizerError as error:
        ...     print(str(error).strip())
        unwaited-read: ...
        devsafe sanitizer: 1 finding
    """


@dataclass(frozen=True)
class Site:
    """A line of your code, and its part in a `Finding`.

    Attributes:
        role: what the line did, such as reading a tensor or starting a copy.
        file: the path of its file.
        line: its number.
        code: its text, if the file could be read.
        inside: the line that acted for it in the innermost installed package, or else in torch, or None.
        calls: the lines that it led to: one in each installed package, outermost first, and then torch's if
            two sites would otherwise look alike.

    Example:
        >>> import torch
        >>> from devsafe.sanitizer import sanitize
        >>> with sanitize(raises=False) as report:
        ...     loss = torch.ones(1, device="cuda").to("cpu", non_blocking=True)
        ...     logged = loss.item()
        >>> [site.role for site in report.findings[0].sites]
        ['read', 'copy started on the default stream of cuda:0']
    """

    role: str
    file: str
    line: int
    code: str = ""
    inside: str | None = None
    calls: tuple[str, ...] = ()

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Site":
        return cls(**{**fields, "calls": tuple(fields["calls"])})

    def __str__(self) -> str:
        here = os.path.join(os.getcwd(), "")
        lines = [f"  {self.role}: {self.file.removeprefix(here)}:{self.line}"]
        lines += [f"      {self.code}"] if self.code else []
        lines += [f"      inside {', then '.join(self.calls or [self.inside])}"] if self.inside else []
        return "\n".join(lines)


@dataclass(frozen=True)
class Finding:
    """One fault, with all its repeats. It prints as `devsafe check` shows it.

    Attributes:
        rule: the kind of fault, such as "stream-race". `ignore` takes these names.
        message: what happened.
        fix: what to change.
        sites: a `Site` for the line where the fault struck, and then for those that led to it.
        count: how often it happened.
        processes: in how many processes.

    Example:
        >>> import torch
        >>> from devsafe.sanitizer import sanitize
        >>> with sanitize(raises=False) as report:
        ...     for step in range(3):
        ...         staging = torch.ones(4).pin_memory()
        ...         batch = staging.to("cuda", non_blocking=True)
        ...         staging[0] = step  # before the copy has finished
        >>> [(finding.rule, finding.count) for finding in report.findings]
        [('early-overwrite', 3)]
    """

    rule: str
    message: str
    fix: str
    sites: tuple[Site, ...]
    count: int = 1
    processes: int = 1

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Finding":
        return cls(**{**fields, "sites": tuple(map(Site.from_dict, fields["sites"]))})

    def __str__(self) -> str:
        repeats = f"{self.count:,} times" if self.count > 1 else ""
        repeats += f" in {self.processes} processes" if self.processes > 1 else ""
        head = f"{self.rule}: {self.message}" + (f" ({repeats})" if repeats else "")
        return "\n".join([head, *map(str, self.sites), f"  Fix: {self.fix}"])


def identity(finding: Finding) -> tuple[object, ...]:
    """Repeats share this, whatever their shapes, GPUs and processes."""
    lines = [(site.file, site.line) for site in finding.sites[:2]]
    if len(lines) == 2 and lines[0] == lines[1]:  # One call, such as trainer.train(), may hold many faults.
        return (finding.rule, *lines, *(site.calls[-1:] for site in finding.sites[:2]))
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
    """What a check found. `sanitize()` gives one, and it prints as `devsafe check` does.

    Attributes:
        findings: each `Finding`, in order of first appearance.
        silenced: those that an `ignore` pattern or comment has set aside.
        known: those that a baseline lists.
        unseen: a `Site` for each piece of work that ran where it cannot be checked.
        processes: how many processes the check followed.
        processes_on_cards: how many of them used a GPU.

    Example:
        >>> import torch
        >>> from devsafe.sanitizer import sanitize
        >>> with sanitize() as report:
        ...     total = torch.ones(3, device="cuda").sum().item()
        >>> report
        devsafe sanitizer: no findings
        >>> report.is_empty, report.to_dict()["findings"]
        (False, [])
    """

    findings: list[Finding] = field(default_factory=list)
    silenced: list[Finding] = field(default_factory=list)
    processes: int = 0
    processes_on_cards: int = 0
    known: list[Finding] = field(default_factory=list)
    unseen: list[Site] = field(default_factory=list)

    @property
    def rules(self) -> set[str]:
        """The rules that `findings` break."""
        return {finding.rule for finding in self.findings}

    @property
    def is_empty(self) -> bool:
        """Whether there was nothing to check, as no process used a GPU."""
        return not (self.processes_on_cards or self.findings or self.silenced or self.known)

    def to_dict(self) -> dict[str, Any]:
        """Give the report as plain data, for JSON.

        Returns:
            The attributes by name, and the `format` version.
        """
        return {"format": FORMAT, **asdict(self)}

    def __repr__(self) -> str:
        count = len(self.findings)
        summary = f"devsafe sanitizer: {count or 'no'} finding{'' if count == 1 else 's'}"
        summary += f" in {self.processes} processes" if self.processes > 1 else ""
        summary += f" ({len(self.silenced)} silenced)" if self.silenced else ""
        summary += f" ({len(self.known)} in the baseline)" if self.known else ""
        if self.unseen:
            summary += "\n".join([", but it could not check this work:", *map(str, self.unseen)])
        elif self.processes and self.is_empty:
            summary += f", but {NO_GPU}"
        return "\n\n".join([*map(str, self.findings), summary])
