"""The stage runner of `make gpu-check`. `make gpu-rehearsal` runs its real stages on the simulator."""

import json
import os
import signal
import subprocess

import psutil
import pytest

from benchmarks.gpu_check import GRACE_SECONDS, STAGES
from tests.processes import ROOT, run, start

GPU_CHECK = ("-m", "benchmarks.gpu_check")
# Its arguments are a folder, and then a limit and a program for each stage.
RUNNER = """
import pathlib, sys
from benchmarks import gpu_check
gpu_check.GRACE_SECONDS = 0.2
folder, *rest = sys.argv[1:]
pairs = enumerate(zip(rest[::2], rest[1::2]))
stages = {f"s{index}": gpu_check.Stage(float(limit), ["-c", code], []) for index, (limit, code) in pairs}
print(gpu_check.run_stages(stages, pathlib.Path(folder), rehearse=False))
"""
WRITES = "import sys; open(sys.argv[1].removeprefix('--out='), 'w').write('1')"
# It ignores the interrupt, and leaves an orphan in another session. Its result is both their ids.
HANGS = """
import os, signal, subprocess, sys, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
orphan = subprocess.check_output("sleep 600 >&2 & echo $!", shell=True, start_new_session=True)
with open(sys.argv[1].removeprefix("--out="), "w") as result:
    print([os.getpid(), int(orphan)], file=result)
time.sleep(600)
"""
THEIR_TESTS = {
    "test_a.py": "import os\ndef test_kills(): os._exit(9)",
    "test_b.py": "import not_installed",
    "test_weights.py": "import pytest\ndef test_ok(): pass\ndef test_bad(): 1 / 0\ndef test_no(): pytest.skip()",
}


def test_a_stage_that_fails_or_overruns_loses_nothing_else_and_leaves_no_process(tmp_path):
    stages = [60, WRITES, 60, "raise SystemExit('no luck')", 2, HANGS, 60, WRITES]
    out = run("-c", RUNNER, tmp_path, *stages, fresh=True).stdout
    assert out.endswith("['s1', 's2']\n")
    assert sorted(file.name for file in tmp_path.glob("*.json")) == ["s0.json", "s2.json", "s3.json"]
    assert not any(map(psutil.pid_exists, json.loads((tmp_path / "s2.json").read_text())))
    for text in (out, (tmp_path / "gpu-check.log").read_text()):
        assert "no luck\n== s1: FAILED with status 1" in text and "== s2: OVERRAN" in text


def test_a_runner_that_is_stopped_ends_its_stage(tmp_path):
    os.mkfifo(tmp_path / "s0.json")
    with start("-c", RUNNER, tmp_path, 600, HANGS, fresh=True, stderr=subprocess.DEVNULL) as runner:
        pids = json.loads((tmp_path / "s0.json").read_text())
        runner.send_signal(signal.SIGTERM)
    assert not any(map(psutil.pid_exists, pids))


def test_the_stages_fit_three_commands_of_ten_minutes():
    groups = [
        ["weights", "load", "race", "move"],
        ["tests"],
        ["verify", "sharded", "sanitizer"],
        ["findings"],
    ]
    assert [name for group in groups for name in group] == list(STAGES)
    for group in groups:
        assert sum(STAGES[name].seconds + GRACE_SECONDS for name in group) <= 580


def test_a_rehearsed_stage_is_recorded_as_simulated(tmp_path):
    assert "Passed on the simulator" in run(*GPU_CHECK, "race", "--rehearse", "--out", tmp_path).stdout
    assert sorted(file.name for file in tmp_path.iterdir()) == ["gpu-check.log", "race.json"]
    record = json.loads((tmp_path / "race.json").read_text())
    assert record["machine"]["accelerator"] == "simulated"
    assert [row["wrong"] for row in record["rows"]] == [50, 0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("gpu_check race --rehearse", "no record of hardware"),
        ("gpu_check race --rehearse --out tests/../data/hardware/new", "no record of hardware"),
        ("gpu_check race", "no real CUDA GPU"),
        ("race --width 8 --out data/hardware/new.json", "this run was simulated"),
    ],
)
def test_the_simulator_is_never_recorded_as_hardware(arguments, message):
    program = f"""
import runpy, sys, devsafe.sim
devsafe.sim.install()
sys.argv = {arguments.split()}
runpy.run_module("benchmarks." + sys.argv[0], run_name="__main__")
"""
    with start("-c", program, cwd=ROOT, stderr=subprocess.PIPE, text=True) as process:
        assert message in process.stderr.read()
    assert process.returncode and not list((ROOT / "data" / "hardware").glob("new*"))


def test_an_unknown_stage_is_refused():
    assert "Choose from weights, load" in run(*GPU_CHECK, "wieghts", status=2).stderr


def test_a_test_run_that_dies_keeps_the_outcomes_so_far(tmp_path):
    for name, source in THEIR_TESTS.items():
        (tmp_path / name).write_text(source)
    options = ["-p", "benchmarks.outcomes", "--continue-on-collection-errors", "--out=tests.json"]
    done = run("-u", "-m", "pytest", *options, cwd=tmp_path, status=9)
    assert "ZeroDivisionError" in done.stdout and "not_installed" in done.stdout
    assert json.loads((tmp_path / "tests.json").read_text())["rows"] == [
        {"file": "test_b", "error": [""]},
        {"file": "test_weights", "passed": ["test_ok"], "failure": ["test_bad"], "skipped": ["test_no"]},
        {"file": "test_a", "not_run": ["test_kills"]},
    ]
