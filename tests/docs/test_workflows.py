"""What can be tried of the GitHub workflows without GitHub."""

import json
import re
import shlex
import subprocess
import sys

import pytest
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
    command = commands("examples/gpu_tests.yml")[-1].replace("-- pytest", f"-- {sys.executable} -m pytest")
    assert "2 passed" in run("-m", *shlex.split(command), cwd=tmp_path, status=1).stdout
    upload = yaml.safe_load((ROOT / "examples/gpu_tests.yml").read_text())["jobs"]["simulated"]["steps"][-1]
    (result,) = json.loads((tmp_path / upload["with"]["sarif_file"]).read_text())["runs"][0]["results"]
    assert result["ruleId"] == "unwaited-read"


@pytest.mark.parametrize("workflow", ["ci.yml", "pages.yml"])
def test_our_workflows_name_targets_that_exist(workflow):
    makes = [command for command in commands(f".github/workflows/{workflow}") if command.startswith("make ")]
    assert makes
    for command in makes:
        arguments = shlex.split(re.sub(r"\$\{\{.*\}\}", "2.9.1", command))
        subprocess.run([*arguments, "--dry-run"], cwd=ROOT, check=True, capture_output=True)


def test_no_job_that_runs_our_code_may_write():
    for path in ROOT.glob(".github/workflows/*.yml"):
        workflow = yaml.safe_load(path.read_text())
        for name, job in workflow["jobs"].items():
            if any("run" in step for step in job["steps"]):
                assert job.get("permissions", workflow["permissions"]) == {"contents": "read"}, name
