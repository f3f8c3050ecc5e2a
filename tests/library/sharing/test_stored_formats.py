"""What users have stored keeps opening. A pickle names private functions, so those must stay where they are."""

import pickle
from pathlib import Path

import torch


def test_a_parcel_of_format_1():
    batch = pickle.loads(Path(__file__).with_name("parcel_format_1.pickle").read_bytes()).open()
    weight = torch.arange(6.0).view(2, 3)
    assert batch.pop("note") == ("a", 1) and batch.pop("tied") is batch["w"] and batch["p"].requires_grad
    expected = {
        "w": weight,
        "t": weight.t().bfloat16(),
        "p": torch.ones(2),
        "sparse": torch.eye(2).to_sparse(),
    }
    torch.testing.assert_close(batch, expected)
