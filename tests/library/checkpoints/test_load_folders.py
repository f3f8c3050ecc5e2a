"""Which of a folder's files is the model."""

import os

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

import devsafe
from tests.checkpoints import assert_same, refusal, weights, write_distributed, write_shards

OTHER = {"other": torch.ones(1)}


TEXT = {"config.json": b"{}", "README.md": b"", "merges.txt": b"", ".gitattributes": b"", "._model.pt": b""}
SIDE_FILES = ["optimizer.pt", "normalizer.pt", "training_args.bin", "llama.gguf", "adapter_model.safetensors"]
SIDE_FILES += ["checkpoints/step_100.pt", "model.fp16.safetensors"]
STANDARD = [
    "model.safetensors",
    "model-00001-of-00001.safetensors",
    "pytorch_model.bin",
    "diffusion_pytorch_model.safetensors",
]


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
    st.sets(st.sampled_from(SIDE_FILES)),
    st.sampled_from([*STANDARD, "policy.pt", "last"]),
)
def test_a_model_has_a_standard_name_or_is_alone_or_the_user_chooses(tmp_path_factory, sides, model):
    folder = write(tmp_path_factory.mktemp("run"), TEXT | dict.fromkeys(sides, OTHER) | {model: weights()})
    if model in STANDARD or not sides:
        assert_same(devsafe.load(folder, "cpu"), weights())
        return
    message = refusal(folder)
    assert all(repr(name.split("/")[0]) in message for name in [model, *sides])
    assert_same(devsafe.load(folder / model, "cpu"), weights())


def test_safetensors_comes_before_the_older_format(tmp_path):
    others = {"pytorch_model.bin": OTHER, "pytorch_model.bin.part": b"", "model.safetensors.sha256": b""}
    assert_same(devsafe.load(write(tmp_path, {"model.safetensors": weights()} | others), "cpu"), weights())


@pytest.mark.parametrize(
    "name",
    [
        "model.safetensors.part",
        "model.safetensors.crdownload",
        "model.safetensors.0123abcd.incomplete",
        "model-00001-of-00002.safetensors.aria2",
        "model-00001-of-00002.safetensors",
    ],
)
def test_an_older_file_is_not_taken_for_one_that_is_still_arriving(tmp_path, name):
    assert f"It has [{name!r}]" in refusal(write(tmp_path, {name: b"", "pytorch_model.bin": OTHER}))
    (tmp_path / name).unlink()
    assert_same(devsafe.load(tmp_path, "cpu"), OTHER)


@pytest.mark.skipif(os.name == "nt", reason="links need a privilege on Windows")
@pytest.mark.parametrize("name", ["model.safetensors", "model.safetensors.index.json"])
def test_an_older_file_is_not_taken_for_a_dangling_link(tmp_path, name):
    (tmp_path / name).symlink_to("deleted-blob")
    assert f"{name} " in refusal(write(tmp_path, {"pytorch_model.bin": OTHER}))


def test_a_single_file_left_beside_newer_shards(tmp_path):
    index, _ = write_shards(write(tmp_path, {"model.safetensors": OTHER}), weights())
    assert index.name in refusal(tmp_path)
    assert_same(devsafe.load(index, "cpu"), weights())


def test_a_model_in_a_subfolder_is_named(tmp_path):
    write_distributed(tmp_path / "pytorch_model_fsdp_0", weights())
    assert "['pytorch_model_fsdp_0']" in refusal(write(tmp_path, TEXT))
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
    assert "'optimizer.bin'" in refusal(tmp_path)
