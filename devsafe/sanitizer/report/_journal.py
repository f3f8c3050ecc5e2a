"""The folder through which all processes of a check report.

A process writes each finding the moment that it happens, so one that is killed loses nothing.
"""

import contextlib
import hashlib
import json
import os
import tempfile
import threading
import time
from collections.abc import Iterator, MutableMapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from devsafe._tools import inherit
from devsafe.sanitizer.report._baseline import Baseline
from devsafe.sanitizer.report._findings import FORMAT, Finding, Report, Site, identity, merge
from devsafe.sanitizer.report._settings import Settings
from devsafe.sanitizer.report._silence import is_silenced

VARIABLE = "DEVSAFE_CHECK_FOLDER"
ENTRY = "devsafe.sanitizer:_join"


class Journal:
    def __init__(self, folder: str) -> None:
        self.folder = Path(folder)
        stored = self._load("settings.json") or {}
        self.settings = Settings(**stored.get("settings", {}))
        self._outer: str | None = stored.get("outer")  # the folder of the check around this one
        self._baseline = Baseline(self.settings.baseline)
        self.taken: dict[str, int] = {}
        self.written: dict[tuple[object, ...], tuple[str, Finding]] = {}

    def enrol(self) -> None:
        """Count this process as followed. A forked one starts its own tally."""
        self.written = {}
        self._store(f"process-{os.getpid()}.json", {})

    def enrol_on_card(self) -> None:
        self._store(f"card-{os.getpid()}.json", {})
        if self._outer:  # It has not checked nothing just because this one did the work.
            Journal(self._outer).enrol_on_card()

    def add(self, finding: Finding) -> bool:
        """Record one occurrence. False if it is silenced or known, or the check is over."""
        fresh = (
            f"finding-{time.time_ns()}-{len(self.written):06}-{os.getpid()}.json",
            replace(finding, count=0),
        )
        kind = "findings"
        if is_silenced(finding, self.settings.ignore):
            kind = "silenced"
        elif self._baseline.knows(finding):
            kind = "known"
        key = (kind, *identity(finding))
        name, first = self.written.get(key, fresh)
        first = replace(first, count=first.count + 1)
        self.written[key] = name, first
        return self._store(name, {"kind": kind, "finding": asdict(first)}) and kind == "findings"

    def add_unseen(self, site: Site) -> None:
        self._store(_unseen_name(site), {"site": asdict(site)})

    def remove_unseen(self, site: Site) -> None:
        (self.folder / _unseen_name(site)).unlink(missing_ok=True)

    def take(self) -> Report:
        """The findings since the last call, and all that was unseen."""
        found: dict[str, list[Finding]] = {"findings": [], "silenced": [], "known": []}
        for path in sorted(self.folder.glob("finding-*.json")):
            if entry := self._load(path.name):
                finding = Finding.from_dict(entry["finding"])
                new = finding.count - self.taken.get(path.name, 0)
                self.taken[path.name] = finding.count
                if new:
                    found[entry["kind"]].append(replace(finding, count=new))
        processes, on_cards = (len(list(self.folder.glob(f"{kind}-*.json"))) for kind in ("process", "card"))
        unseen = [
            Site.from_dict(entry["site"]) for entry in map(load, self.folder.glob("unseen-*.json")) if entry
        ]
        unseen.sort(key=lambda site: (site.file, site.line, site.role))
        findings, silenced, known = map(merge, found.values())
        return Report(findings, silenced, processes, on_cards, known, unseen)

    def note(self, key: object, site: Site, **facts: object) -> None:
        """Tell the other processes something, leaving the program's own messages as they are."""
        self._store(_note_name(key), {"site": asdict(site), **facts})

    def find(self, key: object) -> dict[str, Any] | None:
        entry = self._load(_note_name(key))
        return entry and {**entry, "site": Site.from_dict(entry["site"])}

    def _store(self, name: str, entry: dict[str, Any]) -> bool:
        return store(self.folder / name, entry)

    def _load(self, name: str) -> dict[str, Any] | None:
        return load(self.folder / name)


def store(path: Path, entry: dict[str, Any]) -> bool:
    """Replace a file in one step. False if this process has outlived the check."""
    draft = path.with_name(f"draft-{os.getpid()}-{threading.get_ident()}")
    try:
        draft.write_text(json.dumps({"format": FORMAT, **entry}))
        draft.replace(path)
    except FileNotFoundError:
        return False
    return True


def load(path: Path) -> dict[str, Any] | None:
    try:
        return json.loads(path.read_text())
    except FileNotFoundError:
        return None


def digest(key: object) -> str:
    """A file name for any value with a stable repr."""
    return hashlib.sha256(repr(key).encode()).hexdigest()[:32]


def _unseen_name(site: Site) -> str:
    return f"unseen-{digest((site.role, site.file, site.line, site.inside))}.json"


def _note_name(key: object) -> str:
    return f"note-{digest(key)}.json"


@contextlib.contextmanager
def new_journal(env: MutableMapping[str, str], settings: Settings) -> Iterator[Journal]:
    """A journal to which every process started with `env` reports, until the block ends."""
    with contextlib.ExitStack() as undo:
        temporary = tempfile.TemporaryDirectory(prefix="devsafe-check-", ignore_cleanup_errors=True)
        folder = undo.enter_context(temporary)
        store(Path(folder, "settings.json"), {"settings": asdict(settings), "outer": env.get(VARIABLE)})
        pass_on(env, folder, undo)
        yield Journal(folder)


def pass_on(env: MutableMapping[str, str], folder: str, undo: contextlib.ExitStack) -> None:
    """Make processes started with `env` report to `folder`, until `undo` is closed."""
    undo.callback(inherit.assign, env, VARIABLE, env.get(VARIABLE))
    env[VARIABLE] = folder
    undo.enter_context(inherit.registered(env, ENTRY))


def is_open(folder: str) -> bool:
    return Path(folder, "settings.json").is_file()
