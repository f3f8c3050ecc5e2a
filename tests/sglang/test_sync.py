"""`sync` against the trainer's weights, fused and sliced here without SGLang."""

from types import SimpleNamespace

import pytest
import torch
from transformers import Qwen3Config, Qwen3ForCausalLM

from devsafe import DevsafeError, PeerGoneError, WeightMismatchError, WeightPublisher
from devsafe.integrations.sglang import LOADER, sync
from tests.docs.examples import run_example
from tests.sglang.engine import RANKS, start

FUSED = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}


@pytest.fixture(scope="module")
def trainer():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "head_dim": 32, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return Qwen3ForCausalLM(Qwen3Config(vocab_size=100, tie_word_embeddings=False, **sizes, **heads))


@pytest.fixture(scope="module")
def engine(trainer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    trainer.save_pretrained(folder)
    engine = start(folder)
    yield engine
    engine.tokenizer_manager.close()


def train(model):
    for parameter in model.parameters():
        parameter.data.normal_()
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def share_of(state, name, rank):
    for fused, parts in FUSED.items():
        if fused in name:
            return torch.cat([state[name.replace(fused, part)].chunk(RANKS)[rank] for part in parts])
    if "embed_tokens" in name or "lm_head" in name:  # The vocabulary is padded to a multiple of 64.
        return torch.nn.functional.pad(state[name], (0, 0, 0, 28)).chunk(RANKS)[rank]
    if "o_proj" in name or "down_proj" in name:
        return state[name].chunk(RANKS, dim=1)[rank]
    return state[name]


def assert_holds(engine, state):
    for rank, (parameters, _) in enumerate(engine.tokenizer_manager.ask("inspect")):
        assert len(parameters) == 19
        for name, values in parameters.items():
            assert values == share_of(state, name, rank).bfloat16().tolist(), f"{name} of rank {rank}"


def flushes(engine):
    return [count for _, count in engine.tokenizer_manager.ask("inspect")]


def test_the_docstrings_example(engine, trainer):
    state = train(trainer)
    run_example(sync.__doc__, engine=engine, trainer=trainer)
    assert_holds(engine, state)


def test_every_rank_follows_the_trainer_and_flushes_its_cache(engine, trainer):
    with WeightPublisher(trainer, dtype=torch.bfloat16) as publisher:
        for version in 1, 2, 3:
            state, before = train(trainer), flushes(engine)
            assert publisher.publish() == sync(engine, publisher.name) == version
            assert_holds(engine, state)
            assert flushes(engine) == [count + 1 for count in before]
            assert [one.version for one in publisher.subscribers] == [version] * RANKS


def test_the_ranks_take_one_version_although_the_trainer_runs_ahead(engine, trainer, monkeypatch):
    def run_ahead():
        for _ in range(3):
            publisher.publish(source=iter(train(trainer).items()))

    state = train(trainer)
    with WeightPublisher(iter(state.items())) as publisher:
        publisher.publish()
        monkeypatch.setattr(engine.tokenizer_manager, "before_loading", run_ahead)
        assert (sync(engine, publisher.name), publisher.version) == (1, 4)
    assert_holds(engine, state)


def test_a_restarted_publisher_is_followed(engine, trainer):
    for _ in range(2):
        with WeightPublisher(state := train(trainer), name="policy") as publisher:
            assert publisher.publish() == sync(engine, "policy") == 1
        assert_holds(engine, state)
    with pytest.raises(PeerGoneError, match="No publisher called 'policy'"):
        sync(engine, "policy")


def test_it_works_after_sglang_has_patched_torch_in_this_process(engine, trainer):
    from sglang.srt.utils.patch_torch import monkey_patch_torch_reductions

    monkey_patch_torch_reductions()
    with WeightPublisher(state := train(trainer)) as publisher:
        assert publisher.publish() == sync(engine, publisher.name)
    assert_holds(engine, state)


def test_a_part_of_the_model_is_an_error_unless_it_is_asked_for(engine, trainer):
    with WeightPublisher(old := train(trainer)) as publisher:
        assert publisher.publish() == sync(engine, publisher.name)
    part = {name: tensor for name, tensor in train(trainer).items() if "1.self_attn.k_proj" not in name}
    with WeightPublisher(part) as publisher:
        publisher.publish()
        with pytest.raises(
            WeightMismatchError, match=r"in part: model.layers.1.self_attn.qkv_proj.weight\. "
        ):
            sync(engine, publisher.name)
        assert_holds(engine, old | part)
        assert sync(engine, publisher.name, strict=False) == 1
    assert_holds(engine, old | part)


def test_a_load_that_fails_is_reported_and_the_engine_lives_on(engine, trainer):
    state = train(trainer)
    with WeightPublisher(state | {"model.norm.weight": torch.ones(7)}) as publisher:
        publisher.publish()
        with pytest.raises(DevsafeError, match=r"may hold a mix.*A rank says: .*7"):
            sync(engine, publisher.name)
        assert [one.version for one in publisher.subscribers] == [0] * RANKS
    with WeightPublisher(state) as publisher:
        assert publisher.publish() == sync(engine, publisher.name)
    assert_holds(engine, state)


def test_what_cannot_work_is_refused_before_sglang_is_called(engine, trainer):
    before = flushes(engine)
    with WeightPublisher(trainer) as publisher:
        with pytest.raises(DevsafeError, match="published nothing yet"):
            sync(engine, publisher.name)
        publisher.publish()
        with pytest.raises(TypeError, match=r"sglang\.Engine"):
            sync("http://127.0.0.1:30000", publisher.name)
        for change, message in ({"custom_weight_loader": None}, LOADER), ({"nnodes": 2}, "one machine"):
            settings = SimpleNamespace(
                **{"custom_weight_loader": [LOADER], "nnodes": 1, "dp_size": 1} | change
            )
            with pytest.raises(DevsafeError, match=message):
                sync(SimpleNamespace(server_args=settings), publisher.name)
    assert flushes(engine) == before
