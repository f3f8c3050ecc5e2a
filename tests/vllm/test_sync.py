"""`sync` on a real LLM, whose engine and workers are other processes. worker.py says what is stood in for."""

import secrets
import threading
import time

import pytest
import torch
from transformers import Qwen3Config, Qwen3ForCausalLM
from vllm import LLM, SamplingParams
from vllm.config import WeightTransferConfig

from devsafe import DevsafeError, PeerGoneError, WeightMismatchError, WeightPublisher
from devsafe.integrations.vllm import sync

# vLLM pads this vocabulary to 256 rows. Biases take another path through its reload than weights do.
SIZES = {"vocab_size": 250, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "attention_bias": True}
FUSED = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

# vLLM's Qwen3 has no bias in o_proj.
pytestmark = pytest.mark.filterwarnings("ignore:vLLM's loader has no use for")


def train(model):
    for parameter in model.parameters():
        parameter.data.copy_(torch.randn(parameter.shape))
    return model


def shard(weights, name, rank, ranks):
    """What vLLM's parameter `name` must hold on `rank`."""
    for fused, parts in FUSED.items():
        if fused in name:
            return torch.cat([weights[name.replace(fused, part)].chunk(ranks)[rank] for part in parts])
    if name.endswith(("o_proj.weight", "down_proj.weight")):
        return weights[name].chunk(ranks, dim=1)[rank]
    if name.endswith(("embed_tokens.weight", "lm_head.weight")):
        return torch.nn.functional.pad(weights[name], (0, 0, 0, 6)).chunk(ranks)[rank]
    return weights[name]


class Engine:
    def __init__(self, folder, ranks, tied):
        self.folder, self.ranks, self.tied = folder, ranks, tied
        self.trainer().cpu().save_pretrained(folder)
        self.llm = LLM(
            str(folder),
            weight_transfer_config=WeightTransferConfig(backend="devsafe"),
            tensor_parallel_size=ranks,
            worker_cls="tests.vllm.worker.Worker",
            dtype="bfloat16",
            max_model_len=512,
            enforce_eager=True,
            skip_tokenizer_init=True,
        )
        self.addresses = self.llm.collective_rpc("save_parameters", args=(str(folder),))

    def trainer(self, **changes):
        config = Qwen3Config(**{**SIZES, **HEADS, "tie_word_embeddings": self.tied, **changes})
        return train(Qwen3ForCausalLM(config)).to(DEVICE)

    def parameters(self):
        # CUDA graphs would go on reading the old addresses.
        assert self.llm.collective_rpc("save_parameters", args=(str(self.folder),)) == self.addresses
        return [torch.load(self.folder / f"{rank}.pt") for rank in range(self.ranks)]

    def assert_holds(self, trainer):
        weights = {name: value.cpu().bfloat16() for name, value in trainer.state_dict().items()}
        for rank, parameters in enumerate(self.parameters()):
            assert len(parameters) == 3 + 9 * SIZES["num_hidden_layers"]
            for name, parameter in parameters.items():
                assert torch.equal(parameter, shard(weights, name, rank, self.ranks)), (name, rank)

    def assert_refuses(self, name, error, message):
        before = self.parameters()
        with pytest.raises(error, match=message):
            sync(self.llm, name)
        torch.testing.assert_close(self.parameters(), before, rtol=0, atol=0)
        self.cached_tokens()  # The engine still serves.

    def cached_tokens(self):
        prompt = {"prompt_token_ids": [7] * 300}
        (output,) = self.llm.generate(prompt, SamplingParams(max_tokens=1), use_tqdm=False)
        return output.num_cached_tokens


@pytest.fixture(scope="module", params=[(1, False), (2, True)], ids=["tp1-untied", "tp2-tied"])
def engine(request, tmp_path_factory):
    engine = Engine(tmp_path_factory.mktemp("engine"), *request.param)
    yield engine
    engine.llm.llm_engine.engine_core.shutdown()


@pytest.fixture
def trainer(engine):
    return engine.trainer()


@pytest.fixture
def publisher(trainer):
    with WeightPublisher(trainer) as publisher:
        yield publisher


def test_the_engine_follows_the_trainer(engine, trainer, publisher):
    for version in (1, 2, 700):
        train(trainer)
        publisher.publish(version)
        assert sync(engine.llm, publisher.name) == version
        engine.assert_holds(trainer)
        assert engine.llm.get_weight_version() == str(version)


@pytest.mark.parametrize("transport", ["host", "auto"])
def test_weights_may_travel_as_bfloat16_and_stay_on_the_card(engine, trainer, transport):
    with WeightPublisher(trainer, dtype=torch.bfloat16, transport=transport) as publisher:
        assert (publisher.transport == "ipc") == (transport == "auto" and DEVICE == "cuda")
        assert publisher.publish() == sync(engine.llm, publisher.name)
    engine.assert_holds(trainer)


@pytest.mark.parametrize("left_out", ["lm_head.weight", "model.embed_tokens.weight"])
def test_one_name_is_enough_only_for_a_tie(engine, trainer, left_out):
    weights = trainer.state_dict()
    del weights[left_out]
    with WeightPublisher(weights) as publisher:
        publisher.publish()
        if engine.tied:
            assert sync(engine.llm, publisher.name) == 1
            engine.assert_holds(trainer)
        else:
            engine.assert_refuses(publisher.name, WeightMismatchError, f"do not fill vLLM's {left_out}")


def test_a_tie_is_judged_by_its_values(engine):
    trainer = engine.trainer(tie_word_embeddings=False)
    trainer.lm_head.weight.data.copy_(trainer.model.embed_tokens.weight)
    with WeightPublisher(trainer) as publisher:
        assert publisher.publish() == sync(engine.llm, publisher.name)
        engine.assert_holds(trainer)
        train(trainer)
        publisher.publish()
        if engine.tied:
            engine.assert_refuses(publisher.name, WeightMismatchError, "published with different values")
        else:
            assert sync(engine.llm, publisher.name) == 2
            engine.assert_holds(trainer)


def test_the_prefix_cache_is_reset_only_for_a_newer_version(engine, trainer, publisher):
    assert publisher.publish() == sync(engine.llm, publisher.name)
    assert engine.cached_tokens() == 0
    assert sync(engine.llm, publisher.name) == 1
    engine.assert_holds(trainer)
    assert engine.cached_tokens() > 0
    assert publisher.publish() == sync(engine.llm, publisher.name)
    assert engine.cached_tokens() == 0


def test_all_ranks_take_one_version_of_a_trainer_that_runs_ahead(engine):
    values = {name: torch.zeros(value.shape) for name, value in engine.trainer().state_dict().items()}
    stop, versions = threading.Event(), []

    def run_ahead():
        while not stop.is_set():
            time.sleep(0.001)
            for value in values.values():
                value.add_(1).remainder_(256)  # bfloat16 holds these exactly
            publisher.publish()

    with WeightPublisher(values) as publisher:
        publisher.publish()
        thread = threading.Thread(target=run_ahead)
        thread.start()
        try:
            for _ in range(20):
                versions.append(sync(engine.llm, publisher.name))
                rows = [value[0] for parameters in engine.parameters() for value in parameters.values()]
                assert {row.max().item() for row in rows} == {(versions[-1] - 1) % 256}
        finally:
            stop.set()
            thread.join()
    assert versions[-1] > versions[0] + len(versions)


def test_a_missing_publisher_is_refused(engine):
    engine.assert_refuses("nobody", PeerGoneError, "No publisher called 'nobody'")


def test_a_publisher_with_no_version_is_refused_until_it_has_one(engine, trainer, publisher):
    engine.assert_refuses(publisher.name, DevsafeError, "published nothing yet")
    assert publisher.publish() == sync(engine.llm, publisher.name)
    engine.assert_holds(trainer)


def test_the_last_version_outlives_its_publisher(engine, trainer, publisher):
    assert publisher.publish() == sync(engine.llm, publisher.name)
    train(trainer)
    publisher.publish()
    publisher.close()
    assert sync(engine.llm, publisher.name) == 2
    engine.assert_holds(trainer)
    engine.assert_refuses(publisher.name, PeerGoneError, "closed or died")


def test_a_restarted_publisher_is_reported_and_then_followed(engine, trainer):
    name = secrets.token_hex(8)
    with WeightPublisher(trainer, name=name) as first:
        assert first.publish() == sync(engine.llm, name)
    with WeightPublisher(train(trainer), name=name) as second:
        second.publish()
        engine.assert_refuses(name, PeerGoneError, "follows a restarted publisher")
        assert sync(engine.llm, name) == 1
    engine.assert_holds(trainer)
    assert engine.cached_tokens() == 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 1}, "do not fill vLLM's model.layers.1"),
        ({"num_hidden_layers": 3}, "loader refuses.*layers.2"),
        ({"intermediate_size": 64}, "loader refuses"),
        ({"intermediate_size": 128}, "too small for .*gate_proj"),
        ({"num_key_value_heads": 4}, "too small for .*k_proj"),
        ({"vocab_size": 251}, "loader refuses"),
        ({"attention_bias": False}, "do not fill vLLM's .*qkv_proj.bias"),
    ],
    ids=str,
)
def test_another_model_is_refused(engine, changes, message):
    with WeightPublisher(engine.trainer(**changes)) as publisher:
        publisher.publish()
        engine.assert_refuses(publisher.name, WeightMismatchError, message)


@pytest.mark.parametrize("part", ["k_proj.weight", "v_proj.bias", "up_proj.weight", "q_norm.weight"])
def test_a_parameter_that_would_stay_stale_is_refused(engine, trainer, publisher, part):
    weights = {name: value for name, value in trainer.state_dict().items() if not name.endswith(part)}
    with WeightPublisher(weights) as partial:
        partial.publish()
        engine.assert_refuses(partial.name, WeightMismatchError, "do not fill.*Publish the whole model")
    assert publisher.publish() == sync(engine.llm, publisher.name)
    engine.assert_holds(trainer)


def test_a_weight_that_vllm_ignores_is_named(engine, publisher):
    publisher.publish()
    names = r"model\.layers\.0\.self_attn\.o_proj\.bias, model\.layers\.1\.self_attn\.o_proj\.bias"
    with pytest.warns(UserWarning, match=rf"no use for {names}\.$"):
        sync(engine.llm, publisher.name)


def test_discarded_weights_are_loaded_again(engine, trainer, publisher):
    assert publisher.publish() == sync(engine.llm, publisher.name)
    engine.llm.collective_rpc("discard_parameters", args=(engine.ranks - 1,))
    assert sync(engine.llm, publisher.name) == 1
    engine.assert_holds(trainer)


def test_a_load_that_fails_on_one_rank_is_reported_and_repaired(engine, trainer, publisher):
    assert publisher.publish() == sync(engine.llm, publisher.name)
    train(trainer)
    publisher.publish()
    engine.llm.collective_rpc("fail_next_load", args=(engine.ranks - 1,))
    with pytest.raises(DevsafeError, match=r"no room for a layer.*may hold a mix"):
        sync(engine.llm, publisher.name)
    engine.parameters()  # None is left on the meta device.
    assert sync(engine.llm, publisher.name) == 2
    engine.assert_holds(trainer)


def test_vllms_own_calls_drive_the_back_end(engine, trainer, publisher):
    engine.llm.init_weight_transfer_engine({"init_info": {"name": publisher.name}})
    for _ in range(2):
        train(trainer)
        publisher.publish()
        engine.llm.start_weight_update()
        engine.llm.update_weights({"update_info": {}})
        engine.llm.finish_weight_update()
        engine.assert_holds(trainer)


def test_the_publisher_itself_is_not_a_name(engine, publisher):
    with pytest.raises(TypeError, match=r"publisher's \.name"):
        sync(engine.llm, publisher)


@pytest.mark.parametrize("config", [None, WeightTransferConfig(backend="nccl")], ids=["none", "nccl"])
def test_an_llm_with_another_back_end_is_refused(engine, monkeypatch, config):
    monkeypatch.setattr(engine.llm.llm_engine.vllm_config, "weight_transfer_config", config)
    with pytest.raises(DevsafeError, match=r'WeightTransferConfig\(backend="devsafe"\)'):
        sync(engine.llm, "policy")
