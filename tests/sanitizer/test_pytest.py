"""`pytest --devsafe-check`."""

import sys
import textwrap

import pytest

from tests.processes import run

TESTS = """
    import unittest, pytest, torch

    def download():
        return torch.ones(2, device="cuda").to("cpu", non_blocking=True)

    download().tolist()

    @pytest.mark.xfail(strict=True)
    def test_known_race():
        download().max()

    @pytest.fixture
    def racy():
        download().mean()

    @pytest.mark.parametrize("again", [False, True])
    def test_race(again):
        download().sum()

    def test_fixture(racy):
        pass

    @pytest.mark.xfail(raises=KeyError)
    def test_expects_another_error():
        download().max()

    @pytest.mark.xfail(strict=True)
    def test_mended_race():
        torch.ones(2, device="cuda").cpu().max()

    def test_skips_after_a_race():
        download().max()
        pytest.skip()

    class TestOldStyle(unittest.TestCase):
        def test_race(self):
            download().max()

    def test_clean():
        host = download()
        torch.ones(2, device="cuda").__dlpack__()
        torch.cuda.synchronize()
        assert host.sum() == 2

    def test_ignored():
        download().min()
"""


def run_pytest(folder, *options, status=1):
    return run(
        "-m", "pytest", "-rA", "--devsafe-sim=cuda:1", "--devsafe-check", *options, status=status, cwd=folder
    )


@pytest.mark.parametrize("options", [[], ["-n", "1"]], ids=["alone", "xdist"])
def test_a_finding_fails_the_test_that_caused_it(tmp_path, options):
    (tmp_path / "test_user.py").write_text(textwrap.dedent(TESTS))
    (tmp_path / "pyproject.toml").write_text('[tool.devsafe]\nignore = ["unwaited-read:test_user.py:47"]')
    output = run_pytest(tmp_path, *options).stdout
    assert (
        "6 failed, 2 passed, 1 xfailed, 1 error" in output and "XFAIL test_user.py::test_known_race" in output
    )
    assert "read: test_user.py:19" in output and "ERROR test_user.py::test_fixture" in output
    assert "read: test_user.py:7" in output.partition("outside any test")[2]
    assert "test_user.py:42" in output.partition("could not check")[2]
    assert "nothing to check" not in output


def test_a_baseline_that_the_command_wrote_holds_under_pytest(tmp_path):
    (tmp_path / "test_user.py").write_text(textwrap.dedent(TESTS))
    (tmp_path / "pyproject.toml").write_text('[tool.devsafe]\nbaseline = "known.json"')
    assert "--write-baseline" in run_pytest(tmp_path, status=4).stderr
    chosen = ["-k", "(test_race or test_fixture) and not OldStyle"]
    command = ["--write-baseline", "known.json", "--", sys.executable, "-m", "pytest", *chosen]
    run("-m", "devsafe", "check", "--devices", "1", *command, cwd=tmp_path)
    assert "3 passed" in run_pytest(tmp_path, *chosen, status=0).stdout
