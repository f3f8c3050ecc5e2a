"""The scripts in examples/, each on a simulated machine that has the bugs, and under the sanitizer."""

import re
import sys

import pytest

from tests.processes import LOOPBACK, ROOT, TORCHRUN, run

EXAMPLES = ROOT / "examples"

# The script's own entry point joins the user's cluster, so its main() is called inside a local one.
ON_LOCAL_RAY = """
from tests.ray_nodes import ray_job
from examples import ray_worker

with ray_job(env={"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}):
    ray_worker.main()
"""


def checked(machine, *command, env=None):
    """The command's output. A failed assertion or a finding of the sanitizer fails the test."""
    return run(
        "-m", "devsafe", "check", "--late=1", *machine.split(), "--", sys.executable, *command, env=env
    ).stdout


def test_the_asynchronous_job_resumes_from_an_older_checkpoint_and_its_worker_follows():
    output = checked("--devices 3", EXAMPLES / "fsdp_rollout.py", env=LOOPBACK)
    rows = re.findall(r"Run (\w+), step (\d): version (\d)", output)
    assert [int(step) for _, step, _ in rows] == [1, 2, 3, 4, 5, 4, 5, 6, 7]
    assert [run for run, _, _ in rows] == [rows[0][0]] * 5 + [rows[-1][0]] * 4 and rows[0][0] != rows[-1][0]
    assert {int(step) - int(version) for _, step, version in rows} == {0, 1}
    assert "One rollout process followed 2 runs to step 7, and every fingerprint agreed." in output


def test_the_manuals_recipe_for_fsdp1_is_the_tested_one():
    recipe = re.findall(r"```py\n(.*?)```", (ROOT / "docs/how-to/fsdp.md").read_text(), re.DOTALL)[-1]
    tested = (ROOT / "tests/sim/weights/test_bus.py").read_text()
    assert "full_state" in recipe
    assert [line for line in map(str.strip, recipe.splitlines()) if line not in tested] == ["..."]


def test_the_torchrl_collector_where_ipc_gives_zeros():
    output = checked("--platform wsl2", EXAMPLES / "torchrl_collector.py")
    assert "2 workers followed 3 versions of the policy on cuda:0." in output


def test_the_ray_worker_when_it_sees_every_card(shared_ray):
    assert "2 workers on 2 GPUs match the CPU" in checked("--devices 2", "-c", ON_LOCAL_RAY, env=shared_ray)


def test_the_torchrun_script_on_two_cards():
    output = checked("--devices 2", *TORCHRUN, EXAMPLES / "torchrun_script.py", env=LOOPBACK)
    for rank in range(2):
        assert f"Rank {rank} on cuda:{rank} has the CPU's gradients." in output


@pytest.mark.parametrize(
    ("page", "script"),
    [
        ("pick-a-gpu.md", "torchrun_script.py"),
        ("pick-a-gpu.md", "ray_worker.py"),
        ("torchrl.md", "torchrl_collector.py"),
    ],
)
def test_the_manual_quotes_the_scripts(page, script):
    after_link = (ROOT / "docs/how-to" / page).read_text().split(f"(../../examples/{script})")[1]
    source = (EXAMPLES / script).read_text()
    for line in map(str.strip, block(after_link, "py").splitlines()):
        assert line == "..." or line in source, f"{script} no longer has: {line}"


def block(page, language):
    return re.search(rf"```{language}\n(.*?)```", page, re.DOTALL)[1]


def assert_shows(page, report):
    """The page's first text block is a command, and then lines of its report. torch's line numbers may differ."""
    shown = [line for line in block(page, "text").splitlines()[1:] if line != "..."]
    assert shown
    for line in shown:
        assert re.sub(r"(torch/\S+):\d+", r"\1", line) in report


def test_the_readme_shows_the_real_symptom_and_finding():
    page = (ROOT / "README.md").read_text()
    assert block(page, "py") == (EXAMPLES / "offload_bug.py").read_text()
    checker, _, launch = block(page, "text").splitlines()[0].removeprefix("$ ").partition(" -- ")
    script = launch.removeprefix("torchrun --nproc-per-node 2 ")
    result = run(
        "-m", *checker.split(), "--", sys.executable, *TORCHRUN, script, env=LOOPBACK, cwd=ROOT, status=1
    )
    assert "[[0.0]]" in result.stdout and "`[[0.0]]`" in page
    assert_shows(page, result.stderr)


def test_the_manual_shows_the_real_finding(tmp_path):
    page = (ROOT / "docs/how-to/find-a-bug.md").read_text()
    (tmp_path / "train.py").write_text(block(page, "py"))
    command = ["check", "--devices=2", "--", sys.executable, "train.py"]
    assert_shows(page, run("-m", "devsafe", *command, cwd=tmp_path, status=1).stderr)
