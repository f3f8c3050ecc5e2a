"""The cell after each notebook's parameters refuses a bad value."""

import re

import pytest

from casebook.kernel import SetupError
from tests.notebooks.cells import NUMBERS, has_tag, read

NEVER_RIGHT = [None, -1, float("nan"), float("inf"), "latest?", [None], {"a": 1}]
WRONG = {
    "01": [
        "rounds = 0",
        "rounds = 2.5",
        "workers = True",
        "release = 'latest'",
        "release = 0.14",
        "release = '0.1'",
    ],
    "02": [
        "sender_mask = '4'",
        "receiver_mask = '1,1'",
        "sender_mask = ''",
        "sender_masks = '3'",
        "receiver_masks = []",
    ],
    "03": [
        "samples = 1",
        "rounds = 0",
        "device = 1",
        "device = 'cuda:16'",
        "batch_sizes = 16",
        "batch_sizes = [0]",
    ],
    "04": [
        "seeds = []",
        "seeds = [1, 1]",
        "steps = 1",
        "late_shares = [2]",
        "verl_release = '99.0'",
        "hardware = 'no'",
    ],
    "05": ["layers = 0", "card_mib = 7", "card_mib = '20MiB'"],
    "06": ["steps = 0", "lr = '1e-4'", "late = 1.5", "model = '/no/such/folder'"],
    "07": ["releases = {'verl': '0.9.0'}", "releases['verl'] = 'latest'", "rounds = '20'", "seed = 2**64"],
    "08": ["release = '0.8'", "steps = 0", "late = 2"],
}
RIGHT = {
    "01": "platform, release, hardware, workers = 'mac', '0.14.0', True, 2",
    "02": "sglang_release, receiver_mask, sender_masks = '0.4.4.post3', 1, ('3,2,1,0',)",
    "03": "path, device, samples, batch_sizes = 'native', 'cuda:2', 2, [1]",
    "04": "backend, verl_release, seeds, late_shares = 'cuda', '0.6.0', range(3), []",
    "05": "layers, card_mib = 2, 10",
    "06": "late, lr, peer_access = 0, 1e-4, True",
    "07": "late, rounds = 1, 5",
    "08": "release, late = '0.9.0', 0",
}


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def first_cells(number):
    parameters, check, *_ = read(number)
    assert has_tag(parameters, "parameters")
    return parameters.source, check.source


@pytest.mark.parametrize("number", NUMBERS[1:])
def test_every_parameter_is_checked_and_a_bad_one_is_named(number):
    parameters, check = first_cells(number)
    exec(f"{parameters}\n{check}", {})
    exec(f"{parameters}\n{RIGHT[number]}\n{check}", {})

    names = re.findall(r"^(\w+) = ", parameters, re.MULTILINE)
    for name in names:
        for value in NEVER_RIGHT:
            values = {}
            exec(parameters, values)
            with pytest.raises(SetupError, match=f"^{name} is .*Set it to .*$"):
                exec(check, values | {name: value})
    for line in WRONG[number]:
        with pytest.raises(SetupError, match=f"^{re.escape(line.partition(' = ')[0])} is .*Set it to .*$"):
            exec(f"{parameters}\n{line}\n{check}", {})
