"""The folder through which all processes of a check report.

A process writes each finding the moment that it happens, so one that is killed loses nothing.
"""

import contextlib
import hashlib
import json
import os
import tempfile
import time
from collections.abc import Iterator, MutableMapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from devsafe import _inherit
from devsafe.sanitizer._findings import FORMAT, Finding, Report, Site, identity, merge
from devsafe.sanitizer._silence import is_silenced

VARIABLE = "DEVSAFE_CHECK_FOLDER"
ENTRY = "devsafe.sanitizer:_join"


class Journal:
    def __init__(self, folder: str) -> None:
        self.folder = Path(folder)
        self.ignore: list[str] = (self._load("settings.json") or {}).get("ignore", [])
        self.taken: dict[str, int] = {}
        self.written: dict[tuple[object, ...], tuple[str, Finding]] = {}

    def enrol(self) -> None:
        """Count this process as followed. A forked one starts its own tally."""
        self.written = {}
        self._store(f"process-{os.getpid()}.json", {})

    def add(self, finding: Finding) -> bool:
        """Record one occurrence. False if the user has silenced it, or the check is over."""
        fresh = (
            f"finding-{time.time_ns()}-{len(self.written):06}-{os.getpid()}.json",
            replace(finding, count=0),
        )
        silenced = is_silenced(finding, self.ignore)
        key = (silenced, *identity(finding))
        name, first = self.written.get(key, fresh)
        first = replace(first, count=first.count + 1)
        self.written[key] = name, first
        return self._store(name, {"silenced": silenced, "finding": asdict(first)}) and not silenced

    def take(self) -> Report:
        """All that has happened since the last call."""
        found: dict[bool, list[Finding]] = {False: [], True: []}
        for path in sorted(self.folder.glob("finding-*.json")):
            if entry := self._load(path.name):
                fields = entry["finding"]
                new = fields["count"] - self.taken.get(path.name, 0)
                self.taken[path.name] = fields["count"]
                sites = tuple(Site(**site) for site in fields["sites"])
                if new:
                    found[entry["silenced"]].append(Finding(**{**fields, "sites": sites, "count": new}))
        return Report(merge(found[False]), merge(found[True]), len(list(self.folder.glob("process-*.json"))))

    def note_export(self, handle: object, card: str | None, site: Site) -> None:
        """Tell receivers which card a handle belongs to, leaving torch's own message as it is."""
        self._store(_export_name(handle), {"card": card, "site": asdict(site)})

    def find_export(self, handle: object) -> tuple[str, Site] | None:
        entry = self._load(_export_name(handle))
        return (entry["card"], Site(**entry["site"])) if entry and entry["card"] else None

    def _store(self, name: str, entry: dict[str, Any]) -> bool:
        draft = self.folder / f"draft-{os.getpid()}"
        try:
            draft.write_text(json.dumps({"format": FORMAT, **entry}))
            draft.replace(self.folder / name)
        except FileNotFoundError:  # This process has outlived the check.
            return False
        return True

    def _load(self, name: str) -> dict[str, Any] | None:
        try:
            return json.loads((self.folder / name).read_text())
        except FileNotFoundError:
            return None


def _export_name(handle: object) -> str:
    return f"export-{hashlib.sha256(repr(handle).encode()).hexdigest()}.json"


@contextlib.contextmanager
def new_journal(env: MutableMapping[str, str], ignore: list[str]) -> Iterator[Journal]:
    """A journal to which every process started with `env` reports, until the block ends."""
    outer = env.get(VARIABLE)
    with tempfile.TemporaryDirectory(prefix="devsafe-check-", ignore_cleanup_errors=True) as folder:
        Path(folder, "settings.json").write_text(json.dumps({"format": FORMAT, "ignore": ignore}))
        env[VARIABLE] = folder
        _inherit.register(env, ENTRY)
        try:
            yield Journal(folder)
        finally:
            if outer:
                env[VARIABLE] = outer
            else:
                env.pop(VARIABLE, None)
                _inherit.unregister(env, ENTRY)
