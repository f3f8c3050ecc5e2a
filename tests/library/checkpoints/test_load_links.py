"""Links, and files that change during a load. The progress function stands in for a trainer's timing."""

import os
import shutil

import pytest
import torch

import devsafe
from tests.checkpoints import INDEX, LAYOUTS, assert_same, refusal, weights, write_shards

pytestmark = pytest.mark.skipif(
    os.name == "nt", reason="links need a privilege, and open files cannot be replaced"
)


def step(number):
    return {key: torch.full((4,), number) for key in "abc"}


def two_steps(folder, layout):
    for name in "12":
        (folder / name).mkdir()
    return [LAYOUTS[layout](folder / str(number), step(number)) for number in (1, 2)]


def point(link, target):
    link.with_name("next").symlink_to(target)
    link.with_name("next").replace(link)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("linked", ["the path", "its folder"])
def test_a_link_that_is_switched_gives_the_step_that_it_first_named(tmp_path, layout, linked):
    old, new = two_steps(tmp_path, layout)
    path = latest = tmp_path / "latest"
    if linked == "its folder":
        path = latest / old.relative_to(tmp_path / "1")
        old, new = tmp_path / "1", tmp_path / "2"
    point(latest, old)
    assert_same(devsafe.load(path, "cpu", progress=lambda *_: point(latest, new)), step(1))
    assert_same(devsafe.load(path, "cpu"), step(2))


def test_the_hugging_face_cache_links_every_file_into_another_folder(tmp_path):
    (tmp_path / "snapshot").mkdir()
    index, shards = write_shards(tmp_path / "snapshot", weights())
    for number, path in enumerate([index, *shards]):
        path.symlink_to(path.rename(tmp_path / f"blob{number}"))
    assert_same(devsafe.load(index.parent, "cpu"), weights())
    assert_same(devsafe.load(index, "cpu", progress=lambda *_: point(shards[2], shards[0])), weights())
    (tmp_path / "blob2").write_bytes(b"")
    assert shards[1].name in refusal(index, keys=["mask"])


def test_a_link_to_an_index_with_other_shards_beside_it(tmp_path):
    old, new = two_steps(tmp_path, "index")
    point(old, new)
    assert "different shards beside each" in refusal(old)
    assert_same(devsafe.load(old.resolve(), "cpu"), step(2))
    for shard in new.parent.glob("*.safetensors"):
        point(old.with_name(shard.name), shard)
    assert_same(devsafe.load(old, "cpu"), step(2))


@pytest.mark.parametrize("layout", ["folder", "pickled shards", "distributed"])
@pytest.mark.parametrize("change", [os.replace, shutil.copyfile, lambda _, old: old.unlink()])
def test_files_that_change_between_two_shards_are_an_error(tmp_path, layout, change):
    old, new = two_steps(tmp_path, layout)
    for file in old.iterdir():
        os.utime(file, (0, 0))  # The clock may not tick within this test.
    pending = list(new.iterdir())

    def save(done, total):
        while done and pending:
            file = pending.pop()
            change(file, old / file.name)

    assert str(old) in refusal(old, progress=save)


def test_a_file_that_is_replaced_while_it_is_open_is_read_whole(tmp_path):
    old, new = two_steps(tmp_path, "safetensors")
    assert_same(devsafe.load(old, "cpu", progress=lambda done, _: done == 32 and new.replace(old)), step(1))
    assert_same(devsafe.load(old, "cpu"), step(2))


def test_a_file_that_is_emptied_while_it_is_open_is_an_error(tmp_path):
    path = LAYOUTS["safetensors"](tmp_path, {key: torch.ones(2**16) for key in "abc"})
    assert "changed while" in refusal(path, progress=lambda done, _: done and os.truncate(path, 0))


def test_a_link_to_itself(tmp_path):
    (tmp_path / INDEX).symlink_to(INDEX)
    assert INDEX in refusal(tmp_path / INDEX)
