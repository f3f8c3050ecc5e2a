import argparse
import json
import re
import shutil

import pytest
import torch
from torch.torch_version import TorchVersion

import devsafe
from devsafe.cli import doctor
from tests.processes import ROOT, run

CATALOGUE = json.loads((ROOT / "data" / "cases.json").read_text())


def examine(capsys, status=0, as_json=True):
    assert doctor.run(argparse.Namespace(json=as_json)) == status
    out = capsys.readouterr().out
    return json.loads(out) if as_json else out


def install(folder, monkeypatch, package, version):
    """Put a release's metadata, which is all that the doctor reads of it, ahead of the real one."""
    info = folder / f"{package}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: {version}\n")
    monkeypatch.syspath_prepend(folder)


@pytest.mark.skipif(torch.accelerator.is_available(), reason="describes a machine without a card")
def test_the_command_on_a_machine_without_a_card():
    out = run("-m", "devsafe", "doctor").stdout
    for expected in ("None is visible", "Chose cpu because", "Not tried", " free in ", "devsafe.load(path)"):
        assert expected in out


@pytest.mark.parametrize(
    ("package", "version", "fixes"),
    [
        ("torchrl", "0.13.3", ["0.14.0"]),
        ("torchrl", "0.9.2+g1a2b3c", ["0.14.0"]),
        ("torchrl", "0.14", []),
        ("torchrl", "0.14.0", []),
        ("torchrl", "2026.8.1", []),
        ("tensordict", "0.9.1", ["0.10.0", None]),
        ("tensordict", "0.10.0", [None]),
    ],
)
def test_known_bugs_follow_the_installed_release(tmp_path, monkeypatch, capsys, package, version, fixes):
    install(tmp_path, monkeypatch, package, version)
    bugs = [bug for bug in examine(capsys)["known_bugs"] if bug["package"] == package]
    assert [bug["fixed_in"] for bug in bugs] == fixes
    for bug in bugs:
        assert bug["version"] == version and "devsafe." in bug["remedy"]
        assert bug["remedy"].startswith(f"Upgrade to {package} {bug['fixed_in']}") == bool(bug["fixed_in"])


def test_a_failed_check_is_reported_beside_the_others(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("DEVSAFE_SHM_DIR", str(tmp_path / "absent"))
    out = examine(capsys, status=1, as_json=False)
    assert "Error: DEVSAFE_SHM_DIR" in out and "Chose " in out and "Known bugs" in out


def test_shared_memory_is_measured_where_the_library_will_put_it(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("DEVSAFE_SHM_DIR", str(tmp_path))
    report = examine(capsys)
    assert report["format"] == 1 and report["shared_memory"]["folder"] == str(tmp_path)
    assert report["shared_memory"]["free_bytes"] == pytest.approx(shutil.disk_usage(tmp_path).free, rel=0.2)


def test_the_catalogue_has_five_complete_cases():
    assert CATALOGUE["format"] == 1 and [case["case"] for case in CATALOGUE["cases"]] == [1, 2, 3, 4, 5]
    for case in CATALOGUE["cases"]:
        assert case["links"] and all(link.startswith("https://github.com/") for link in case["links"])
        assert set(re.findall(r"devsafe\.(\w+)", case["remedy"])) <= set(devsafe.__all__)
        for release in case["releases"]:
            assert release["fixed_in"] is None or TorchVersion(release["checked"][-1]) < release["fixed_in"]
