"""`devsafe run-all`, from a copy of the package that carries two small notebooks."""

import os
import shutil
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import nbformat
import psutil
import pytest

from devsafe._tools import cli
from tests.processes import ROOT, environment, run

SLEEPER = """
import subprocess, time, devsafe, torch
publisher = devsafe.WeightPublisher({"w": torch.ones(4)})
publisher.publish()
daemon = subprocess.run("setsid sleep 600 >/dev/null 2>&1 & echo $!", shell=True, capture_output=True, text=True)
open("daemon", "w").write(daemon.stdout)
time.sleep(600)
"""


def write(home, name, source):
    cells = [
        nbformat.v4.new_code_cell("answer = 0", metadata={"tags": ["parameters"]}),
        nbformat.v4.new_code_cell(source),
    ]
    kernel = {"name": "python3", "language": "python", "display_name": "Python 3"}
    notebook = nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel})
    nbformat.write(notebook, home / f"notebooks/{name}.ipynb")


@pytest.fixture
def home(tmp_path):
    shutil.copytree(ROOT / "devsafe", tmp_path / "devsafe")
    (tmp_path / "notebooks").mkdir()
    write(tmp_path, "01_answer", "assert answer == 42")
    write(tmp_path, "02_sleeper", SLEEPER)
    return tmp_path


def run_all(home, *options, status):
    return run("-m", "devsafe", "run-all", *options, cwd=home, status=status)


def test_a_parameter_arrives_and_a_wrong_verdict_fails_its_notebook_and_not_the_one_beside_it(home):
    shutil.copytree(ROOT / "notebooks/casebook", home / "notebooks/casebook")
    meeting = "import os, time\nopen('{}', 'w')\nwhile not os.path.exists('{}'): time.sleep(0.1)\n"
    meeting += "from casebook.verdicts import verdict\nverdict(answer == 42, 'It is 42.', expected={})"
    write(home, "03_right", meeting.format("3", "4", True))
    write(home, "04_wrong", meeting.format("4", "3", False))
    done = run_all(home, "out", "--only", "3", "--only", "04", "-p", "answer", "42", status=1)
    assert "1 passed, 1 failed" in done.stdout and "FAILED: 04_wrong" in done.stderr
    assert "AssertionError" in done.stderr and "answer = 42" in (home / "out/03_right.ipynb").read_text()


@pytest.mark.parametrize("system", ["darwin", "win32"])
def test_another_system_is_shown_the_way_before_anything_is_done(system, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("devsafe._tools.cli.run_all.sys", SimpleNamespace(platform=system, stderr=sys.stderr))
    assert cli.main(["run-all", str(tmp_path / "out")]) == 2
    assert "need Linux" in capsys.readouterr().err and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--only 7", "There are: 01_answer"),
        ("-p anser 1", "They have: answer"),
        ("--jobs 0", "1 or more"),
        ("notebooks", "would be overwritten"),
    ],
)
def test_bad_options_are_refused(home, options, message):
    assert message in run_all(home, *options.split(), status=2).stderr


def test_an_interrupt_leaves_no_process_and_no_shared_memory(home):
    (shared := home / "shm").mkdir()
    as_a_background_job = ["sh", "-c", 'trap "" INT; exec "$@"', "sh"]
    command = [*as_a_background_job, sys.executable, "-m", "devsafe", "run-all", "out", "--only", "02"]
    with subprocess.Popen(command, cwd=home, env=environment(DEVSAFE_SHM_DIR=str(shared))) as runner:
        marker = home / "out/daemon"
        while not (marker.exists() and marker.read_text()):
            assert runner.poll() is None
            time.sleep(0.1)
        family = [child.pid for child in psutil.Process(runner.pid).children(recursive=True)]
        assert os.listdir(shared)
        runner.send_signal(signal.SIGINT)
    assert runner.returncode == 130
    assert [pid for pid in [*family, int(marker.read_text())] if psutil.pid_exists(pid)] == []
    assert os.listdir(shared) == []
