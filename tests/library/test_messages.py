"""The messages in tests/messages/wording.txt that need no GPU."""

import pytest

from tests.messages import table

CASES = [case for case in table.cases() if not case.needs_gpus]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.source.splitlines()[-1][:60])
def test_the_wording(case):
    said = table.provoke(case)
    assert case.fits(said), f"{case.prompt}{case.message}It now says:\n{said}\n{table.__doc__}"
