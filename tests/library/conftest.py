import pytest


@pytest.fixture
def shm_folder(tmp_path, monkeypatch):
    """A shared-memory folder that only this test uses."""
    folder = tmp_path / "shm"
    folder.mkdir()
    monkeypatch.setenv("DEVSAFE_SHM_DIR", str(folder))
    return folder
