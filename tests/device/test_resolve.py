import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import devsafe
from tests.processes import LOOPBACK, run_script


def test_the_answer_ignores_the_thread_and_the_current_card(monkeypatch):
    last = torch.cuda.device_count() - 1
    monkeypatch.setenv("LOCAL_RANK", str(last))
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(devsafe.resolve_device).result() == torch.device("cuda", last)
    assert devsafe.resolve_device() == torch.device("cuda", last) and torch.cuda.current_device() == 0
    monkeypatch.delenv("LOCAL_RANK")
    torch.cuda.set_device(last)
    assert devsafe.resolve_device() == torch.device("cuda:0")


def test_each_card_has_an_identity_of_its_own():
    identities = [devsafe.device_id(index) for index in range(torch.cuda.device_count())]
    assert all(identities) and len(set(identities)) == len(identities)
    assert devsafe.device_id("cuda") == identities[0]
    with pytest.raises(devsafe.DeviceResolutionError, match="There is no"):
        devsafe.device_id(len(identities))


def test_resolving_starts_nothing_so_a_mask_can_still_be_set(tmp_path):
    """Also: a card keeps its identity under another index, and a mistaken mask is an error."""
    source = """
        import os, torch, devsafe

        assert devsafe.resolve_device() == torch.device("cuda:0")
        os.environ["CUDA_VISIBLE_DEVICES"] = "0,0"
        try:
            devsafe.resolve_device()
        except devsafe.DeviceResolutionError as error:
            print(error)
        assert not torch.cuda.is_initialized()

        # A driver that had started would ignore this.
        if os.fork() == 0:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
            os._exit(torch.cuda.is_available())
        assert os.wait()[1] == 0

        # And a fork would be unable to use a card.
        os.environ["CUDA_VISIBLE_DEVICES"] = "GPU-" + os.environ["CARD"]
        device = devsafe.resolve_device()
        if os.fork() == 0:
            assert torch.ones(2, device=device).sum() == 2 and devsafe.device_id(device) == os.environ["CARD"]
            os._exit(0)
        assert os.wait()[1] == 0
    """
    card = devsafe.device_id(torch.cuda.device_count() - 1)
    assert "CUDA_VISIBLE_DEVICES='0,0': a repeated" in run_script(tmp_path, source, env={"CARD": card}).stdout


def test_a_mask_set_after_the_runtime_started_is_reported(monkeypatch):
    """pytorch/pytorch#159641."""
    torch.cuda.init()
    monkeypatch.setitem(os.environ, "CUDA_VISIBLE_DEVICES", "0" if torch.cuda.device_count() > 1 else "")
    with pytest.raises(devsafe.DeviceResolutionError, match=r"CUDA_VISIBLE_DEVICES='0?' was set too late"):
        devsafe.resolve_device()


def test_a_mask_set_after_a_mere_query_is_reported_if_the_driver_ignores_it(tmp_path):
    """is_available() starts a real driver, and torch keeps no record of that."""
    source = """
        import os, torch, devsafe

        assert torch.cuda.is_available()
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        try:
            print(devsafe.resolve_device())
        except devsafe.DeviceResolutionError as error:
            print(error)
        print("ignored" if torch.cuda.is_available() else "obeyed")
    """
    answer, mask = run_script(tmp_path, source).stdout.splitlines()
    assert "set too late" in answer if mask == "ignored" else answer == "cpu"


def test_ranks_with_a_process_group_and_no_launcher(two_cards, tmp_path):
    """Each pair of ranks is started as mp.spawn starts them, but forked, which is quicker."""
    source = """
        import json, os, warnings, torch, devsafe
        import torch.distributed as dist
        from concurrent.futures import ThreadPoolExecutor

        def ask():
            with warnings.catch_warnings(record=True, action="always") as caught:
                index = devsafe.resolve_device().index
            if caught:
                assert "LOCAL_RANK" in str(caught[0].message)
                return f"{index}, warned"
            return index

        def work(rank, case, results):
            if case == "inside sbatch":
                os.environ.update(SLURM_LOCALID="0", SLURM_PROCID="0")
            if case == "a mask each":
                os.environ["CUDA_VISIBLE_DEVICES"] = str(rank)
            if case.startswith("remote"):
                os.environ["MASTER_ADDR"] = "another-node"  # Never looked up: the ranks meet through a file.
            if case.endswith("as advised"):
                os.environ["LOCAL_RANK"] = str(rank)
            if case == "remote, one per node":
                os.environ.update(RANK=str(rank), WORLD_SIZE="2")
                torch.cuda.set_device(0)
            if not case.startswith("no group"):
                dist.init_process_group("gloo", store=dist.FileStore(case, 2), rank=rank, world_size=2)
            if case == "remote, selected":
                torch.cuda.set_device(rank)
            if case == "selected in reverse":
                torch.cuda.set_device(1 - rank)
            first = ask()
            torch.cuda.init()
            assert ask() == ThreadPoolExecutor(1).submit(ask).result() == first
            results.put((rank, first))
            if dist.is_initialized():
                dist.barrier()

        answers, results = {}, torch.multiprocessing.get_context("fork").SimpleQueue()
        for case in json.loads(os.environ["CASES"]):
            inherited = json.loads(os.environ["INHERITED"]).get(case, {})
            os.environ.update(inherited)
            torch.multiprocessing.start_processes(work, (case, results), nprocs=2, start_method="fork")
            for name in inherited:
                del os.environ[name]
            answers[case] = [answer for _, answer in sorted(results.get() for _ in range(2))]
        print(json.dumps(answers))
    """
    expected = {
        "plain": [0, 1],
        "inside sbatch": [0, 1],
        "a mask each": [0, 0],
        "remote": [0, "0, warned"],
        "remote, as advised": [0, 1],
        "remote, selected": [0, 1],
        # Card 0 is also every thread's default, so rank 1 cannot tell that it was chosen.
        "selected in reverse": [1, "0, warned"],
        "remote, one per node": [0, "0, warned"],
        "inherited 0": [0, "0, warned"],
        "inherited 1": ["1, warned", 1],
        "remote, under torchrun": [0, "0, warned"],
        "inherited, as advised": [0, 1],
        "no group": ["0, warned", "0, warned"],
        "no group, inside sbatch": ["0, warned", "0, warned"],
        "no group, as advised": [0, 1],
    }
    inherited = {
        "inherited 0": {"LOCAL_RANK": "0"},
        "inherited 1": {"LOCAL_RANK": "1"},
        "remote, under torchrun": {"LOCAL_RANK": "0", "RANK": "0", "WORLD_SIZE": "1"},
        "inherited, as advised": {"LOCAL_RANK": "0", "RANK": "0"},
        "no group, inside sbatch": {"SLURM_LOCALID": "0"},
    }
    env = {"CASES": json.dumps(list(expected)), "INHERITED": json.dumps(inherited)}
    done = run_script(tmp_path, source, env=LOOPBACK | env, cwd=tmp_path)
    assert json.loads(done.stdout.splitlines()[-1]) == expected


def test_a_rank_gets_the_card_that_its_group_is_bound_to(two_cards, tmp_path):
    source = """
        import os, warnings, torch, devsafe
        import torch.distributed as dist

        warnings.filterwarnings("error", ".*may get the same device")
        rank = int(os.fork() == 0)
        card = torch.device("cuda", 1 - rank)
        dist.init_process_group("nccl", store=dist.FileStore("store", 2), rank=rank, world_size=2, device_id=card)
        assert devsafe.resolve_device() == card
        dist.destroy_process_group()
        if rank:
            os._exit(0)
        assert os.wait()[1] == 0
    """
    run_script(tmp_path, source, env=LOOPBACK, cwd=tmp_path, timeout=120)


def test_separate_programs_that_meet_on_this_machine_get_a_card_each(two_cards, tmp_path):
    """pytorch/pytorch#50921. They have no launcher's variables, and are no children of multiprocessing."""
    source = """
        import os, warnings, devsafe
        import torch.distributed as dist
        from devsafe._core.placement import _job

        server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        rank = int(os.fork() == 0)
        answers = []
        for way in "file", "address", "a file on a network":
            if way == "a file on a network":
                _job._file_system = lambda _: "nfs4"
            store = dist.TCPStore("127.0.0.1", server.port) if way == "address" else dist.FileStore(way, 2)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
            _job._last_index.clear()
            with warnings.catch_warnings(record=True, action="always") as caught:
                answers.append((devsafe.resolve_device().index, len(caught)))
            dist.barrier()
            dist.destroy_process_group()
        if rank:
            print(answers, flush=True)
            os._exit(0)
        assert answers == [(0, 0)] * 3 and os.wait()[1] == 0
    """
    out = run_script(tmp_path, source, env=LOOPBACK, cwd=tmp_path).stdout
    assert out.splitlines()[-1] == "[(1, 0), (1, 0), (0, 1)]"  # gloo prints too, in torch 2.9.


def test_only_the_children_of_spawn_are_warned_that_they_have_no_rank(two_cards, tmp_path):
    source = """
        import multiprocessing, warnings, torch, devsafe

        def count_warnings(*rank):
            with warnings.catch_warnings(record=True, action="always") as caught:
                assert devsafe.resolve_device().index == 0
            print(len(caught), flush=True)

        if __name__ == "__main__":
            torch.multiprocessing.spawn(count_warnings)
            helper = multiprocessing.get_context("fork").Process(target=count_warnings)
            helper.start()
            helper.join()
            count_warnings()
    """
    assert run_script(tmp_path, source).stdout.split() == ["1", "0", "0"]
