import multiprocessing.forkserver
import sys

import pytest
import torch


@pytest.fixture
def shm_folder(tmp_path, monkeypatch):
    """A shared-memory folder that only this test uses."""
    if sys.platform != "win32":
        multiprocessing.forkserver.ensure_running()  # Started later, it would give this folder to every test.
    folder = tmp_path / "shm"
    folder.mkdir()
    monkeypatch.setenv("DEVSAFE_SHM_DIR", str(folder))
    return folder


@pytest.fixture
def usable_default_device():
    if torch.backends.mps.is_available():
        try:
            torch.ones(1, device="mps")
        except RuntimeError:
            pytest.skip("GitHub's Macs report a GPU that they cannot use")
