import json
import os

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import devsafe
from tests.checkpoints import LAYOUTS, assert_same, trained, weights, write_shards
from tests.load_oracles import (
    check_against_load_file,
    check_against_torch_load,
    flat_states,
    grad_modes,
    selections,
    training_states,
)

every_layout = pytest.mark.parametrize("layout", LAYOUTS)


@every_layout
@pytest.mark.parametrize("kind", [str, lambda path: path], ids=["str", "Path"])
def test_reads_every_layout_from_a_path_with_spaces_and_accents(tmp_path, layout, kind):
    folder = tmp_path / "mes modèles [v2]"
    folder.mkdir()
    assert_same(devsafe.load(kind(LAYOUTS[layout](folder, weights())), "cpu"), weights())


@every_layout
def test_keys_come_back_in_the_order_asked(tmp_path, layout):
    path, keys = LAYOUTS[layout](tmp_path, weights()), ["mask", "head.weight_scale", "head.weight"]
    loaded = devsafe.load(path, "cpu", keys=iter([*keys, "mask"]))
    assert list(loaded) == keys
    assert_same(loaded, {key: weights()[key] for key in keys})
    assert list(devsafe.load(path, "cpu", keys="mask")) == ["mask"]
    assert devsafe.load(path, "cpu", keys=[]) == {}


@pytest.mark.parametrize("pickled", [False, True])
def test_keys_need_only_their_own_shards(tmp_path, pickled):
    index, shards = write_shards(tmp_path, weights(), pickled=pickled)
    shards[0].unlink()
    # A weight and its scale, in two different shards.
    keys = ["head.weight", "head.weight_scale"]
    assert_same(devsafe.load(index, "cpu", keys=keys), {key: weights()[key] for key in keys})


@pytest.mark.parametrize("device", ["cpu:0", torch.device("cpu"), "meta"])
@every_layout
def test_takes_devices_that_the_underlying_readers_refuse(tmp_path, layout, device):
    loaded = devsafe.load(LAYOUTS[layout](tmp_path, weights()), device)
    assert {tensor.device.type for tensor in loaded.values()} == {torch.device(device).type}


@pytest.mark.usefixtures("usable_default_device")
def test_the_default_device_is_the_resolved_one(tmp_path):
    loaded = devsafe.load(LAYOUTS["safetensors"](tmp_path, weights()))
    assert loaded["mask"].device == devsafe.resolve_device()


@pytest.mark.parametrize("keys", [None, ["model", "optimizer"]])
def test_a_training_state_resumes_and_can_be_saved_over(tmp_path, keys):
    model, optimizer = trained()
    path = tmp_path / "last.ckpt"
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 7}, path)
    loaded = devsafe.load(path, "cpu", keys=keys)
    torch.save({}, path)
    assert_same(loaded["model"], model.state_dict())
    assert_same(loaded["optimizer"]["state"][0], optimizer.state_dict()["state"][0])
    assert loaded["model"]["0.weight"].data_ptr() == loaded["model"]["2.weight"].data_ptr()
    assert loaded["model"]._metadata == model.state_dict()._metadata
    assert loaded.get("step") == (None if keys else 7)
    trained()[1].load_state_dict(loaded["optimizer"])


@every_layout
def test_tensors_own_their_memory(tmp_path, layout):
    path = LAYOUTS[layout](tmp_path, weights())
    devsafe.load(path, "cpu")["embed.weight"].zero_()
    loaded, some = devsafe.load(path, "cpu"), devsafe.load(path, "cpu", keys=["mask"])
    for file in tmp_path.iterdir():
        with file.open("r+b") as stream:  # in place, as cp does
            stream.write(bytes(file.stat().st_size))
    assert_same(loaded, weights())
    assert_same(some, {"mask": weights()["mask"]})


def test_dtypes_that_pack_several_values_in_a_byte(tmp_path):
    packed = torch.arange(6, dtype=torch.uint8).view(2, 3)
    path = LAYOUTS["safetensors"](
        tmp_path, {"w": packed.view(torch.float4_e2m1fn_x2), "z": torch.tensor(True)}
    )
    loaded = devsafe.load(path, "cpu")
    assert loaded["w"].dtype == torch.float4_e2m1fn_x2 and torch.equal(loaded["w"].view(torch.uint8), packed)
    assert loaded["z"].item()


@pytest.mark.parametrize("layout", ["safetensors", "torch.save"])
@pytest.mark.parametrize("name", ["blob", "misnamed.safetensors", "misnamed.pt"])
@pytest.mark.parametrize("keys", [None, ["mask"]])
def test_the_format_is_told_by_content(tmp_path, layout, name, keys):
    path = LAYOUTS[layout](tmp_path, weights()).rename(tmp_path / name)
    assert devsafe.load(path, "cpu", keys=keys)["mask"].tolist() == [True, False]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_an_index_saved_by_another_system(tmp_path, encoding, newline):
    index, _ = write_shards(tmp_path, weights(), stem="mon modèle")
    text = json.dumps(json.loads(index.read_text()), indent=2, ensure_ascii=False)
    index.write_text(text, encoding=encoding, newline=newline)
    assert_same(devsafe.load(tmp_path, "cpu"), weights())


@pytest.mark.parametrize("name", ["parts/a.safetensors", "parts\\a.safetensors", "./parts/a.safetensors"])
def test_the_index_decides_what_is_read_from_a_subfolder(tmp_path, name):
    (tmp_path / "parts").mkdir()
    save_file(weights(), tmp_path / "parts" / "a.safetensors")
    (tmp_path / "some.index.json").write_text(json.dumps({"weight_map": {"mask": name}}))
    assert list(devsafe.load(tmp_path, "cpu")) == ["mask"]


@every_layout
def test_progress_rises_from_nothing_to_the_total(tmp_path, layout):
    calls = []
    tensors = {f"layer{number}": torch.ones(10_000) for number in range(6)}
    devsafe.load(LAYOUTS[layout](tmp_path, tensors), "cpu", progress=lambda *call: calls.append(call))
    done, totals = zip(*calls, strict=True)
    assert len(set(totals)) == 1 and 240_000 <= totals[0] < 252_000
    assert list(done) == sorted(done) and done[0] == 0 and done[-1] == totals[0] > done[-2]
    assert "torch.save" in layout or any(0.3 < part / totals[0] < 0.7 for part in done)


def test_progress_goes_to_stderr_only_when_asked(tmp_path, capsys):
    path = LAYOUTS["index"](tmp_path, weights())
    devsafe.load(path, "cpu")
    assert capsys.readouterr() == ("", "")
    devsafe.load(path, "cpu", progress=True)
    out, err = capsys.readouterr()
    assert out == "" and " 0% of" in err.splitlines()[0] and "100% of" in err.splitlines()[-1]


tensors = st.builds(
    lambda shape, dtype: torch.arange(torch.Size(shape).numel()).reshape(shape).to(dtype),
    st.lists(st.integers(0, 3), max_size=3),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.uint8, torch.bool]),
)


@given(st.dictionaries(st.text(max_size=8), tensors, min_size=1), st.sampled_from(list(LAYOUTS)), st.data())
def test_any_tensors_in_any_layout_round_trip(tmp_path_factory, saved, layout, data):
    keys = data.draw(st.none() | st.lists(st.sampled_from(list(saved))))
    loaded = devsafe.load(LAYOUTS[layout](tmp_path_factory.mktemp("any"), saved), "cpu", keys=keys)
    assert_same(loaded, {key: saved[key] for key in (saved if keys is None else keys)})


@given(training_states(), selections, grad_modes)
def test_a_torch_save_file_gives_what_torch_load_gives(tmp_path_factory, state, selection, mode):
    check_against_torch_load(tmp_path_factory.mktemp("any"), state, "cpu", selection, mode)


@given(flat_states(), selections, grad_modes, st.sampled_from(["cpu", "meta"]))
def test_a_safetensors_file_gives_what_load_file_gives(tmp_path_factory, state, selection, mode, device):
    check_against_load_file(tmp_path_factory.mktemp("any"), state, device, selection, mode)


def test_real_distilgpt2_weights(tmp_path):
    from huggingface_hub import hf_hub_download

    file = hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    expected, loaded = load_file(file), devsafe.load(os.path.dirname(file), "cpu")
    assert sum(tensor.numel() for tensor in loaded.values()) > 80_000_000
    assert loaded.keys() == expected.keys()
    assert all(torch.equal(loaded[key], expected[key]) for key in expected)
