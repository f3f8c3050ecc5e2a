import json
import shutil

import pytest
import torch

from devsafe._tools.cli import main
from tests.processes import run


def examine(capsys, status=0, as_json=True):
    assert main(["doctor", "--json"] if as_json else ["doctor"]) == status
    out = capsys.readouterr().out
    return json.loads(out) if as_json else out


@pytest.mark.skipif(torch.accelerator.is_available(), reason="describes a machine without a card")
def test_the_command_on_a_machine_without_a_card():
    out = run("-m", "devsafe", "doctor").stdout
    for expected in ("None is visible", "Chose cpu because", "Not tried", " free in ", "devsafe.load(path)"):
        assert expected in out


def test_a_failed_check_is_reported_beside_the_others(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("DEVSAFE_SHM_DIR", str(tmp_path / "absent"))
    out = examine(capsys, status=1, as_json=False)
    assert "Error: DEVSAFE_SHM_DIR" in out and "Chose " in out and "Known bugs" in out


def test_shared_memory_is_measured_where_the_library_will_put_it(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("DEVSAFE_SHM_DIR", str(tmp_path))
    report = examine(capsys)
    assert report["format"] == 1 and report["shared_memory"]["folder"] == str(tmp_path)
    assert report["shared_memory"]["free_bytes"] == pytest.approx(shutil.disk_usage(tmp_path).free, rel=0.2)
