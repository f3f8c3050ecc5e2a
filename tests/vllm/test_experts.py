"""A mixture of experts: sliced over two ranks, and dealt out to two data-parallel replicas."""

import os
import subprocess
import sys

import pytest

from devsafe import DevsafeError, WeightMismatchError, WeightPublisher
from devsafe.integrations.vllm import sync, verify
from tests.vllm.engines import Offline, Server, first_values, free_port, running_ahead, train

pytestmark = pytest.mark.filterwarnings("ignore:vLLM's loader has no use for")

ENGINES = {
    "tp2": lambda folder: Offline(folder, ranks=2, experts="sliced"),
    "dp2-ep": lambda folder: Server(folder, replicas=2, experts="whole"),
}


@pytest.fixture(scope="module", params=ENGINES)
def engine(request, tmp_path_factory):
    with ENGINES[request.param](tmp_path_factory.mktemp("experts")) as engine:
        yield engine


def one_by_one(trainer):
    """The layout of the checkpoint, with tensors for each expert. The trainer stacks them."""
    weights = {}
    for name, value in trainer.state_dict().items():
        layer, _, last = name.rpartition(".")
        if last == "gate_up_proj":
            for number, expert in enumerate(value):
                weights[f"{layer}.{number}.gate_proj.weight"], weights[f"{layer}.{number}.up_proj.weight"] = (
                    expert.chunk(2)
                )
        elif last == "down_proj":
            weights |= {f"{layer}.{number}.down_proj.weight": expert for number, expert in enumerate(value)}
        else:
            weights[name] = value
    return weights


@pytest.mark.parametrize("layout", [lambda trainer: trainer, one_by_one], ids=["stacked", "one by one"])
def test_the_experts_follow_the_trainer(engine, trainer, layout):
    with WeightPublisher(layout(trainer)) as publisher:
        for _ in range(2):
            train(trainer)
            assert (
                publisher.publish() == sync(engine.llm, publisher.name) == verify(engine.llm, publisher.name)
            )
            engine.assert_holds(trainer)
            assert engine.cached_tokens() == 0


def test_a_missing_expert_is_refused(engine, trainer):
    weights = one_by_one(trainer)
    del weights["model.layers.1.mlp.experts.3.up_proj.weight"]
    with WeightPublisher(weights) as publisher:
        publisher.publish()
        engine.assert_refuses(
            publisher.name, WeightMismatchError, r"do not fill vLLM's model\.layers\.1.*w13"
        )


@pytest.mark.parametrize(
    "changes", [{"moe_intermediate_size": 256}, {"moe_intermediate_size": 64}, {"num_experts": 8}], ids=str
)
def test_other_experts_are_refused(engine, changes):
    with WeightPublisher(engine.trainer(**changes)) as publisher:
        publisher.publish()
        engine.assert_refuses(publisher.name, WeightMismatchError, "The model is as it was")


def test_all_experts_take_one_version_of_a_trainer_that_runs_ahead(engine):
    with running_ahead(engine, pause=0.001) as publisher:
        for _ in range(10):
            version = sync(engine.llm, publisher.name)
            assert first_values(engine.parameters()) == {(version - 1) % 256}


def test_the_last_workers_faults_are_reported_and_repaired(engine, trainer, publisher):
    last = str(engine.replicas - 1), str(engine.ranks - 1)
    engine.call("fail_next_load", *last)
    publisher.publish()
    with pytest.raises(DevsafeError, match=r"no room for a layer.*may hold a mix"):
        sync(engine.llm, publisher.name)
    assert sync(engine.llm, publisher.name) == 1
    name = next(name for name in engine.parameters()[0] if name.endswith("w2_weight"))
    engine.call("flip_last_bit", *last, name)
    with pytest.raises(WeightMismatchError, match=rf" in replica {last[0]}, rank {last[1]}: {name}\. Sync"):
        verify(engine.llm, publisher.name)
    assert sync(engine.llm, publisher.name) == 1
    engine.assert_holds(trainer)


def test_offline_replicas_take_one_version_though_one_comes_late(tmp_path):
    engine = Offline(tmp_path, replicas=2, experts="whole")
    engine.trainer().cpu().save_pretrained(tmp_path)
    group = {"VLLM_DP_SIZE": "2", "VLLM_DP_MASTER_IP": "127.0.0.1", "VLLM_DP_MASTER_PORT": str(free_port())}
    with running_ahead(engine, pause=0.3) as publisher:
        command = [sys.executable, "-m", "tests.vllm.replica", tmp_path, publisher.name]
        replicas = [
            subprocess.Popen(
                command, env={**os.environ, **group, "VLLM_DP_RANK": rank, "VLLM_DP_RANK_LOCAL": rank}
            )
            for rank in "01"
        ]
        try:
            assert [replica.wait() for replica in replicas] == [0, 0]
        finally:
            for replica in replicas:
                replica.terminate()
    (version,) = {(tmp_path / f"version-{rank}").read_text() for rank in "01"}
    assert first_values(engine.saved()) == {(int(version) - 1) % 256}
