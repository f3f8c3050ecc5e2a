"""`devsafe run-all`, from a copy of the package that carries two small notebooks."""

import os
import shutil
import signal
import subprocess
import sys
import time

import nbformat
import psutil
import pytest

from tests.processes import ROOT, environment, run

SLEEPER = """
import subprocess, time, devsafe, torch
publisher = devsafe.WeightPublisher({"w": torch.ones(4)})
publisher.publish()
daemon = subprocess.run("setsid sleep 600 >/dev/null 2>&1 & echo $!", shell=True, capture_output=True, text=True)
open("daemon", "w").write(daemon.stdout)
time.sleep(600)
"""


@pytest.fixture
def home(tmp_path):
    shutil.copytree(ROOT / "devsafe", tmp_path / "devsafe")
    (tmp_path / "notebooks").mkdir()
    for name, source in {"01_answer": "assert answer == 42", "02_sleeper": SLEEPER}.items():
        cells = [
            nbformat.v4.new_code_cell("answer = 0", metadata={"tags": ["parameters"]}),
            nbformat.v4.new_code_cell(source),
        ]
        kernel = {"name": "python3", "language": "python", "display_name": "Python 3"}
        nbformat.write(
            nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}),
            tmp_path / f"notebooks/{name}.ipynb",
        )
    return tmp_path


def run_all(home, *options, status):
    return run("-m", "devsafe", "run-all", *options, cwd=home, status=status)


def test_a_failure_is_loud_and_a_parameter_reaches_the_notebook(home):
    failed = run_all(home, "out", "--only", "1", status=1)
    assert "AssertionError" in failed.stderr and "FAILED: 01_answer" in failed.stderr
    assert "1 passed, 0 failed" in run_all(home, "out", "--only", "01", "-p", "answer", "42", status=0).stdout
    assert "answer = 42" in (home / "out/01_answer.ipynb").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--only 7", "There are: 01_answer"),
        ("-p anser 1", "They have: answer"),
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
