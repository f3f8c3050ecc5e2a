"""Objects whose own code runs on a card after `move`, or in place of it."""

import os

import pytest
import torch

from devsafe import DevsafeError, check_device, move


def test_the_advice_for_an_optimizer_works():
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    for device in ("cuda", "cpu", "cuda"):
        with pytest.raises(DevsafeError, match=r"model.to\(device\).*load_state_dict"):
            move(optimizer, device)
        model.to(device)
        optimizer.load_state_dict(optimizer.state_dict())
        before = model.weight.detach().clone()
        model(torch.ones(2, device=device)).backward()
        optimizer.step()
        assert not model.weight.equal(before)
        check_device(optimizer, device, skip="step")


def test_own_to_cannot_cast_a_model_that_is_already_there():
    class Scorer:
        def __init__(self):
            self.model, self.baseline = torch.nn.Linear(4, 1).cuda(), torch.zeros(1)

        def to(self, device):
            self.model.to(device, torch.bfloat16)

    scorer = Scorer()
    with pytest.raises(DevsafeError, match=r'model is a Linear.*skip="model"'):
        move(scorer, "cuda")
    assert move(scorer, "cuda", skip="model").baseline.is_cuda
    assert scorer.model.weight.dtype == torch.float32


def test_a_torchrl_spec_draws_on_its_new_device():
    if "DEVSAFE_SIM" not in os.environ:
        pytest.importorskip("torchrl", reason="a machine with a card need not have it")
    from torchrl import data as specs

    spec = specs.Composite(action=specs.Bounded(0, 1, (2,)), device="cpu")
    moved = move(spec, "cuda")
    assert moved["action"].rand().is_cuda
    assert spec["action"].rand().is_cpu
