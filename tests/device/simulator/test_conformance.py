"""Each behaviour that the simulator models, stated in devsafe/_tools/verify/topics so that a card can contradict it."""

import pytest

from devsafe._tools.verify.checks import all_checks
from devsafe._tools.verify.rig import Rig

# The checks of other backends and platforms run on those, in tests/sim/commands/test_verify.py.
CASES = [
    pytest.param(check, case, id="-".join(filter(None, (check.topic, check.name, case))))
    for check in all_checks()
    for case in check.cases
    if check.obstacle(Rig("cuda", Rig.find().platform, check.cards)) is None
]


@pytest.mark.parametrize(("check", "case"), CASES)
def test_the_machine_agrees(check, case):
    rig = Rig.find()
    if obstacle := check.obstacle(rig):
        pytest.skip(obstacle)
    check.run(rig, case)
