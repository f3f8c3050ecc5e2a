import pytest

from tests.processes import run

PROJECT = """
import pytest, torch

@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_the_last_card():
    assert torch.ones(2, device="cuda:2").sum().item() == 2
"""


@pytest.fixture
def project(tmp_path):
    (tmp_path / "test_gpu.py").write_text(PROJECT)
    return tmp_path


def test_skipped_gpu_tests_run_on_the_simulator(project):
    (project / "conftest.py").write_text("import torch\nassert torch.cuda.device_count() == 3")
    output = run("-m", "pytest", "--devsafe-sim=cuda:3", cwd=project).stdout
    assert "1 passed" in output and "simulated" in output


def test_unasked_the_plugin_does_not_even_import_torch(tmp_path):
    (tmp_path / "test_plain.py").write_text("import sys\ndef test_clean(): assert 'torch' not in sys.modules")
    output = run("-m", "pytest", cwd=tmp_path).stdout
    assert "1 passed" in output and "devsafe-" in output


@pytest.mark.parametrize(("option", "remedy"), [("tpu", "cuda, npu, mps"), ("cuda:x", "such as cuda:2")])
def test_a_bad_option_names_the_remedy(project, option, remedy):
    assert remedy in run("-m", "pytest", f"--devsafe-sim={option}", cwd=project, status=4).stderr
