"""Known findings that the user has silenced, by a pattern or by a comment."""

import os
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from devsafe.sanitizer.report._findings import RULES, Finding, Site
from devsafe.sanitizer.report._statements import statement_at

VARIABLE = "DEVSAFE_IGNORE"
_PATTERN = re.compile(r"([^:]*)(?::(.+?)(?::(\d+))?)?")
_COMMENT = re.compile(r"#\s*devsafe:\s*ignore\[([^\]]*)\]")


def patterns(given: str | Iterable[str]) -> list[str]:
    """The given patterns and those of the environment, each checked."""
    return checked([*([given] if isinstance(given, str) else given), os.environ.get(VARIABLE, "")])


def checked(listed: Iterable[str]) -> list[str]:
    found = [pattern.strip() for entry in listed for pattern in entry.split(",") if pattern.strip()]
    for pattern in found:
        match = _PATTERN.fullmatch(pattern)
        if not match or match[1] not in (*RULES, "*"):
            raise ValueError(
                f"Cannot ignore {pattern!r}. Write RULE, RULE:FILE or RULE:FILE:LINE, "
                f"where RULE is * or one of {', '.join(RULES)}."
            )
    return found


def is_silenced(finding: Finding, ignore: Iterable[str]) -> bool:
    for site in finding.sites:
        if finding.rule in re.split(r"[\s,]+", ",".join(_COMMENT.findall(statement_at(site).source))):
            return True
    for match in filter(None, map(_PATTERN.fullmatch, ignore)):
        rule, file, line = match.groups()
        if rule in (finding.rule, "*") and any(_is_at(site, file or "*", line) for site in finding.sites):
            return True
    return False


def _is_at(site: Site, file: str, line: str | None) -> bool:
    places = [f"{site.file}:{site.line}", site.inside or "", *site.calls]
    tail = f"{file.removeprefix('./').lstrip('/')}:{line or '*'}"
    return any(fnmatchcase("/" + place.replace(os.sep, "/"), f"*/{tail}") for place in places if place)
