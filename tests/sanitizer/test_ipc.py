"""The rules on tensors that cross processes, on simulated platforms."""

import pytest

from tests.sanitizer.checking import check, where

UNSAFE = """
    import pytest, torch, devsafe
    from devsafe.sanitizer import SanitizerError

    device = torch.accelerator.current_accelerator()
    bystander = torch.ones(4, device=device)
    policy = torch.nn.Linear(2, 2, device=device)
    context = torch.multiprocessing.get_context("spawn")
    queue = context.Queue()
    with pytest.raises(SanitizerError):
        queue.put({"policy": policy})
    with pytest.raises(SanitizerError):
        context.Process(target=print, args=(policy,)).start()
    assert bystander.sum() == 4 and policy.weight.any()

    queue.put([bystander.cpu(), devsafe.share(bystander)])
    host, parcel = queue.get()
    assert host.sum() == parcel.open().sum() == 4
"""


@pytest.mark.parametrize("options", ["--platform wsl2", "--platform container", "--backend mps --devices 1"])
def test_an_unsafe_export_is_stopped_before_the_damage(tmp_path, options):
    found = check(tmp_path, UNSAFE, options)["findings"]
    made = "policy = torch.nn.Linear(2, 2, device=device)"
    assert [(finding["rule"], *where(finding)) for finding in found] == [
        ("unsafe-export", 'queue.put({"policy": policy})', made),
        ("unsafe-export", "context.Process(target=print, args=(policy,)).start()", made),
    ]


MASKS = """
    import os, torch, devsafe

    def receive(queue):
        assert queue.get().sum() == 2, "same card"
        assert queue.get().open().sum() == 2, "by its UUID"
        queue.get(), "another card"

    if __name__ == "__main__":
        context = torch.multiprocessing.get_context("spawn")
        queue = context.SimpleQueue()
        first, second = torch.ones(2, device="cuda:0"), torch.ones(2, device="cuda:1")
        parcel = devsafe.share(second)
        queue.put(first)
        queue.put(parcel)
        queue.put(second)
        os.environ["CUDA_VISIBLE_DEVICES"] = "0,2,1"
        child = context.Process(target=receive, args=(queue,))
        child.start()
        child.join()
        assert child.exitcode == 0
"""


def test_on_linux_only_the_tensor_received_as_another_card_is_reported(tmp_path):
    (finding,) = check(tmp_path, MASKS, "--devices 3")["findings"]
    assert finding["rule"] == "mislabelled-import"
    assert where(finding) == ['queue.get(), "another card"', "queue.put(second)"]


def test_an_import_that_the_driver_refuses_is_one_finding_with_its_cause(tmp_path):
    source = MASKS.replace("exitcode == 0", "exitcode == 1")
    (finding,) = check(tmp_path, source, "--devices 3 --no-peer-access")["findings"]
    assert finding["rule"] == "mislabelled-import"
