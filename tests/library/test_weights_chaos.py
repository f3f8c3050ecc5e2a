from tests.library.chaos import chaos
from tests.library.weights import posix


@posix
def test_random_kills_and_stops(shm_folder):
    result = chaos(versions=300, faults=16, seed=0, folder=shm_folder)
    assert {"kill publisher", "stop publisher", "kill subscriber", "stop subscriber"} <= result.keys()
