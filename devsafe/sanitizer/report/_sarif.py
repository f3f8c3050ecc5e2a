"""A report as SARIF 2.1.0, which code hosts show beside the lines."""

import re
from pathlib import Path
from typing import Any
from urllib.parse import quote

from devsafe.sanitizer.report._findings import RULES, Finding, Report, Site


def sarif(report: Report, command_status: int) -> dict[str, Any]:
    """Silenced and known findings are left out, since GitHub shows suppressed results like any other."""
    rules = [{"id": rule, "shortDescription": {"text": summary}} for rule, summary in RULES.items()]
    unseen = [
        {"level": "warning", "message": _message(f"Not checked: {site.role}"), "locations": [_location(site)]}
        for site in report.unseen
    ]
    invocation = {
        "executionSuccessful": not report.is_empty,
        "exitCode": command_status,
        "toolExecutionNotifications": unseen,
    }
    run = {
        "tool": {"driver": {"name": "devsafe", "rules": rules}},
        "invocations": [invocation],
        "results": [_result(finding) for finding in report.findings],
    }
    return {"version": "2.1.0", "runs": [run]}


def _result(finding: Finding) -> dict[str, Any]:
    # A host shows a result at its first location alone, which must be in the project to be shown at all.
    shown = next(
        (site for site in finding.sites if Path(site.file).is_relative_to(Path.cwd())), finding.sites[0]
    )
    return {
        "ruleId": finding.rule,
        "level": "error",
        "message": _message(f"{finding.message.rstrip('.')}. Fix: {finding.fix}"),
        "locations": [_location(shown)],
        "relatedLocations": [{"id": index, **_location(site)} for index, site in enumerate(finding.sites)],
    }


def _location(site: Site) -> dict[str, Any]:
    path = Path(site.file)
    if path.is_relative_to(Path.cwd()):
        path = path.relative_to(Path.cwd())
    physical: dict[str, Any] = {
        "artifactLocation": {"uri": path.as_uri() if path.is_absolute() else quote(path.as_posix())}
    }
    if site.line:
        physical["region"] = {"startLine": site.line, "snippet": {"text": site.code}}
    inside = f", inside {', then '.join(site.calls)}" if site.calls else ""
    return {"physicalLocation": physical, "message": _message(site.role + inside)}


def _message(text: str) -> dict[str, str]:
    """In SARIF's plain text, brackets make a link and braces a placeholder."""
    return {"text": re.sub(r"([\\\[\]])", r"\\\1", text).replace("{", "{{").replace("}", "}}")}
