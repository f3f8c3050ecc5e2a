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
    output = run("-m", "pytest", cwd=tmp_path, fresh=True).stdout
    assert "1 passed" in output and "devsafe-" in output


def test_the_memory_and_the_platform(tmp_path):
    source = """if True:
    import platform, torch

    def test_machine():
        assert torch.cuda.mem_get_info()[1] == 2 << 30 and "WSL2" in platform.release()
    """
    (tmp_path / "test_machine.py").write_text(source)
    options = ["--devsafe-sim=cuda", "--devsafe-memory=2GiB", "--devsafe-platform=wsl2"]
    output = run("-m", "pytest", *options, cwd=tmp_path).stdout
    assert "1 passed" in output and "simulated (cuda, 2GiB, wsl2)" in output


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ("--devsafe-sim=tpu", "cuda, npu, mps"),
        ("--devsafe-sim=cuda:x", "such as cuda:2"),
        ("--devsafe-sim=cuda --devsafe-memory=big", 'such as "16GiB"'),
        ("--devsafe-sim=cuda --devsafe-platform=mac", "linux, wsl2, container"),
        ("--devsafe-memory=1GiB", "Add --devsafe-sim"),
    ],
)
def test_a_bad_option_names_the_remedy(project, options, remedy):
    assert remedy in run("-m", "pytest", *options.split(), cwd=project, status=4).stderr
