"""The sanitizer changes no result, and leaves nothing behind."""

import copy
import io
import os
import pickle
import subprocess
import sys
import threading
import warnings

import pytest
import torch

from devsafe.sanitizer import sanitize
from tests.processes import run_script


def train():
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Linear(8, 8), torch.nn.LayerNorm(8), torch.nn.Dropout(), torch.nn.GELU()
    )
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    for _ in range(3):
        model(torch.randn(4, 8)).square().mean().backward()
        optimizer.step()
    with torch.inference_mode():
        return copy.deepcopy(model)(torch.randn(2, 2, 8)).reshape(-1).to(torch.float64).tolist()


def unusual_tensors():
    sparse = torch.eye(3).to_sparse()
    nested = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])
    jagged = torch.nested.nested_tensor([torch.ones(2, 2), torch.ones(3, 2)], layout=torch.jagged)
    torch.save([sparse, torch.empty(2, device="meta")], file := io.BytesIO())
    return [
        repr(torch.sparse.mm(sparse, torch.ones(3, 1))),
        repr(torch.load(io.BytesIO(file.getvalue()))),
        (nested * 2).to(torch.float64).unbind()[1].tolist(),
        (jagged * 2).values().tolist(),
        torch.func.vmap(torch.func.grad(torch.sin))(torch.ones(2)).tolist(),
        (torch.tensor([1j]).conj() * 2).tolist(),
        pickle.loads(pickle.dumps(torch.nn.Parameter(torch.ones(2)))).tolist(),
        [10, 20][torch.tensor(1)],
    ]


def unusual_tensors_in_inference_mode():
    with torch.inference_mode():
        nested = torch.nested.nested_tensor([torch.ones(2, 2), torch.ones(3, 2)])
        return torch.nn.functional.linear(nested, torch.eye(2)).reshape(2, -1, 1, 2).unbind()[1].tolist()


def compiled():
    return torch.compile(lambda x: x.sin() + 1, backend="eager", fullgraph=True)(torch.ones(2)).tolist()


class Plain(torch.Tensor):
    pass


class Tagged(torch.Tensor):
    def __new__(cls, data, *, tag):
        tensor = super().__new__(cls, data)
        tensor.tag = tag
        return tensor


def subclasses():
    made = [Plain(torch.ones(2)), Plain([1.0, 2.0]), Tagged(torch.ones(2), tag="a")]
    return [(type(tensor), type(tensor * 2), tensor.tolist(), vars(tensor)) for tensor in made]


@pytest.mark.parametrize(
    "program", [train, unusual_tensors, unusual_tensors_in_inference_mode, compiled, subclasses]
)
def test_results_are_the_same(program):
    with warnings.catch_warnings(action="ignore"):
        with sanitize():
            checked = program()
        assert checked == program()


def test_torch_is_as_it_was_afterwards():
    owners = (
        torch.Tensor,
        torch.Event,
        torch.Stream,
        torch.UntypedStorage,
        torch.accelerator,
        threading.Thread,
    )
    before = [dict(vars(owner)) for owner in owners]
    with pytest.raises(KeyError), sanitize():
        assert [dict(vars(owner)) for owner in owners] != before
        raise KeyError
    assert [dict(vars(owner)) for owner in owners] == before
    assert torch._C._len_torch_dispatch_stack() == 0
    assert "sanitizer" not in os.environ.get("DEVSAFE_ON_TORCH_IMPORT", "")


@pytest.mark.parametrize("path", [None, "", os.pathsep.join(["first", "", "last"])])
def test_the_environment_is_as_it_was_afterwards(monkeypatch, path):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    if path is not None:
        monkeypatch.setenv("PYTHONPATH", path)
    before = dict(os.environ)
    with pytest.raises(KeyError), sanitize():
        outer = dict(os.environ)
        assert outer["PYTHONPATH"] != path
        with sanitize():
            assert os.environ != outer
        assert os.environ == outer
        raise KeyError
    assert os.environ == before


def test_a_path_that_the_block_adds_is_kept(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "old")
    before = dict(os.environ)
    with sanitize():
        os.environ["PYTHONPATH"] += os.pathsep + "new"
    assert os.environ == {**before, "PYTHONPATH": f"old{os.pathsep}new"}


def test_a_simulator_installed_in_the_block_still_reaches_children(tmp_path):
    program = """
        import subprocess, sys, devsafe

        with devsafe.sanitizer.sanitize():
            devsafe.sim.install(devices=3)
        subprocess.run([sys.executable, "-c", "import torch; print(torch.cuda.device_count())"])
    """
    assert run_script(tmp_path, program).stdout == "3\n"


@pytest.mark.parametrize(
    ("options", "env", "is_listed"),
    [(["-u"], None, False), (["-u", "-I"], None, True), ([], {"PYTHONPATH": "."}, True)],
)
def test_a_python_that_the_check_cannot_follow_is_listed(options, env, is_listed):
    with sanitize() as report:
        subprocess.run(
            [sys.executable, *options, "-c", "pass", "-E"], env=env and {**os.environ, **env}, check=True
        )
    assert len(report.unseen) == is_listed


def test_a_thread_may_outlive_the_block():
    go, results = threading.Event(), []
    thread = threading.Thread(target=lambda: go.wait() and results.append(torch.ones(2).sum().item()))
    with sanitize():
        thread.start()
    go.set()
    thread.join()
    assert results == [2]
