"""What `devsafe doctor` says about the installed releases."""

import json
import re

import pytest
from torch.torch_version import TorchVersion

import devsafe
from devsafe._tools.cli import main
from tests.processes import ROOT

CATALOGUE = json.loads((ROOT / "data" / "cases.json").read_text())


def known_bugs(capsys, package):
    assert main(["doctor", "--json"]) == 0
    return [bug for bug in json.loads(capsys.readouterr().out)["known_bugs"] if bug["package"] == package]


def install(folder, monkeypatch, package, version):
    """Put a release's metadata, which is all that the doctor reads of it, ahead of the real one."""
    info = folder / f"{package.replace('-', '_')}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: {version}\n")
    monkeypatch.syspath_prepend(folder)


@pytest.mark.parametrize(
    ("package", "version", "fixes"),
    [
        ("torchrl", "0.13.3", ["0.14.0"]),
        ("torchrl", "0.9.2+g1a2b3c", ["0.14.0"]),
        ("torchrl", "0.14", []),
        ("torchrl", "0.14.0", []),
        ("torchrl", "2026.8.1", []),
        ("tensordict", "0.9.1", ["0.10.0", None]),
        ("tensordict", "0.10.0.dev20250801", ["0.10.0", None]),
        ("tensordict", "0.10.0rc1", ["0.10.0", None]),
        ("tensordict", "0.10.0", [None]),
        ("tensordict", "0.10.0+g1a2b3c", [None]),
        ("tensordict", "0.10.0.post1", [None]),
        ("tensordict", "0.10.1.dev1", [None]),
        ("tensordict", "1.0_our_own_build", ["0.10.0", None]),
    ],
)
def test_known_bugs_follow_the_installed_release(tmp_path, monkeypatch, capsys, package, version, fixes):
    install(tmp_path, monkeypatch, package, version)
    bugs = [bug for bug in known_bugs(capsys, package) if bug["origin"] == "case"]
    assert [bug["fixed_in"] for bug in bugs] == fixes
    for bug in bugs:
        assert bug["version"] == version and "devsafe." in bug["remedy"]
        assert bug["remedy"].startswith(f"Upgrade to {package} {bug['fixed_in']}") == bool(bug["fixed_in"])


@pytest.mark.parametrize(
    ("package", "version", "words"),
    [
        (
            "torchrl",
            "0.15.0",
            ["no_cuda_sync", "Log numbers", "before the loop", "SerialEnv", "SerialEnv", "fork_rng"],
        ),
        ("torchrl", "0.9.2", []),
        ("diffusers", "0.43.0", ["use_stream=False", "Offload to memory"]),
        ("peft", "0.22.0+local", ["torch_device"]),
        ("peft", "1.0.0", ["torch_device"]),
        ("peft", "our_own_build", ["torch_device"]),
        ("peft", "0.1.0", []),
        ("lightning-fabric", "2.6.6", ["after the set-up"]),
        ("torchao", "0.18.0", ["set_device"]),
        ("verl", "0.9.1", ["param_offload=False", "enable_gradient_checkpointing"]),
    ],
)
def test_a_finding_holds_from_its_first_checked_release(
    tmp_path, monkeypatch, capsys, package, version, words
):
    install(tmp_path, monkeypatch, package, version)
    findings = [bug for bug in known_bugs(capsys, package) if bug["origin"] == "finding"]
    for finding, word in zip(findings, words, strict=True):
        assert word in finding["remedy"]


def test_a_finding_says_where_it_was_seen(tmp_path, monkeypatch, capsys):
    install(tmp_path, monkeypatch, "peft", "1.0.0")
    assert main(["doctor"]) == 0
    entry = capsys.readouterr().out.partition("peft 1.0.0: ")[2].partition("https://")[0]
    assert "0.22.0 on the simulator, not on hardware" in entry


def test_the_catalogue_has_five_complete_cases():
    assert CATALOGUE["format"] == 1 and [case["case"] for case in CATALOGUE["cases"]] == [1, 2, 3, 4, 5]
    for case in CATALOGUE["cases"]:
        assert case["links"] and all(link.startswith("https://github.com/") for link in case["links"])
        assert set(re.findall(r"devsafe\.(\w+)", case["remedy"])) <= set(devsafe.__all__)
        for release in case["releases"]:
            assert release["fixed_in"] is None or TorchVersion(release["checked"][-1]) < release["fixed_in"]


def test_each_finding_is_complete_and_has_a_reproduction():
    notebook = (ROOT / "notebooks" / "07_todays_releases.ipynb").read_text(encoding="utf-8")
    for finding in CATALOGUE["findings"]:
        (release,) = finding["releases"]
        assert f'bench.judge(\\"{release["name"]}\\"' in notebook
        assert release["confirmed_on_hardware"] is False  # as the doctor and the notebook say
        assert finding["links"] and release["checked"] == sorted(release["checked"], key=TorchVersion)
