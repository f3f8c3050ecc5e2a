"""Which of a folder's files is the model."""

import argparse
import os
import pickle

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

import devsafe
from tests.checkpoints import assert_same, refusal, trained, weights, write_distributed, write_shards

OTHER = {"other": torch.ones(1)}


def side_files():
    optimizer = trained()[1]
    return {
        "optimizer.pt": optimizer.state_dict(),
        "optimizer_1.bin": optimizer.state_dict(),
        "optimizer.safetensors": OTHER,
        "adam.pt": optimizer.state_dict(),
        "model_optimizer.pt": optimizer.state_dict(),
        "optim_world_size_2_rank_0.pt": OTHER,
        "scheduler.pt": torch.optim.lr_scheduler.StepLR(optimizer, 2).state_dict(),
        "scaler.pt": {"scale": torch.tensor(1024.0)},
        "rng_state_0.pth": {"cpu": torch.get_rng_state(), "numpy": numpy.random.get_state()},
        "generator.pt": {"cpu": torch.get_rng_state()},
        "training_args.bin": argparse.Namespace(lr=0.1),
        "resume.pt": {"step": 3, "optimizer": optimizer.state_dict()},
        "meta.pt": {"step": 3},
        "train.bin": bytes(range(1, 200)),
        "statistics.pkl": pickle.dumps({"mean": 0.5}),
        "config.json": b'{"model_type": "gpt2"}',
    }


SIDE_FILES = side_files()


def write(folder, files):
    for name, contents in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        if isinstance(contents, bytes):
            (folder / name).write_bytes(contents)
        elif name.endswith(".safetensors"):
            save_file(contents, folder / name)
        else:
            torch.save(contents, folder / name)
    return folder


@given(
    st.sets(st.sampled_from(list(SIDE_FILES))),
    st.sampled_from(
        [None, "model.safetensors", "policy.pt", "last.ckpt", "llama.bin", "lora_rank8.safetensors"]
    ),
)
def test_side_files_neither_pass_for_the_model_nor_hide_it(tmp_path_factory, sides, model):
    folder = write(tmp_path_factory.mktemp("run"), {name: SIDE_FILES[name] for name in sides})
    if model is None:
        assert "holds no checkpoint" in refusal(folder)
    else:
        assert_same(devsafe.load(write(folder, {model: weights()}), "cpu"), weights())


@pytest.mark.parametrize(
    "name",
    [
        "model_world_size_2_rank_0.pt",
        "mp_rank_00_model_states.pt",
        "layer_01-model_00-model_states.pt",
        "model_optim_rng.pt",
        "mp_rank_00/model_optim_rng.pt",
        "consolidated.01.pth",
        "model-rank-0-part-0.safetensors",
    ],
)
def test_one_ranks_part_is_read_only_when_it_is_named(tmp_path, name):
    write(tmp_path, {name: weights()})
    assert "single ranks' parts" in refusal(tmp_path)
    assert_same(devsafe.load(tmp_path / name, "cpu"), weights())


@pytest.mark.parametrize(
    "name",
    [
        "llama.gguf",
        "tf_model.h5",
        "flax_model.msgpack",
        "model.onnx",
        "weights.npz",
        "unet/model.safetensors",
    ],
)
@pytest.mark.parametrize("beside", ["adapter_model.safetensors", "value_head.pt"])
def test_a_file_beside_another_model_is_not_chosen(tmp_path, name, beside):
    message = refusal(write(tmp_path, {name: b"\x08 in some other format", beside: OTHER}))
    assert "several checkpoints" in message and name.split("/")[0] in message and beside in message


@pytest.mark.parametrize(
    ("model", "others"),
    [
        (
            "model.safetensors",
            ["adapter_model.safetensors", "model.fp16.safetensors", "pytorch_model.bin.part"],
        ),
        ("pytorch_model.bin", ["adapter_model.safetensors", "tf_model.h5"]),
        (
            "diffusion_pytorch_model.safetensors",
            ["diffusion_pytorch_model.bin", "diffusion_flax_model.msgpack"],
        ),
        ("model.fp16.safetensors", ["pytorch_model.fp16.bin"]),
        ("policy.pt", ["policy.onnx"]),
        ("adapter_model.safetensors", ["checkpoint-5/adapter_model.safetensors", "runs/events.log"]),
        ("model_world_size_1_rank_0.pt", ["optim_world_size_1_rank_0.pt"]),
    ],
)
def test_the_model_is_preferred(tmp_path, model, others):
    write(tmp_path, {model: weights()} | dict.fromkeys(others, OTHER))
    assert_same(devsafe.load(tmp_path, "cpu"), weights())


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("model.safetensors.part", "unfinished download"),
        ("model.safetensors.crdownload", "unfinished download"),
        ("model.safetensors.0123abcd.incomplete", "unfinished download"),
        ("model-00001-of-00002.safetensors.aria2", "unfinished download"),
        (".cache/huggingface/download/0123abcd.incomplete", "unfinished download"),
        ("model-00001-of-00002.safetensors", "but no index"),
    ],
)
def test_an_older_file_is_not_taken_for_one_that_is_still_arriving(tmp_path, name, cause):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    assert cause in refusal(write(tmp_path, {name: b"", "pytorch_model.bin": OTHER}))
    (tmp_path / name).unlink()
    assert_same(devsafe.load(tmp_path, "cpu"), OTHER)


@pytest.mark.skipif(os.name == "nt", reason="links need a privilege on Windows")
@pytest.mark.parametrize("name", ["model.safetensors", "model.safetensors.index.json", "unet.safetensors"])
def test_an_older_file_is_not_taken_for_a_dangling_link(tmp_path, name):
    (tmp_path / name).symlink_to("deleted-blob")
    older = "unet.bin" if name.startswith("unet") else "pytorch_model.bin"
    assert f"{name} does not exist, or is a link" in refusal(write(tmp_path, {older: OTHER}))


def test_a_single_file_left_beside_newer_shards(tmp_path):
    index, _ = write_shards(write(tmp_path, {"model.safetensors": OTHER}), weights())
    assert index.name in refusal(tmp_path)
    assert_same(devsafe.load(index, "cpu"), weights())


def test_a_model_in_a_subfolder_is_named(tmp_path):
    write_distributed(tmp_path / "pytorch_model_fsdp_0", weights())
    write_distributed(tmp_path / "optimizer_0", OTHER)
    assert ": 'pytorch_model_fsdp_0'. Pass" in refusal(write(tmp_path, SIDE_FILES))
    assert_same(devsafe.load(tmp_path / "pytorch_model_fsdp_0", "cpu"), weights())


@pytest.fixture(scope="module")
def llama():
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=16, **sizes))


@pytest.mark.parametrize("variant", [None, "fp16"])
@pytest.mark.parametrize("shard_size", ["1KB", "1GB"])
def test_a_folder_from_save_pretrained(tmp_path, llama, variant, shard_size):
    llama.save_pretrained(tmp_path, variant=variant, max_shard_size=shard_size)
    assert_same(devsafe.load(tmp_path, "cpu"), llama.state_dict())


def test_of_two_variants_the_user_chooses(tmp_path, llama):
    for variant in ("bf16", "fp16"):
        llama.save_pretrained(tmp_path, variant=variant, max_shard_size="1KB")
    assert "'model.safetensors.index.bf16.json', 'model.safetensors.index.fp16.json'" in refusal(tmp_path)
    assert_same(devsafe.load(tmp_path / "model.safetensors.index.fp16.json", "cpu"), llama.state_dict())


@pytest.mark.parametrize("safe", [True, False])
def test_a_folder_from_accelerate(tmp_path, llama, safe):
    import accelerate

    accelerator = accelerate.Accelerator(cpu=True)
    optimizer = torch.optim.Adam(llama.parameters())
    accelerator.prepare(llama, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2))
    accelerator.save_state(tmp_path, safe_serialization=safe)
    assert_same(devsafe.load(tmp_path, "cpu"), llama.state_dict())
    (tmp_path / ("model.safetensors" if safe else "pytorch_model.bin")).unlink()
    assert "holds no checkpoint" in refusal(tmp_path)
