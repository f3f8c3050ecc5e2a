"""What can be tried of the GitHub workflows without GitHub."""

import re
import shlex
import subprocess

import yaml

from tests.processes import ROOT, run

THEIR_TESTS = """
import pytest, torch

pytestmark = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")

def test_sound():
    assert torch.ones(2, device="cuda:1").sum().item() == 2

def test_reads_too_early():
    torch.ones(2, device="cuda:1").to("cpu", non_blocking=True).tolist()
"""


def commands(path):
    jobs = yaml.safe_load((ROOT / path).read_text())["jobs"].values()
    return [step["run"] for job in jobs for step in job["steps"] if "run" in step]


def test_the_copyable_workflow_runs_another_projects_gpu_tests(tmp_path):
    (tmp_path / "test_theirs.py").write_text(THEIR_TESTS)
    out = run("-m", *shlex.split(commands("examples/gpu_tests.yml")[-1]), cwd=tmp_path, status=1).stdout
    assert "unwaited-read" in out and "1 failed, 1 passed" in out


def test_our_workflow_names_targets_that_exist():
    makes = [command for command in commands(".github/workflows/ci.yml") if command.startswith("make ")]
    assert makes
    for command in makes:
        arguments = shlex.split(re.sub(r"\$\{\{.*\}\}", "2.9.1", command))
        subprocess.run([*arguments, "--dry-run"], cwd=ROOT, check=True, capture_output=True)
