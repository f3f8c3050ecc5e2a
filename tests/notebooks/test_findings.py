"""The scripts in data/results/findings, as a maintainer runs them, and the doctor on verl's real releases."""

import json
import os
import re
import sys
from pathlib import Path

import pytest

from casebook.records import catalogue
from casebook.todays_releases.findings import OFFLINE, stand_ins
from devsafe import lab
from devsafe._tools.cli import main
from tests.processes import LOOPBACK, ROOT, environment, run

FINDINGS = catalogue()
SCRIPTS = {name: ROOT / "data" / finding["script"] for name, finding in FINDINGS.items()}
DID_NOT_STRIKE, NO_VERDICT, STRUCK = 0, 1, 3


def simulate(releases, *arguments, devices=2, status=0):
    folders = [str(lab.release_folder(release)) for release in releases]
    env = {**OFFLINE, **LOOPBACK, "PYTHONPATH": os.pathsep.join([*folders, environment()["PYTHONPATH"]])}
    machine = ["-m", "devsafe", "sim", "--devices", devices, "--", sys.executable]
    return run(*machine, *arguments, env=env, status=status, timeout=600)


def test_a_script_shows_its_control_and_its_trial_and_says_that_the_bug_struck():
    """Notebook 07 runs every script's experiment. The lines that follow it are the same in all."""
    endings = {
        script.read_text().partition("    for control in (True, False):")[2] for script in SCRIPTS.values()
    }
    assert len(endings) == 1

    version = FINDINGS["tensordict-to"]["checked"][-1]
    output = simulate(stand_ins("tensordict", version), SCRIPTS["tensordict-to"], status=STRUCK).stdout
    assert f"tensordict {version}, torch " in output and output.endswith("The bug struck.\n")
    control, trial = re.findall(r"^(?:control|trial): got (.*); wanted (.*)$", output, re.MULTILINE)
    assert control[0] == control[1] and trial[0] != trial[1]


def test_a_release_without_the_bug_is_cleared():
    done = simulate(stand_ins("verl", "0.9.0"), SCRIPTS["verl-shards"], devices=1, status=DID_NOT_STRIKE)
    assert done.stdout.endswith("The bug did not strike.\n")


def test_too_few_gpus_give_no_verdict():
    done = simulate([], SCRIPTS["tensordict-to"], devices=1, status=NO_VERDICT)
    assert "needs two CUDA GPUs, and torch finds 1" in done.stderr and not done.stdout


@pytest.mark.parametrize("name", FINDINGS)
def test_a_missing_package_gives_no_verdict(name):
    done = run("-I", "-S", SCRIPTS[name], status=NO_VERDICT, fresh=True)  # with no site-packages
    release = f"{FINDINGS[name]['package']}=={FINDINGS[name]['checked'][-1]}"
    assert done.stderr.startswith("No verdict: No module named") and f"pip install {release}" in done.stderr


def test_every_script_stands_alone_and_is_in_the_catalogue():
    assert sorted(SCRIPTS.values()) == sorted(ROOT.glob("data/results/findings/*.py"))
    for name, script in SCRIPTS.items():
        source = script.read_text()
        assert "devsafe" not in source and "casebook" not in source
        assert f'for name in ("{FINDINGS[name]["package"]}", ' in source
        assert f"if torch.cuda.device_count() < {FINDINGS[name]['gpus']}:" in source


@pytest.mark.parametrize(("version", "warned"), [("0.9.1", True), ("0.9.0", False)])
def test_the_doctor_warns_of_verls_uneven_shards(monkeypatch, capsys, version, warned):
    monkeypatch.syspath_prepend(lab.release_folder(f"verl=={version}"))
    assert main(["doctor"]) == 0
    text = capsys.readouterr().out
    assert (f"verl {version}: Offloading loses the weights of uneven FSDP2 shards" in text) == warned
    assert (f"python {SCRIPTS['verl-shards']}" in text) == warned

    assert main(["doctor", "--json"]) == 0
    scripts = [
        Path(bug["script"]) for bug in json.loads(capsys.readouterr().out)["known_bugs"] if bug["script"]
    ]
    assert (SCRIPTS["verl-shards"] in scripts) == warned
