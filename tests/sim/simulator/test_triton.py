"""Triton is optional, so its tests run in a process of their own, with a release on its path."""

import pytest

from tests.processes import ROOT, run, run_script
from tests.stacks.running import TRITON, with_releases

pytestmark = pytest.mark.xdist_group("triton")  # one download


def test_kernels_run_with_no_variable_set():
    command = ["-m", "pytest", "-q", "--devsafe-sim=cuda:2", "tests/sim/simulator/triton_kernels.py"]
    run(*command, env=with_releases(TRITON), cwd=ROOT, fresh=True)


def test_tritons_own_variable_still_allows_host_tensors(tmp_path):
    program = """
        import torch, triton, triton.language as tl

        @triton.autotune([triton.Config({"COUNT": 4})], key=[])
        @triton.jit
        def double(values, COUNT: tl.constexpr):
            at = tl.arange(0, COUNT)
            tl.store(values + at, tl.load(values + at) * 2)

        for device in ("cuda", "cpu"):
            values = torch.ones(4, device=device)
            double[(1,)](values)
            assert values.tolist() == [2] * 4
    """
    run_script(tmp_path, program, sim="", env={**with_releases(TRITON), "TRITON_INTERPRET": "1"})
