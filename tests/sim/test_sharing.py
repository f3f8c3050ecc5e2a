"""`share` on the platforms where handles fail, on other backends, and through Ray."""

import json
import os
from pathlib import Path

import pytest

from tests.processes import run_script

STAGED = """
    import sys, warnings, pytest, torch, devsafe
    from tests import receivers

    if __name__ == "__main__":
        device, reason = {device!r}, {reason!r}
        bystander = torch.full((8,), 7.0, device=device)
        x = torch.arange(8.0, device=device)
        recording = warnings.catch_warnings(record=True, action="always")
        with receivers.context().Pool(1) as pool, recording as caught:
            found = receivers.by_every_route(lambda: devsafe.share(dict(x=x)), pool)
            assert list(found.values()) == [dict(x=(device, list(range(8))))] * 4, found
            update = devsafe.share(dict(x=x + 1))
            assert update.transport == "host"
            assert pool.apply(receivers.read, (update,)) == dict(x=(device, list(range(1, 9))))
        (warning,) = caught
        assert warning.category is devsafe.StagingWarning and warning.filename == __file__
        assert reason in str(warning.message), warning.message
        with pytest.raises(devsafe.DevsafeError, match=reason):
            devsafe.share(x, transport="ipc")
        assert x.tolist() == list(range(8)) and bystander.tolist() == [7] * 8
"""


@pytest.fixture
def new_cache(tmp_path):
    """A cache with no remembered probe. It has the simulator's compiled file, which is slow to build."""
    folder = tmp_path / "cache" / "devsafe"
    folder.mkdir(parents=True)
    for file in Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "devsafe").glob("*.so"):
        (folder / file.name).symlink_to(file)
    return {"XDG_CACHE_HOME": str(folder.parent)}


@pytest.mark.parametrize(
    ("sim", "device", "reason"),
    [
        ("--platform wsl2", "cuda:1", "damaged the exporter"),
        ("--platform container", "cuda:1", "expandable_segments:True"),
        ("--backend mps --devices 1", "mps:0", "no device handles for mps"),
    ],
    ids=["rl#3985, pytorch#149155, pytorch#136200", "pytorch#165685", "rl#2858"],
)
def test_auto_stages_on_the_host_and_harms_nothing(tmp_path, new_cache, sim, device, reason):
    env = {**new_cache, "PYTORCH_ALLOC_CONF": "expandable_segments:True"}
    run_script(tmp_path, STAGED.format(device=device, reason=reason), sim=sim, env=env)


def test_the_probes_answer_is_remembered_for_one_card_and_setting(tmp_path, new_cache):
    source = """
        import os, pathlib, sys, devsafe
        from devsafe._ipc import _probe

        assert _probe.probe_ipc("cuda:0").works
        (record,) = pathlib.Path(os.environ["XDG_CACHE_HOME"], "devsafe").glob("ipc-*.json")

        def works_in_a_new_process(device, **options):
            _probe._verdicts.clear()
            return _probe.probe_ipc(device, **options).works

        # From here on no probe can start, so only a remembered answer can be a yes.
        sys.executable = "absent"
        assert works_in_a_new_process("cuda:0")
        assert not works_in_a_new_process("cuda:0", fresh=True)
        assert not works_in_a_new_process("cuda:1")
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
        assert not works_in_a_new_process("cuda:0")
        del os.environ["PYTORCH_CUDA_ALLOC_CONF"]
        print(record.read_text())
        record.write_text('{"format": 1, "wor')
        assert not works_in_a_new_process("cuda:0")
        assert "could not run" in _probe.probe_ipc("cuda:0").reason
        assert list(record.parent.glob("ipc-*")) == [record]
    """
    done = run_script(tmp_path, source, sim="", env=new_cache)
    assert json.loads(done.stdout)["format"] == 1


def test_a_default_parcel_that_leaves_by_plain_pickle_costs_no_probe_and_no_card_memory(tmp_path, new_cache):
    source = """
        import os, pathlib, pickle, torch, devsafe, devsafe.sim
        from multiprocessing.reduction import ForkingPickler

        def send(dumps):
            before = devsafe.sim.stats()[0]
            torch.cuda.reset_peak_memory_stats()
            parcel = pickle.loads(dumps(devsafe.share(x)))
            spent = torch.cuda.max_memory_allocated() > x.nbytes, devsafe.sim.stats()[0].copies - before.copies
            assert parcel.open().equal(x)
            return parcel.transport, *spent

        x = torch.arange(2.0**18, device="cuda")
        assert [send(pickle.dumps) for _ in range(2)] == [("copy", False, 1)] * 2
        assert not list(pathlib.Path(os.environ["XDG_CACHE_HOME"], "devsafe").glob("ipc-*"))
        # Only the first parcel that leaves through multiprocessing has been to the host.
        assert send(ForkingPickler.dumps)[0] == "ipc"
        assert send(ForkingPickler.dumps) == ("ipc", True, 0)
        assert [send(pickle.dumps) for _ in range(2)][1] == ("copy", False, 1)
    """
    run_script(tmp_path, source, sim="", env=new_cache)


def test_tensors_that_an_object_serialises_by_itself_follow_their_card(tmp_path):
    source = """
        import os, pickle, torch, devsafe, devsafe.sim
        from tests import receivers

        def receive(message, pipe):
            os.environ["CUDA_VISIBLE_DEVICES"] = "2,1,0"
            parcel = pickle.loads(message)
            found = [parcel.open().batch, parcel.open("cuda:1").batch, parcel.open("cpu").batch]
            pipe.send([(devsafe.sim.card_of(x), x.tolist()) for x in found])

        if __name__ == "__main__":
            message = pickle.dumps(devsafe.share(receivers.SavesItself(torch.ones(1, device="cuda:2"))))
            with receivers.running(receive, message) as (_, pipe):
                assert pipe.recv() == [(2, [1]), (1, [1]), (None, [1])]
            assert devsafe.sim.stats()[0].peak_bytes == 0
    """
    run_script(tmp_path, source, sim="--devices 3")


def test_a_card_parcel_that_is_staged_while_its_producer_exits(tmp_path):
    source = """
        import multiprocessing, os, torch, devsafe
        from devsafe._ipc._regions import sweep
        from tests.receivers import eventually

        def produce(queue):
            queue.put(devsafe.share(torch.ones(5000, device="cuda")))

        if __name__ == "__main__":
            context = multiprocessing.get_context("spawn")
            producer = context.Process(target=produce, args=(queue := context.Queue(),))
            producer.start()
            producer.join()
            sweep()
            parcel = queue.get()
            assert parcel.transport == "host" and parcel.open().sum() == 5000
            assert eventually(lambda: os.listdir() == ["script.py"])
    """
    run_script(tmp_path, source, sim="--platform wsl2", cwd=tmp_path, env={"DEVSAFE_SHM_DIR": str(tmp_path)})


def test_a_stored_parcel_from_a_card(tmp_path):
    source = """
        import pickle, torch, devsafe
        from tests.processes import ROOT

        parcel = pickle.loads((ROOT / "tests/library/parcel_format_1_from_a_card.pickle").read_bytes())
        batch = parcel.open()
        x = torch.arange(6.0, device="cuda:1").view(2, 3)
        torch.testing.assert_close([batch["card"], batch["turned"]], [x, x.t()], check_stride=True)
        assert (batch["card"].label, batch["mask"].tolist()) == ("kept", [True, False, True])
        assert batch["entries"].device == x.device and batch["entries"]["y"].tolist() == [1, 1]
        assert batch["sequence"].batch_sizes.tolist() == [1, 1] and batch["empty"][1].shape == (0,)
        devsafe.check_device(parcel.open("cuda:0"), "cuda:0")
    """
    run_script(tmp_path, source, sim="")


def test_through_ray(tmp_path, shared_ray):
    source = """
        import dataclasses, torch, devsafe
        from casebook.local_ray import join_ray

        @dataclasses.dataclass
        class Batch:
            x: torch.Tensor

        class Worker:
            def card(self):
                return devsafe.device_id("cuda:0")

            def read(self, parcel, device=None):
                try:
                    batch = parcel.open(device)
                except devsafe.DevsafeError as error:
                    return type(error).__name__
                assert isinstance(batch, Batch)
                return parcel.transport, str(batch.x.device), batch.x.tolist()

            def make(self, transport):
                return devsafe.share(Batch(torch.ones(2, device="cuda")), transport=transport)

        with join_ray() as ray:
            workers = [ray.remote(num_cpus=0, num_gpus=1)(Worker).remote() for _ in range(2)]
            cards = ray.get([worker.card.remote() for worker in workers])
            beside, elsewhere = workers if cards[0] == devsafe.device_id("cuda:1") else workers[::-1]
            batch = Batch(torch.arange(2.0, device="cuda:1"))

            for transport, arrives_as in [("auto", "copy"), ("ipc", "ipc"), ("host", "host")]:
                stored = ray.put(devsafe.share(batch, transport=transport))
                expected = arrives_as, "cuda:0", [0, 1]
                assert [ray.get(beside.read.remote(stored)) for _ in range(2)] == [expected] * 2
                found = ray.get(elsewhere.read.remote(stored, "cuda"))
                assert found == ("DeviceResolutionError" if transport == "ipc" else expected), found

            made = ray.get(beside.make.remote("host"))
            assert made.open().x.device == torch.device("cuda:1")
            assert ray.get(elsewhere.read.remote(made, "cpu")) == ("copy", "cpu", [1, 1])
    """
    run_script(tmp_path, source, sim="--devices 2", env=shared_ray)
