"""Ordinary GPU programs, written with no thought of devsafe."""

import copy
import io
import pickle
import threading

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset


@pytest.fixture
def card():
    return torch.device("cuda", torch.cuda.device_count() - 1)


@pytest.fixture(autouse=True)
def _full_precision(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))


def train(device, optimizer, **options):
    model, x = mlp().to(device), torch.randn(32, 8).to(device)
    step = optimizer(model.parameters(), lr=0.01, **options)
    for _ in range(10):
        step.zero_grad()
        (model(x) - 1).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        step.step()
    return model.state_dict()


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, check_device=False, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.SGD])
def test_optimizers_reach_the_weights_of_the_cpu(card, optimizer, options):
    assert_same(train(card, optimizer, **options), train("cpu", optimizer))


LAYERS = {
    "convolution": (
        lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2)),
        (2, 3, 8, 8),
    ),
    "lstm": (lambda: nn.LSTM(4, 5, 2, bidirectional=True), (6, 2, 4)),
    "gru": (lambda: nn.GRU(4, 5, 2), (6, 2, 4)),
    "transformer": (lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0), (5, 2, 8)),
    "rms_norm": (lambda: nn.RMSNorm(8), (5, 8)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_have_the_gradients_of_the_cpu(card, name):
    def gradients(device):
        torch.manual_seed(0)
        layer, x = LAYERS[name][0]().to(device), torch.randn(LAYERS[name][1]).to(device)
        output = layer(x)
        (output[0] if isinstance(output, tuple) else output).sin().sum().backward()
        return [parameter.grad for parameter in layer.parameters()]

    assert_same(gradients(card), gradients("cpu"))


def test_padded_inference_through_nested_tensors(card):
    torch.manual_seed(0)
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()
    x, padding = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.no_grad():
        expected = encoder(x, src_key_padding_mask=padding)
        assert_same(encoder.to(card)(x.to(card), src_key_padding_mask=padding.to(card)), expected)


def test_sparse_gradients(card):
    def step(device):
        torch.manual_seed(0)
        table = nn.Embedding(10, 3, sparse=True).to(device)
        table(torch.tensor([1, 2, 2], device=device)).sum().backward()
        torch.optim.SparseAdam(table.parameters()).step()
        return table.weight, table.weight.grad.coalesce()

    assert_same(step(card), step("cpu"))


@pytest.mark.parametrize("fused", [False, True])
def test_autocast_and_the_scaler_skip_an_overflowing_step(card, fused):
    model, scaler = mlp().to(card), torch.amp.GradScaler(init_scale=4.0)
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    moved = []
    for factor in (1.0, float("inf")):
        before = model[0].weight.clone()
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            output = model(torch.ones(4, 8, device=card))
        assert output.dtype == torch.float16
        scaler.scale(output.float().sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        moved.append(not torch.equal(before, model[0].weight))
    assert (moved, scaler.get_scale()) == ([True, False], 2.0)


def test_device_randomness_repeats_and_leaves_the_host_alone(card):
    def draw():
        return nn.functional.dropout(torch.rand(50, device=card)), torch.randperm(9, device=card)

    host, state = torch.get_rng_state(), torch.cuda.get_rng_state(card)
    first, second = draw(), draw()
    torch.cuda.set_rng_state(state, card)
    assert_same(draw(), first)
    assert not torch.equal(first[0], second[0])
    assert torch.equal(host, torch.get_rng_state())


def test_a_device_generator(card):
    draws = [
        torch.randn(5, device=card, generator=torch.Generator(card).manual_seed(seed)) for seed in (1, 1, 2)
    ]
    assert torch.equal(draws[0], draws[1]) and not torch.equal(draws[0], draws[2])
    with pytest.raises(RuntimeError, match="Expected a 'cuda' device type for generator but found 'cpu'"):
        torch.randn(5, device=card, generator=torch.Generator())
    with pytest.raises(RuntimeError, match="Expected a 'cpu' device type for generator but found 'cuda'"):
        torch.randperm(5, generator=torch.Generator(card))


def test_checkpointing_replays_dropout(card):
    x = torch.ones(100, device=card, requires_grad=True)
    output = checkpoint(lambda x: nn.functional.dropout(x) * x, x, use_reentrant=False)
    output.sum().backward()
    assert torch.equal(x.grad, 2 * output)


def test_a_loader_with_workers_and_pinned_memory(card):
    data = torch.arange(64.0)
    loader = DataLoader(TensorDataset(data), batch_size=8, num_workers=2, pin_memory=True)
    batches = [(x.is_pinned(), x.to(card, non_blocking=True)) for (x,) in loader]
    assert all(pinned for pinned, _ in batches)
    assert torch.equal(torch.cat([x for _, x in batches]).cpu(), data)


def saved_and_loaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    file.seek(0)
    return torch.load(file)


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, saved_and_loaded, lambda value: pickle.loads(pickle.dumps(value))]
)
def test_copies_keep_device_and_values(card, clone):
    state = mlp().to(card).state_dict()
    copied = clone(state)
    torch.testing.assert_close(copied, state)
    assert copied["0.weight"].data_ptr() != state["0.weight"].data_ptr()


def test_raw_storages(card):
    x = torch.arange(4, dtype=torch.uint8, device=card)
    x.untyped_storage().resize_(1024)
    assert (x.untyped_storage().nbytes(), x.tolist()) == (1024, [0, 1, 2, 3])
    assert torch.UntypedStorage(8, device=card).device == card
    with torch.cuda.device(card):
        assert torch.from_dlpack(x).add(1).tolist() == [1, 2, 3, 4]


def test_out_arguments_grow_and_views_follow(card):
    out = torch.empty(0, device=card)
    torch.add(torch.ones(300, device=card), 1, out=out)
    head = out[:2]
    out.resize_(5000)[:2].mul_(2)
    assert head.tolist() == [4, 4]


def test_the_old_spellings():
    assert torch.ones(2).type(torch.cuda.LongTensor).type() == "torch.cuda.LongTensor"
    assert torch.cuda.FloatTensor([1, 2]).tolist() == [1, 2]
    assert isinstance(torch.ones(2).cuda(), torch.cuda.FloatTensor)
    assert torch.ones(2).type_as(torch.ones(1).cuda()).is_cuda


def test_a_default_device(card):
    with card:
        assert nn.Linear(2, 2)(torch.tensor([1.0, 2.0])).cpu().shape == (2,)
        assert torch.zeros(1).device == card


def test_timing_with_events():
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    with torch.cuda.nvtx.range("step"):
        torch.ones(100, 100, device="cuda").sum()
    end.record()
    end.synchronize()
    assert start.elapsed_time(end) > 0


def test_threads_compute_side_by_side(card):
    results = {}

    def work(number):
        results[number] = sum(torch.full((100,), number, device=card).sum().item() for _ in range(200))

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {number: 20_000 * number for number in range(4)}


def test_the_generic_accelerator_interface(card):
    assert torch.accelerator.current_accelerator().type == "cuda"
    assert torch.accelerator.device_count() == torch.cuda.device_count()
    with torch.accelerator.device_index(card.index), torch.Stream() as stream:
        assert torch.cuda.current_stream().stream_id == stream.stream_id
        x = torch.ones(1000, device="cuda")
        assert x.device == card
        assert torch.accelerator.memory_allocated() == torch.cuda.memory_allocated(card) >= 4000
        torch.accelerator.synchronize()


def test_data_parallel(two_cards):
    model, x = mlp(), torch.randn(8, 8)
    expected = torch.autograd.grad(model(x).sum(), model[0].weight)
    parallel = nn.DataParallel(model.cuda(), device_ids=[0, 1])
    assert_same(torch.autograd.grad(parallel(x.cuda()).sum(), model[0].weight), expected)
