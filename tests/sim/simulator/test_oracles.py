import pytest

from tests.processes import run_script


@pytest.mark.parametrize("name", ["a_sync_equals_load_state_dict", "share_equals_pickle", "move_equals_to"])
def test_on_random_trees_with_offloads_and_aliases(tmp_path, name):
    run_script(
        tmp_path, f"from tests.sim.simulator import oracles; oracles.check({name!r})", sim="", cwd=tmp_path
    )
