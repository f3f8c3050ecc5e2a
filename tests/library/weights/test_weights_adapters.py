"""The manual's LoRA recipe on PEFT, judged by the logits."""

import sys

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import Qwen3Config, Qwen3ForCausalLM

from devsafe import DevsafeError, WeightMismatchError, WeightPublisher, WeightSubscriber
from tests.processes import run_ranks

TOKENS = torch.arange(6)[None]


def adapted(seed, adapter_name="default", layers=("q_proj", "v_proj")):
    """The base weights are always the same, and the adapter's are not."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 9, "hidden_size": 8, "intermediate_size": 8, "head_dim": 4, "num_hidden_layers": 2}
    base = Qwen3ForCausalLM(Qwen3Config(**sizes, num_attention_heads=2, num_key_value_heads=1))
    torch.manual_seed(seed)
    config = LoraConfig(r=3, target_modules=list(layers), init_lora_weights=False)
    return get_peft_model(base, config, adapter_name=adapter_name)


def adapters_of(model):
    return lambda: {name: tensor for name, tensor in model.state_dict().items() if "lora_" in name}


def sync_while_training(trainer):
    worker, optimizer = adapted(2), torch.optim.SGD(trainer.parameters(), 1.0, foreach=False)
    with (
        WeightPublisher(adapters_of(trainer)) as publisher,
        WeightSubscriber(publisher.name, worker, strict="source") as subscriber,
    ):
        for _ in range(2):
            trainer(TOKENS, labels=TOKENS).loss.backward()
            optimizer.step()
            with torch.no_grad():
                expected = trainer(TOKENS).logits
            assert not torch.allclose(worker(TOKENS).logits, expected)
            assert publisher.publish() == subscriber.pull()
            torch.testing.assert_close(worker(TOKENS).logits, expected)


def test_only_the_adapters_travel():
    sync_while_training(adapted(1))


@pytest.mark.skipif(sys.platform != "linux", reason="several ranks are tested on Linux")
def test_from_an_fsdp2_trainer_whose_root_a_forward_pass_leaves_gathered(tmp_path):
    source = """
        import torch.distributed as dist
        from torch.distributed.fsdp import fully_shard
        from tests.library.weights.sharded import join
        from tests.library.weights.test_weights_adapters import adapted, sync_while_training

        join()
        trainer = adapted(1)
        for module in trainer.base_model.model.model.layers[0], trainer:
            fully_shard(module, mesh=dist.init_device_mesh("cpu", (2,)))
        sync_while_training(trainer)
        dist.destroy_process_group()
    """
    run_ranks(tmp_path, source, 2, cwd=tmp_path)


@pytest.mark.parametrize("other", [{"adapter_name": "policy"}, {"layers": ["q_proj"]}])
def test_a_published_name_that_matches_nothing_is_an_error(other):
    with WeightPublisher(adapters_of(adapted(1))) as publisher:  # noqa: SIM117
        with pytest.raises(WeightMismatchError, match=r"v_proj\.lora_A\.default\.weight: unexpected"):
            WeightSubscriber(publisher.name, adapted(2, **other), strict="source")


def test_a_filter_that_matches_nothing_is_an_error():
    with pytest.raises(ValueError, match="no tensors"):
        WeightPublisher(adapters_of(adapted(1).unload()))


@pytest.mark.parametrize("side", [0, 1], ids=["source", "target"])
def test_a_merged_adapter_is_an_error_whose_advice_works(side):
    models = adapted(1), adapted(2)
    with WeightPublisher(models[0]) as publisher, WeightSubscriber(publisher.name, models[1]) as subscriber:
        models[side].merge_adapter()
        with pytest.raises(DevsafeError, match="unmerge_adapter"):
            publisher.publish(), subscriber.pull()
        models[side].unmerge_adapter()
        assert publisher.publish() == subscriber.pull()
    torch.testing.assert_close(*(model(TOKENS).logits for model in models))
