import pytest

from tests.notebooks import kernels


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("notebook")


@pytest.fixture(scope="module")
def kernel(home):
    """One for a whole file, started as on a shared machine: with masks that hide every GPU."""
    with kernels.kernel(home, CUDA_VISIBLE_DEVICES="-1", ASCEND_RT_VISIBLE_DEVICES="") as started:
        yield started
