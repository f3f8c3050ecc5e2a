"""Runs notebook 07's reproductions: as they are, under the sanitizer, and with their remedy."""

import importlib.metadata
import json
import logging
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from casebook import experiments, printing
from casebook.folders import DATA
from casebook.machines import Machine
from casebook.verdicts import expect, verdict
from devsafe.sanitizer import Report, sanitize

# Called with `remedy`, True or False. Gives what it got, and what it should have.
Reproduction = Callable[[bool], tuple[Any, Any]]

# What a package needs beyond the notebooks' own environment.
_NEEDS = {
    "diffusers": ["accelerate==1.16.0"],
    "peft": ["accelerate==1.16.0"],
    "lightning-fabric": ["lightning-utilities==0.15.3"],
}
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "TQDM_DISABLE": "1"}


class Trial(NamedTuple):
    got: Any
    wanted: Any
    report: Report


class Trials(NamedTuple):
    plain: Trial  # Its values are from a run without the sanitizer, which would slow the host in a real race.
    remedied: Trial


class Bench:
    """releases: the version of each package. rows: one for each finding so far, for the closing table."""

    def __init__(self, releases: Mapping[str, str]) -> None:
        self.releases = releases
        self.rows: dict[str, dict[str, Any]] = {}

    def release(self, package: str) -> str:
        """The name for `upstream.lines`."""
        return _unless_installed(f"{package}=={self.releases[package]}") or package

    def stand_ins(self, *packages: str) -> list[str]:
        """The `releases` of an experiment that uses these packages."""
        wanted = [f"{package}=={self.releases[package]}" for package in packages]
        for package in packages:
            wanted += _NEEDS.get(package, [])
        return list(filter(None, map(_unless_installed, wanted)))

    def judge(
        self,
        name: str,
        reproduction: Reproduction,
        machine: Machine,
        *packages: str,
        env: Mapping[str, str] = {},
    ) -> None:
        """Show the values and the sanitizer's report, and give a verdict. The first package is the one at fault."""
        plain, remedied = self._run(name, reproduction, machine, packages, env)
        print(
            f"wanted:          {plain.wanted}\ngot:             {plain.got}\nwith the remedy: {remedied.got}\n"
        )
        printing.report(plain.report)
        is_wrong = plain.got != plain.wanted
        evidence = f"{packages[0]} {self.releases[packages[0]]} gave the {'wrong' if is_wrong else 'right'} "
        verdict(
            is_wrong,
            f"{evidence}result ({machine.label}).",
            expected=self._expects(name, machine, packages[0]),
        )

    def _expects(self, name: str, machine: Machine, package: str) -> bool | None:
        """True for a release that data/cases.json lists under this finding. Of others nothing is known."""
        return machine.expects(True) if self.releases[package] in _checked(name) else None

    def _run(
        self,
        name: str,
        reproduction: Reproduction,
        machine: Machine,
        packages: tuple[str, ...],
        env: Mapping[str, str],
    ) -> Trials:
        def trials() -> Trials:
            return _trials(reproduction)

        trials.__name__ = reproduction.__name__  # for the status line
        where = {
            "machine": machine.options,
            "releases": self.stand_ins(*packages),
            "env": {**OFFLINE, **env},
        }
        plain, remedied = found = experiments.run(trials, **where)
        is_mended = remedied.got == remedied.wanted and not remedied.report.findings
        expect(is_mended, "the remedy gives the right result and passes the sanitizer")
        self.rows[name] = {
            "release": f"{packages[0]} {self.releases[packages[0]]}",
            "wrong result": plain.got != plain.wanted,
            "sanitizer": ", ".join(sorted(plain.report.rules)) or "silent",
            "remedy works": is_mended,
            "machine": machine.label,
        }
        return found


def _checked(name: str) -> list[str]:
    catalogue = json.loads((DATA / "cases.json").read_text())
    for entry in catalogue["cases"] + catalogue["findings"]:
        for release in entry["releases"]:
            if release.get("name") == name:
                return release["checked"]
    return []  # a reader's own reproduction


def _unless_installed(release: str) -> str | None:
    package, _, version = release.partition("==")
    try:
        return None if importlib.metadata.version(package) == version else release
    except importlib.metadata.PackageNotFoundError:
        return release


def _trials(reproduction: Reproduction) -> Trials:
    quieten()
    got, wanted = reproduction(False)
    with sanitize(raises=False) as report:
        reproduction(False)
    with sanitize(raises=False) as remedied_report:
        remedied = reproduction(True)
    return Trials(Trial(got, wanted, report), Trial(*remedied, remedied_report))


def quieten() -> None:
    """TorchRL logs each step of its set-up to standard output, with the time of day."""
    logging.disable(logging.INFO)
