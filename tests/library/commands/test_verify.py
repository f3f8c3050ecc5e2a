import json
import re

import pytest

from devsafe._tools.verify.record import impersonal, nvidia_driver
from tests.library.weights.peers import posix
from tests.processes import ROOT, run


@pytest.mark.usefixtures("usable_default_device")
def test_the_library_is_verified_on_whatever_is_here(tmp_path):
    path = tmp_path / "record.json"
    options = ["--verify", "--only", "library", "--json", "--out", path]
    done = run("-m", "devsafe", "doctor", *options)
    record = json.loads(done.stdout)
    assert record == json.loads(path.read_text()) and record["format"] == 1
    assert sum(row["outcome"] == "agrees" for row in record["rows"]) >= 9 and ", 0 differ" in done.stderr


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ("--verify --only nothing", "there is no such topic. Choose from "),
        ("--verify --out absent/record.json", "a folder that you can write"),
        ("--out record.json", "belong to --verify"),
    ],
)
def test_bad_options_are_refused_before_any_check_runs(tmp_path, options, advice):
    done = run("-m", "devsafe", "doctor", *options.split(), status=2, cwd=tmp_path)
    assert advice in done.stderr and done.stdout == ""


@pytest.mark.parametrize(
    ("message", "kept"),
    [
        ("No room in /home/ada lovelace/shm", "No room in <path>"),
        (r"Cannot open 'C:\Users\Ada Lovelace\x.pt' now", "Cannot open '<path>' now"),
        ("GPU-1a2b3c is not 0f1e2d3c-0000-4000-8000-123456789abc", "<card> is not <card>"),
        ("10.1.2.3 refused\nin a frame of /opt/x.py", "<address> refused"),
        ("found 1/2, expected [1.0, 2.0] on cuda:0", "found 1/2, expected [1.0, 2.0] on cuda:0"),
    ],
)
def test_a_record_holds_no_personal_details(message, kept):
    assert impersonal(message) == kept


@posix
@pytest.mark.parametrize(
    ("answer", "version"), [("570.86.15\n570.86.15", "570.86.15"), ("It has failed.", None)]
)
def test_a_record_takes_only_a_version_from_nvidia_smi(tmp_path, monkeypatch, answer, version):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert nvidia_driver() is None
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{answer}'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    assert nvidia_driver() == version


def test_each_hardware_record_names_its_commit():
    commits = [json.loads(path.read_text())["commit"] for path in (ROOT / "data" / "hardware").glob("*.json")]
    assert commits and all(re.fullmatch("[0-9a-f]{7,40}(-dirty)?", commit) for commit in commits)
