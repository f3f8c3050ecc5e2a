"""Tests in this folder run unchanged on the simulator (`make test`) and on a real GPU (`make gpu-check`)."""

import pytest
import torch

from fork_server import serving


@pytest.fixture(autouse=True, scope="package")
def _served():
    """On the simulator, the programs that devsafe and multiprocessing start are forks too."""
    with serving():
        yield


@pytest.fixture(autouse=True)
def _cuda():
    if not torch.cuda.is_available():
        pytest.fail("No CUDA device. Run on a machine with one, or pass --devsafe-sim=cuda:4.")
    yield
    torch.cuda.set_device(0)


@pytest.fixture
def two_cards():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs a second GPU")


@pytest.fixture
def stall():
    """stall(device) keeps that GPU's current stream busy for about 0.1 s, so that a copy race is lost."""

    def stall(device=None):
        with torch.cuda.device(device):
            torch.cuda._sleep(200_000_000)

    return stall
