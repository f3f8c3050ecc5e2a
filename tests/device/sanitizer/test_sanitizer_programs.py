"""Ordinary, correct programs raise no alarm. Each runs inside sanitize(), which raises on a finding."""

import copy
import io

import pytest
import torch
import torch.utils.checkpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import devsafe
from devsafe.sanitizer import sanitize


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 1)).cuda()


@pytest.mark.parametrize("flavour", [{"fused": True}, {"foreach": True}, {"foreach": False}], ids=str)
def test_mixed_precision_training_and_checkpoints(flavour):
    with sanitize():
        model, inputs, losses = network(), torch.randn(32, 8), []
        optimizer, scaler = (
            torch.optim.AdamW(model.parameters(), 0.01, **flavour),
            torch.amp.GradScaler(init_scale=8),
        )
        for _ in range(5):
            with torch.autocast("cuda"):
                loss = model(inputs.pin_memory().cuda(non_blocking=True)).float().square().mean()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            losses.append(loss.item())
        torch.save([copy.deepcopy(model).state_dict(), optimizer.state_dict()], file := io.BytesIO())
        for target, state in zip((model, optimizer), torch.load(io.BytesIO(file.getvalue())), strict=True):
            target.load_state_dict(state)
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_with_pinned_memory_and_a_prefetching_stream(workers):
    with sanitize() as report:
        data = TensorDataset(torch.arange(32.0))
        side, total = torch.cuda.Stream(), torch.zeros((), device="cuda")
        for (batch,) in DataLoader(data, batch_size=4, pin_memory=True, num_workers=workers):
            with torch.cuda.stream(side):
                batch = batch.cuda(non_blocking=True)
            torch.cuda.current_stream().wait_stream(side)
            batch.record_stream(torch.cuda.current_stream())
            total += batch.sum()
        assert total == 496
    assert report.processes == 1 + workers


def test_offloading_and_recomputing_activations():
    with sanitize():
        model, inputs = network(), torch.randn(4, 8, device="cuda")
        with torch.autograd.graph.save_on_cpu(pin_memory=True):
            hidden = model[0](inputs)
        torch.utils.checkpoint.checkpoint(model[1:], hidden, use_reentrant=False).sum().backward()
        assert model[0].weight.grad.isfinite().all()


def test_the_library_moves_and_shares():
    batch = {"tokens": [torch.arange(size) for size in range(1, 40)], "reward": torch.ones(3)}
    with sanitize():
        there = devsafe.move_async(batch, "cuda").wait()
        there["reward"] += 1
        back = devsafe.move(there, "cpu")
        assert back["reward"].tolist() == devsafe.share(there).open()["reward"].tolist() == [2, 2, 2]
