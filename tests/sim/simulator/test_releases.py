"""On a torch outside its range the simulator says so, in one sentence."""

import sys

import pytest

from tests.processes import run


@pytest.fixture(params=["2.8.0+cu128", "2.17.0.dev20270101", "3.0.0"])
def other_torch(request, tmp_path):
    """A package with only a version, since nothing more may be touched before the refusal."""
    (tmp_path / "torch.py").write_text(f"__version__ = {request.param!r}")
    return request.param, {"PYTHONPATH": str(tmp_path)}


@pytest.mark.parametrize(
    "command",
    [
        ["-m", "devsafe", "sim", "--", sys.executable, "-c", "import torch"],
        ["-m", "devsafe.sim.build"],
        ["-c", "import devsafe.sim; devsafe.sim.install()"],
    ],
    ids=["command", "build", "install"],
)
def test_the_range_is_named(other_torch, command):
    version, env = other_torch
    lines = run(*command, env=env, status=1, fresh=True).stderr.splitlines()
    assert f"runs on torch 2.9 to 2.16 and this is {version}" in lines[-1]
    assert len(lines) == 1 or command[0] == "-c"
