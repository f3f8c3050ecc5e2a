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
        from devsafe._sharing import _ipc_probe

        assert _ipc_probe.probe_ipc("cuda:0").works
        (record,) = pathlib.Path(os.environ["XDG_CACHE_HOME"], "devsafe").glob("ipc-*.json")

        def works_in_a_new_process(device, **options):
            _ipc_probe._verdicts.clear()
            return _ipc_probe.probe_ipc(device, **options).works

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
        assert "could not run" in _ipc_probe.probe_ipc("cuda:0").reason
        assert list(record.parent.glob("ipc-*")) == [record]
    """
    done = run_script(tmp_path, source, sim="", env=new_cache)
    assert json.loads(done.stdout)["format"] == 1


def test_through_ray(tmp_path):
    source = """
        import dataclasses, torch, devsafe
        from casebook.local_ray import local_ray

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

        with local_ray(num_cpus=1, num_gpus=2) as ray:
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
    run_script(tmp_path, source, sim="--devices 2")
