"""`sync` and `verify` on a real LLM, whose engine and workers are other processes. worker.py has the stand-ins."""

import secrets

import pytest
import torch
from vllm.config import WeightTransferConfig

from devsafe import DevsafeError, PeerGoneError, WeightMismatchError, WeightPublisher
from devsafe.integrations.vllm import sync, verify
from tests.docs.examples import run_example
from tests.vllm.engines import DEVICE, Offline, first_values, running_ahead, train

# vLLM's Qwen3 has no bias in o_proj.
pytestmark = pytest.mark.filterwarnings("ignore:vLLM's loader has no use for")


@pytest.fixture(scope="module", params=[(1, False), (2, True)], ids=["tp1-untied", "tp2-tied"])
def engine(request, tmp_path_factory):
    ranks, tied = request.param
    with Offline(tmp_path_factory.mktemp("engine"), ranks=ranks, tied=tied) as engine:
        yield engine


def test_the_engine_follows_the_trainer(engine, trainer, publisher):
    for version in (1, 2, 700):
        train(trainer)
        publisher.publish(version)
        assert sync(engine.llm, publisher.name) == version
        engine.assert_holds(trainer)
        assert engine.llm.get_weight_version() == str(version)


@pytest.mark.parametrize("function", [sync, verify])
def test_the_docstrings_example(engine, trainer, function):
    run_example(function.__doc__, llm=engine.llm, trainer=trainer)
    engine.assert_holds(trainer)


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
    versions = []
    with running_ahead(engine, pause=0.001) as publisher:
        for _ in range(20):
            versions.append(sync(engine.llm, publisher.name))
            assert first_values(engine.parameters()) == {(versions[-1] - 1) % 256}
    assert versions[-1] > versions[0] + len(versions)


def test_a_missing_publisher_is_refused(engine):
    assert not engine.assert_refuses("nobody", PeerGoneError, "No publisher called 'nobody'").closed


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
    assert engine.assert_refuses(publisher.name, PeerGoneError, "has closed").closed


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
    engine.call("fail_next_load", "0", str(engine.ranks - 1))
    with pytest.raises(DevsafeError, match=r"no room for a layer.*may hold a mix"):
        sync(engine.llm, publisher.name)
    engine.parameters()  # None is left on the meta device.
    assert sync(engine.llm, publisher.name) == 2
    engine.assert_holds(trainer)


def test_the_loader_is_fed_while_the_version_is_read(engine, trainer, publisher):
    publisher.publish()
    engine.call("watch_next_load")
    sync(engine.llm, publisher.name)
    for seen in engine.call("watched"):
        assert seen["count"] == len(trainer.state_dict())
        # vLLM itself holds the parts of a fused layer until it has all six, and a padded embedding to the end.
        assert seen["most_alive"] <= 8
        if DEVICE == "cpu":
            assert seen["pinned"] == 0
        elif seen["directly"]:
            assert seen["pinned"] == seen["count"]
        else:  # While the loader holds many pinned tensors, a subscriber gives it views.
            assert seen["pinned"] > 0.75 * seen["count"]


def test_verify_judges_the_version_held_however_far_the_trainer_runs_on(engine, trainer, publisher):
    assert publisher.publish() == sync(engine.llm, publisher.name)
    before = engine.parameters()
    engine.cached_tokens()
    for _ in range(4):
        train(trainer)
        publisher.publish()
    assert verify(engine.llm, publisher.name) == 1
    torch.testing.assert_close(engine.parameters(), before, rtol=0, atol=0)
    assert engine.cached_tokens() > 0
    assert sync(engine.llm, publisher.name) == 5
    publisher.close()
    assert verify(engine.llm, publisher.name) == 5


def test_verify_names_one_flipped_bit_and_leaves_it_for_sync_to_repair(engine, trainer, publisher):
    assert publisher.publish() == sync(engine.llm, publisher.name)
    weight, bias = "model.layers.0.mlp.gate_up_proj.weight", "model.layers.1.self_attn.qkv_proj.bias"
    engine.call("flip_last_bit", "0", str(engine.ranks - 1), weight, bias)
    before = engine.parameters()
    for _ in range(2):
        with pytest.raises(WeightMismatchError) as caught:
            verify(engine.llm, publisher.name)
        assert f" in replica 0, rank {engine.ranks - 1}: {weight}, {bias}. Sync" in str(caught.value)
    torch.testing.assert_close(engine.parameters(), before, rtol=0, atol=0)
    assert sync(engine.llm, publisher.name) == verify(engine.llm, publisher.name) == 1
    engine.assert_holds(trainer)


def test_verify_sees_weights_that_rolled_back_on_waking(engine, trainer, publisher):
    assert publisher.publish() == sync(engine.llm, publisher.name)
    old = engine.parameters()
    train(trainer)
    assert publisher.publish() == sync(engine.llm, publisher.name)
    engine.call("restore_parameters", str(engine.folder))
    with pytest.raises(WeightMismatchError, match="differs from version 2") as caught:
        verify(engine.llm, publisher.name)
    names = ", ".join(name for name in old[0] if not (engine.tied and name == "lm_head.weight"))
    assert all(f"rank {rank}: {names}" in str(caught.value) for rank in range(engine.ranks))
    torch.testing.assert_close(engine.parameters(), old, rtol=0, atol=0)


def test_verify_takes_nan_for_itself(engine, trainer, publisher):
    trainer.model.norm.weight.data[3] = torch.nan
    assert publisher.publish() == sync(engine.llm, publisher.name) == verify(engine.llm, publisher.name)
    train(trainer)
    assert publisher.publish() == sync(engine.llm, publisher.name)


def test_a_verify_that_fails_leaves_the_weights(engine, trainer, publisher):
    assert publisher.publish() == sync(engine.llm, publisher.name)
    engine.call("fail_next_load", "0", str(engine.ranks - 1))
    with pytest.raises(DevsafeError, match=r"no room for a layer.*as they were"):
        verify(engine.llm, publisher.name)
    engine.assert_holds(trainer)
    assert sync(engine.llm, publisher.name) == verify(engine.llm, publisher.name) == 1


def test_verify_needs_a_sync_with_that_publisher(engine, publisher):
    publisher.publish()
    with pytest.raises(DevsafeError, match="Call sync first"):
        verify(engine.llm, publisher.name)
    assert sync(engine.llm, publisher.name) == verify(engine.llm, publisher.name)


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
