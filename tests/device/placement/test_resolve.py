import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import devsafe
from tests.processes import LOOPBACK, run_script


def test_a_launchers_answer_ignores_the_thread_and_the_current_card(monkeypatch):
    last = torch.cuda.device_count() - 1
    monkeypatch.setenv("LOCAL_RANK", str(last))
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(devsafe.resolve_device).result() == torch.device("cuda", last)
    assert devsafe.resolve_device() == torch.device("cuda", last) and torch.cuda.current_device() == 0
    monkeypatch.setenv("LOCAL_RANK", "0")
    torch.cuda.set_device(last)
    assert devsafe.resolve_device() == torch.device("cuda:0")


def test_a_lone_process_follows_set_device_and_a_new_thread_does_not_fall_back(two_cards, tmp_path):
    source = """
        import pytest, torch, devsafe
        from concurrent.futures import ThreadPoolExecutor

        pool = ThreadPoolExecutor(1)
        assert devsafe.resolve_device().index == pool.submit(devsafe.resolve_device).result().index == 0
        torch.cuda.set_device(1)
        assert devsafe.resolve_device().index == 1
        with pytest.raises(devsafe.DeviceResolutionError, match="only in the thread that called it"):
            pool.submit(devsafe.resolve_device).result()
        pool.submit(torch.cuda.set_device, 1)
        assert pool.submit(devsafe.resolve_device).result().index == 1
    """
    run_script(tmp_path, source)


def test_each_card_has_an_identity_of_its_own():
    identities = [devsafe.device_id(index) for index in range(torch.cuda.device_count())]
    assert all(identities) and len(set(identities)) == len(identities)
    assert devsafe.device_id("cuda") == identities[0]
    with pytest.raises(devsafe.DeviceResolutionError, match=r"cuda:\d+"):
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
    assert "CUDA_VISIBLE_DEVICES='0,0'" in run_script(tmp_path, source, env={"CARD": card}).stdout


def test_a_mask_set_after_the_runtime_started_is_reported(monkeypatch):
    """pytorch/pytorch#159641."""
    torch.cuda.init()
    monkeypatch.setitem(os.environ, "CUDA_VISIBLE_DEVICES", "0" if torch.cuda.device_count() > 1 else "")
    with pytest.raises(devsafe.DeviceResolutionError, match=r"CUDA_VISIBLE_DEVICES='0?'.* late"):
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
    assert "CUDA_VISIBLE_DEVICES=''" in answer if mask == "ignored" else answer == "cpu"


CHILDREN = """
    import json, os, torch, devsafe
    import torch.distributed as dist
    from devsafe import resolve_device
    from concurrent.futures import ThreadPoolExecutor

    def ask():
        try:
            return resolve_device().index
        except devsafe.DeviceResolutionError as error:
            assert "LOCAL_RANK" in str(error)
            return "refused"

    def work(rank, steps, store, results):
        if "a mask each" in steps:
            os.environ["CUDA_VISIBLE_DEVICES"] = str(rank)
        if "LOCAL_RANK" in steps:
            os.environ["LOCAL_RANK"] = str(rank)
        if "RANK" in steps:
            os.environ.update(RANK=str(rank), WORLD_SIZE="2")
        if "group" in steps:
            dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)
        if "select" in steps:
            torch.cuda.set_device(rank)
        if "select in reverse" in steps:
            torch.cuda.set_device(1 - rank)
        if "use the default" in steps:
            torch.ones(1).cuda()
        first = ask()
        if first != "refused":
            torch.ones(1, device=f"cuda:{first}")
            assert ask() == first and ThreadPoolExecutor(1).submit(ask).result() in (first, "refused")
        results.put((rank, first))
        if dist.is_initialized():
            dist.barrier()

    def parent(inherited, steps, store):
        os.environ.update(inherited)
        context = torch.multiprocessing.get_context("fork")
        results = context.SimpleQueue()
        if "unset in the parent" in steps:
            del os.environ["LOCAL_RANK"]
        if "after another child" in steps:
            context.Process()
        torch.multiprocessing.start_processes(work, (steps, store, results), nprocs=2, start_method="fork")
        print("answers", json.dumps([answer for _, answer in sorted(results.get() for _ in range(2))]), flush=True)

    for number, (inherited, steps) in enumerate(json.loads(os.environ["CASES"])):
        if os.fork() == 0:  # so that each case has its parent's first children
            parent(inherited, steps, f"store{number}")
            os._exit(0)
        assert os.wait()[1] == 0
"""
FIRST_RANK = {"LOCAL_RANK": "0", "RANK": "0", "WORLD_SIZE": "2"}
SECOND_RANK = {"LOCAL_RANK": "1", "RANK": "1", "WORLD_SIZE": "2"}
SBATCH = {"SLURM_LOCALID": "0", "SLURM_PROCID": "0"}
REFUSED = "refused"


def test_two_children_get_a_gpu_each_or_are_refused(two_cards, tmp_path):
    """They are started as mp.spawn starts them, but forked, which is quicker."""
    # What they inherit, what each does before it asks, and their answers.
    cases = [
        ({}, [], [REFUSED, REFUSED]),
        ({}, ["LOCAL_RANK", "after another child"], [0, 1]),
        ({}, ["a mask each"], [0, 0]),
        ({}, ["RANK"], [0, 1]),
        ({}, ["group"], [0, 1]),
        ({}, ["select"], [0, 1]),
        ({}, ["select", "after another child"], [REFUSED, 1]),
        ({}, ["group", "select", "after another child"], [0, 1]),
        ({}, ["group", "select in reverse"], [1, REFUSED]),
        ({}, ["use the default"], [0, REFUSED]),
        ({}, ["group", "use the default"], [0, REFUSED]),
        (SBATCH, [], [0, REFUSED]),
        (SBATCH, ["group"], [0, 1]),
        (FIRST_RANK, [], [0, REFUSED]),
        (FIRST_RANK, ["LOCAL_RANK"], [0, 1]),
        (FIRST_RANK, ["LOCAL_RANK", "after another child"], [REFUSED, 1]),
        (FIRST_RANK, ["LOCAL_RANK", "after another child", "unset in the parent"], [0, 1]),
        (FIRST_RANK, ["select"], [0, 1]),
        (FIRST_RANK, ["group"], [0, 1]),
        (SECOND_RANK, [], [REFUSED, 1]),
        (SECOND_RANK, ["use the default"], [REFUSED, 1]),
        (SECOND_RANK, ["group"], [REFUSED, 1]),
        (SECOND_RANK, ["LOCAL_RANK"], [0, 1]),
    ]
    env = LOOPBACK | {"CASES": json.dumps([case[:2] for case in cases])}
    lines = run_script(tmp_path, CHILDREN, env=env, cwd=tmp_path).stdout.splitlines()
    answers = [json.loads(line.removeprefix("answers")) for line in lines if line.startswith("answers")]
    assert [(*case[:2], answer) for case, answer in zip(cases, answers, strict=True)] == cases


def test_importing_devsafe_is_enough_to_tell_a_childs_own_rank_from_its_parents(two_cards, tmp_path):
    source = """
        import multiprocessing, os, devsafe

        def work(own):
            os.environ.update(own)
            try:
                print(devsafe.resolve_device(), flush=True)
            except devsafe.DeviceResolutionError:
                print("refused", flush=True)

        if __name__ == "__main__":
            os.environ["LOCAL_RANK"] = "1"
            for method, own in ("spawn", {}), ("spawn", {"LOCAL_RANK": "0"}), ("fork", {"LOCAL_RANK": "0"}):
                child = multiprocessing.get_context(method).Process(target=work, args=(own,))
                child.start()
                child.join()
    """
    assert run_script(tmp_path, source).stdout.split() == ["refused", "cuda:0", "cuda:0"]


def test_a_rank_gets_the_card_that_its_group_is_bound_to(two_cards, tmp_path):
    source = """
        import os, torch, devsafe
        import torch.distributed as dist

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
