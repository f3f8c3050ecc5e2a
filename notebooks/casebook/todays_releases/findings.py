"""Shows notebook 07's scripts, from data/results/findings, and runs them under the sanitizer."""

import importlib
import importlib.metadata
import logging
import shutil
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from IPython.display import Markdown, display

from casebook import experiments, machines, printing, records
from casebook.folders import DATA
from casebook.verdicts import expect, verdict
from devsafe.sanitizer import Report, sanitize

# What a package needs beyond the notebooks' own environment. TorchRL and verl refuse the newest tensordict.
_NEEDS = {
    "diffusers": ["accelerate==1.16.0"],
    "peft": ["accelerate==1.16.0"],
    "lightning-fabric": ["lightning-utilities==0.15.3"],
    "torchrl": ["tensordict==0.15.7"],
    "verl": ["tensordict==0.10.0", "omegaconf==2.4.0", "peft==0.22.0", "accelerate==1.16.0"],
}
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1", "TQDM_DISABLE": "1"}


def stand_ins(package: str, version: str) -> list[str]:
    """The `releases` of an experiment that uses this release."""
    wanted = [f"{package}=={version}", *_NEEDS.get(package, [])]
    return [release for release in wanted if not _is_installed(release)]


def _is_installed(release: str) -> bool:
    package, _, version = release.partition("==")
    try:
        return importlib.metadata.version(package) == version
    except importlib.metadata.PackageNotFoundError:
        return False


class Run(NamedTuple):
    got: Any
    wanted: Any
    report: Report


class Bench:
    """releases: the version of each package. rows: one for each finding so far, for the closing table."""

    def __init__(self, releases: Mapping[str, str], *, hardware: bool) -> None:
        self.releases = releases
        self.machine = machines.choose("--devices 2", hardware=hardware)
        self.rows: dict[str, dict[str, Any]] = {}

    def release(self, package: str) -> str:
        """The name for `upstream.lines`."""
        release = f"{package}=={self.releases[package]}"
        return package if _is_installed(release) else release

    def judge(self, name: str, env: Mapping[str, str] = {}) -> None:
        """Show the script, its values and the sanitizer's report, and give a verdict."""
        finding = records.catalogue()[name]
        script, package = DATA / finding["script"], finding["package"]
        version, machine = self.releases[package], self.machine
        if machine.gpus < finding["gpus"]:
            machine = machines.choose("--devices 2")
        _show(script)
        # It runs from a copy: the sanitizer would take a script inside an installed devsafe for devsafe's code.
        with tempfile.TemporaryDirectory() as folder:
            control, trial = experiments.run(
                control_and_trial,
                Path(shutil.copy(script, folder)),
                machine=machine.options,
                releases=stand_ins(package, version),
                env={**OFFLINE, **env},
            )
        print(f"control: got {control.got}; wanted {control.wanted}")
        print(f"trial: got {trial.got}; wanted {trial.wanted}\n")
        printing.report(str(trial.report).replace(f"{folder}/", ""))
        control_passes = control.got == control.wanted and not control.report.findings
        expect(control_passes, "the control gives the right result and passes the sanitizer")
        struck = trial.got != trial.wanted
        evidence = f"{package} {version} gave the {'wrong' if struck else 'right'} result ({machine.label})."
        # Nothing is known of a release that the catalogue does not list.
        verdict(struck, evidence, expected=machine.expects(True) if version in finding["checked"] else None)
        print(records.confirmation(name))
        self.rows[name] = {
            "release": f"{package} {version}",
            "script": script.name,
            "GPUs": finding["gpus"],
            "wrong result": struck,
            "sanitizer": ", ".join(sorted(trial.report.rules)) or "silent",
            "control passes": control_passes,
            "machine": machine.label,
            "confirmed on hardware": finding["confirmed_on_hardware"],
        }


def _show(script: Path) -> None:
    """The definitions, without the imports before them and the command line after them."""
    _imports, *definitions, _main = script.read_text().split("\n\n\n")
    code = "\n\n\n".join(definitions)
    link = f"[{script.name}](../{script.relative_to(DATA.parent)})"
    display(Markdown(f"{link}\n\n```python\n{code}\n```"))


def control_and_trial(script: Path) -> list[Run]:
    quieten()
    sys.path.append(str(script.parent))  # The processes that it spawns import it too.
    experiment = importlib.import_module(script.stem).experiment
    runs = []
    for control in (True, False):
        with sanitize(raises=False) as report:
            got, wanted = experiment(control)
        runs.append(Run(got, wanted, report))
    return runs


def quieten() -> None:
    """TorchRL logs each step of its set-up to standard output, with the time of day."""
    logging.disable(logging.INFO)
