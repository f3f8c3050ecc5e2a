"""`share` on the platforms where handles fail, on other backends, and through Ray."""

import pytest

from tests.processes import run_ranks, run_script

STAGED = """
    import warnings, pytest, torch, devsafe
    from tests import receivers

    if __name__ == "__main__":
        device, reason = {device!r}, {reason!r}
        bystander = torch.full((8,), 7.0, device=device)
        x = torch.arange(8.0, device=device)
        with receivers.CONTEXT.Pool(1) as pool, warnings.catch_warnings(action="error"):
            found = receivers.by_every_route(lambda: devsafe.share(dict(x=x)), pool)
            assert list(found.values()) == [dict(x=(device, list(range(8))))] * 4, found
            update = devsafe.share(dict(x=x + 1), transport="host")
            assert update.transport == "host"
            assert pool.apply(receivers.read, (update,)) == dict(x=(device, list(range(1, 9))))
        with pytest.raises(devsafe.DevsafeError, match=reason):
            devsafe.share(x, transport="ipc")
        assert x.tolist() == list(range(8)) and bystander.tolist() == [7] * 8
"""


@pytest.mark.parametrize(
    ("sim", "device", "reason"),
    [
        ("--platform wsl2", "cuda:1", "damaged the exporter"),
        ("--platform container", "cuda:1", "expandable_segments:True"),
        ("--backend mps --devices 1", "mps:0", "no device handles for mps"),
    ],
    ids=["rl#3985, pytorch#149155, pytorch#136200", "pytorch#165685", "rl#2858"],
)
def test_auto_stages_on_the_host_and_harms_nothing(tmp_path, sim, device, reason):
    env = {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}
    run_script(tmp_path, STAGED.format(device=device, reason=reason), sim=sim, env=env)


def test_a_default_parcel_costs_one_download_and_no_probe_and_no_card_memory(tmp_path):
    source = """
        import pickle, sys, torch, devsafe, devsafe.sim
        from multiprocessing.reduction import ForkingPickler

        sys.executable = "absent"
        x = torch.arange(2.0**18, device="cuda")
        for dumps in pickle.dumps, ForkingPickler.dumps, ForkingPickler.dumps:
            before = devsafe.sim.stats()[0]
            torch.cuda.reset_peak_memory_stats()
            parcel = pickle.loads(dumps(devsafe.share(x)))
            assert torch.cuda.max_memory_allocated() == x.nbytes
            assert devsafe.sim.stats()[0].copies - before.copies == 1
            assert parcel.transport == "copy" and parcel.open().equal(x)
    """
    run_script(tmp_path, source, sim="")


def test_expandable_segments_that_a_call_has_switched_on_get_a_probe_of_their_own(tmp_path):
    source = """
        import sys, pytest, torch, devsafe

        torch._C._accelerator_setAllocatorSettings("garbage_collection_threshold:0.8")
        x = torch.ones(4, device="cuda")
        devsafe.share(x, transport="ipc")
        sys.executable = "absent"  # From here on only an answer that the process has already can be a yes.
        devsafe.share(x, transport="ipc")
        for settings in "expandable_segments:True", "garbage_collection_threshold:0.8":
            torch._C._accelerator_setAllocatorSettings(settings)
        with pytest.raises(devsafe.DevsafeError, match="could not run.*expandable_segments:True"):
            devsafe.share(x, transport="ipc")
    """
    run_script(tmp_path, source, sim="")


def test_share_does_not_wait_for_a_receive_that_is_posted(tmp_path):
    source = """
        import datetime, torch, torch.distributed as dist, devsafe

        torch.cuda.set_device(devsafe.resolve_device())
        dist.init_process_group("nccl", timeout=datetime.timedelta(seconds=60))
        replies, job = dist.new_group(backend="gloo"), torch.ones(4, device="cuda")
        if dist.get_rank() == 1:
            dist.recv(job, 0)
            result = {"on the GPU": job + 1, "downloading": (job + 2).to("cpu", non_blocking=True)}
            next_job = dist.irecv(job, 0)
            dist.send_object_list([devsafe.share(result)], 0, group=replies)
            next_job.wait()
        else:
            dist.send(job, 1)
            dist.recv_object_list(parcels := [None], 1, group=replies)
            assert [x.tolist() for x in parcels[0].open("cpu").values()] == [[2] * 4, [3] * 4]
            dist.send(job, 1)
        torch.cuda.synchronize()
        dist.destroy_process_group()
    """
    run_ranks(tmp_path, source, 2, sim="--devices 2")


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


def test_a_card_parcel_outlives_its_producer(tmp_path):
    source = """
        import multiprocessing, os, torch, devsafe

        def produce(queue):
            queue.put(devsafe.share(torch.ones(5000, device="cuda")))

        if __name__ == "__main__":
            context = multiprocessing.get_context("spawn")
            producer = context.Process(target=produce, args=(queue := context.Queue(),))
            producer.start()
            producer.join()
            parcel = queue.get()
            assert parcel.open().sum() == 5000 and os.listdir() == ["script.py"]
    """
    run_script(tmp_path, source, sim="", cwd=tmp_path, env={"DEVSAFE_SHM_DIR": str(tmp_path)})


def test_a_stored_parcel_from_a_card(tmp_path):
    source = """
        import pickle, torch, devsafe
        from tests.processes import ROOT

        parcel = pickle.loads((ROOT / "tests/library/sharing/parcel_format_1_from_a_card.pickle").read_bytes())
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
        from tests.ray_nodes import ray_job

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

        with ray_job() as ray:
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
