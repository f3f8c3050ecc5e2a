"""What a check leaves out, from its options, the environment and `[tool.devsafe]` in pyproject.toml."""

import tomllib
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from devsafe.sanitizer.report import _baseline, _silence


@dataclass(frozen=True)
class Settings:
    ignore: list[str] = field(default_factory=list)
    baseline: list[dict[str, Any]] = field(default_factory=list)
    keeps_asserted: bool = False  # An error of torch's is a finding even where a test asserts it.


def of_project(
    folder: Path, ignore: Iterable[str] = (), baseline: str | None = None, *, use_baseline: bool = True
) -> Settings:
    """`ignore` adds to the project's patterns, and `baseline` takes the place of its file."""
    file, table = _table(folder)
    unknown = sorted(table.keys() - {"ignore", "baseline"})
    if unknown:
        raise ValueError(
            f"{file}: [tool.devsafe] has no setting {unknown[0]!r}. It takes ignore and baseline."
        )
    listed, named = table.get("ignore", []), table.get("baseline")
    if not isinstance(listed, list) or not all(isinstance(pattern, str) for pattern in listed):
        raise ValueError(f'{file}: ignore must be a list of patterns, such as ignore = ["wrong-card"].')
    if not isinstance(named, str | None):
        raise ValueError(f'{file}: baseline must be a path, such as baseline = "devsafe-baseline.json".')
    try:
        patterns = _silence.checked(listed)
    except ValueError as error:
        raise ValueError(f"{file}: {error}") from None
    patterns += _silence.patterns(ignore)
    if use_baseline and baseline is not None:
        return Settings(patterns, _baseline.read(Path(baseline)))
    if use_baseline and named is not None:
        return Settings(patterns, _baseline.read(file.parent / named))
    return Settings(patterns)


def _table(folder: Path) -> tuple[Path, dict[str, Any]]:
    """The nearest, in this folder or above it."""
    for file in filter(Path.is_file, (parent / "pyproject.toml" for parent in (folder, *folder.parents))):
        try:
            table = tomllib.loads(file.read_text("utf-8-sig")).get("tool", {}).get("devsafe")
        except (OSError, ValueError) as error:
            raise ValueError(f"Cannot read {file}, which must be TOML in UTF-8: {error}") from None
        if isinstance(table, dict):
            return file, table
        if table is not None:
            raise ValueError(f"{file}: tool.devsafe must be a table. Begin it with the line [tool.devsafe].")
    return folder, {}
