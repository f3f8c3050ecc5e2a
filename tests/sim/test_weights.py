"""Weight sync where device handles fail."""

import pytest

from tests.processes import run_script

SYNC = """
import multiprocessing, sys, torch, devsafe

def work(name, device):
    model = torch.nn.Linear(4, 4).to(device)
    subscriber = devsafe.WeightSubscriber(name, model)
    while subscriber.version < 2:
        version = subscriber.pull(timeout=60)
        assert model.weight.device == torch.device(device) and model.weight.eq(version).all()

if __name__ == "__main__":
    device = "DEVICE"
    model, bystander = torch.nn.Linear(4, 4).to(device), torch.ones(4, device=device)
    with devsafe.WeightPublisher(model) as publisher:
        worker = multiprocessing.get_context("spawn").Process(target=work, args=(publisher.name, device))
        worker.start()
        for version in 1, 2:
            model.weight.data.fill_(version)
            publisher.publish()
        worker.join()
    assert worker.exitcode == 0 and model.weight.eq(2).all() and bystander.eq(1).all()
"""


@pytest.mark.parametrize(
    ("machine", "device"),
    [("--platform wsl2", "cuda:1"), ("--backend npu", "npu:1"), ("--backend mps --devices 1", "mps:0")],
)
def test_a_worker_gets_the_weights_and_the_trainer_keeps_its_own(tmp_path, machine, device):
    run_script(tmp_path, SYNC.replace("DEVICE", device), sim=machine)
