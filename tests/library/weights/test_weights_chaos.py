import sys

import pytest

from tests.library.weights.chaos import chaos, sharded_chaos
from tests.library.weights.peers import posix


@posix
def test_random_kills_and_stops(shm_folder):
    result = chaos(versions=300, faults=16, seed=0, folder=shm_folder)
    assert {"kill publisher", "stop publisher", "kill subscriber", "stop subscriber"} <= result.keys()


@pytest.mark.skipif(sys.platform != "linux", reason="several ranks are tested on Linux")
def test_a_killed_rank_on_one_node_and_on_two(shm_folder):
    assert sharded_chaos(kills=2, seed=0, folder=shm_folder)["ranks killed"] == 2
