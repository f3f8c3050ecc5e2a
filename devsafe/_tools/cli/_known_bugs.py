"""The doctor's list of bugs in the installed releases, from data/cases.json."""

import importlib.metadata
import json
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from packaging.version import InvalidVersion, Version

import devsafe

Entry = dict[str, Any]


def installed(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def find() -> list[Entry]:
    """The five reported cases first, and then the project's own findings."""
    package = Path(devsafe.__file__).parent
    in_wheel, in_checkout = package / "_data", package.parent / "data"
    data = in_wheel if in_wheel.exists() else in_checkout
    catalogue = json.loads((data / "cases.json").read_bytes())
    bugs = []
    for case in catalogue["cases"]:
        bugs += _in_installed_releases(case, "case", data)
    for finding in catalogue["findings"]:
        bugs += _in_installed_releases(finding, "finding", data)
    return bugs


def _in_installed_releases(entry: Entry, origin: str, data: Path) -> list[Entry]:
    bugs = []
    for release in entry["releases"]:
        version, fixed_in = installed(release["package"]), release["fixed_in"]
        # Nobody has looked for a finding in older releases, which may lack the very feature.
        since = release["checked"][0] if origin == "finding" else None
        if version is None or not _is_between(version, since, fixed_in):
            continue
        upgrade = "No release is known to fix it."
        if fixed_in:
            upgrade = f"Upgrade to {release['package']} {fixed_in} or later."
        bugs.append(
            {
                "package": release["package"],
                "version": version,
                "origin": origin,
                **{key: entry[key] for key in ("case", "title", "links")},
                **{key: release[key] for key in ("when", "fixed_in", "checked")},
                "remedy": f"{upgrade} {entry['remedy']}",
                "script": str(data / release["script"]) if "script" in release else None,
            }
        )
    return bugs


def _is_between(version: str, since: str | None, fixed_in: str | None) -> bool:
    """A version that cannot be read counts, since nothing shows that it has the fix."""
    try:
        number = Version(version)
    except InvalidVersion:
        return True
    if since and number < Version(since):
        return False
    return fixed_in is None or number < Version(fixed_in)


def lines(bugs: list[Entry]) -> Iterator[str]:
    for bug in bugs:
        yield f"  {bug['package']} {bug['version']}: {bug['title']}"
        yield f"    When {bug['when']}."
        if bug["origin"] == "finding":
            yield f"    Seen in {', '.join(bug['checked'])} on the simulator, not on hardware (notebook 07)."
        yield f"    {bug['remedy']}"
        if bug["script"]:
            yield f"    To try it on your GPUs: python {shlex.quote(bug['script'])}"
        yield f"    {bug['links'][0]}"
