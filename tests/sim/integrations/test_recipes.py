"""The scripts in examples/, each on a simulated machine that has the bugs, and under the sanitizer."""

import re
import sys

from tests.processes import LOOPBACK, ROOT, TORCHRUN, run

EXAMPLES = ROOT / "examples"

# The script's own entry point joins the user's cluster, so its main() is called inside a local one.
ON_LOCAL_RAY = """
from casebook.local_ray import join_ray
from examples import ray_worker

with join_ray(env={"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}):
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
    recipe = re.findall(r"```text\n(.*?)```", (ROOT / "docs/how-to/fsdp.md").read_text(), re.DOTALL)[-1]
    tested = (ROOT / "tests/sim/weights/test_bus.py").read_text()
    assert "full_state" in recipe
    assert [line for line in map(str.strip, recipe.splitlines()) if line not in tested] == ["..."]


def test_the_torchrl_collector_where_ipc_gives_zeros():
    output = checked("--platform wsl2", EXAMPLES / "torchrl_collector.py")
    assert "2 workers followed 3 versions of the policy on cuda:0." in output


def test_the_ray_worker_when_it_sees_every_card(shared_ray):
    assert "2 workers on 2 cards match the CPU" in checked("--devices 2", "-c", ON_LOCAL_RAY, env=shared_ray)


def test_the_torchrun_script_on_two_cards():
    output = checked("--devices 2", *TORCHRUN, EXAMPLES / "torchrun_script.py", env=LOOPBACK)
    for rank in range(2):
        assert f"Rank {rank} on cuda:{rank} has the CPU's gradients." in output


def test_the_manual_quotes_the_scripts():
    page = (ROOT / "docs/how-to/torchrl.md").read_text()
    recipes = re.findall(r"\(\.\./\.\./examples/(\w+\.py)\).*?```text\n(.*?)```", page, re.DOTALL)
    assert len(recipes) == 4
    for script, excerpt in recipes:
        source = (EXAMPLES / script).read_text()
        for line in map(str.strip, excerpt.splitlines()):
            assert line == "..." or line in source, f"{script} no longer has: {line}"
