import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import devsafe
from tests.processes import run_script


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
