"""Workers in verl's style, on a running Ray cluster with two GPUs: python ray_worker.py [FOLDER]

FOLDER takes a temporary checkpoint. On a cluster of several nodes, name one that all of them can read.
"""

import sys
import tempfile
from pathlib import Path

import ray
import torch
from safetensors.torch import save_file
from tensordict import TensorDict
from torch import nn

import devsafe
from devsafe.relay import Relay

WORKERS, VOCABULARY = 2, 32


def make_model() -> nn.Module:
    return nn.Sequential(nn.Embedding(VOCABULARY, 16), nn.Linear(16, VOCABULARY), nn.LogSoftmax(-1))


@ray.remote(num_gpus=1)
class Worker:
    def __init__(self, checkpoint: str, channel: str) -> None:
        self.device = devsafe.resolve_device()
        torch.accelerator.set_device_index(self.device.index)
        with torch.device("meta"):
            self.model = make_model()
        self.model.load_state_dict(devsafe.load(checkpoint), assign=True)
        self.subscriber = devsafe.WeightSubscriber(channel, self.model, timeout=60)

    def gpu(self) -> str | None:
        return devsafe.device_id(next(self.model.parameters()).device)

    def update_weights(self, version: int) -> None:
        if self.subscriber.pull(timeout=60, at_least=version) is None:
            raise TimeoutError(f"Version {version} of the weights did not arrive.")

    def compute_log_prob(self, batch: TensorDict) -> TensorDict:
        batch = devsafe.move(batch, self.device)
        with torch.no_grad():
            output = TensorDict({"log_probs": self.model(batch["tokens"])}, batch.batch_size)
        return devsafe.move(output, "cpu")


def check_against(model: nn.Module, workers: list) -> None:
    batch = TensorDict({"tokens": torch.randint(VOCABULARY, (8, 5))}, [8])
    chunks = zip(workers, batch.chunk(WORKERS), strict=True)
    output = torch.cat(ray.get([worker.compute_log_prob.remote(chunk) for worker, chunk in chunks]))
    torch.testing.assert_close(output["log_probs"], model(batch["tokens"]))


def main(folder: str | None = None) -> None:
    model = make_model()  # It stands in for the trainer, and is the CPU reference.
    with (
        tempfile.TemporaryDirectory(dir=folder) as checkpoint,
        devsafe.WeightPublisher(model) as publisher,
        Relay(publisher.name),
    ):
        save_file(model.state_dict(), Path(checkpoint, "model.safetensors"))
        publisher.publish()
        workers = [Worker.remote(str(Path(checkpoint).resolve()), publisher.name) for _ in range(WORKERS)]
        gpus = set(ray.get([worker.gpu.remote() for worker in workers]))
        assert len(gpus) == WORKERS
        check_against(model, workers)

        nn.init.normal_(model[1].weight)  # Your training step goes here.
        version = publisher.publish()
        ray.get([worker.update_weights.remote(version) for worker in workers])
        check_against(model, workers)
    print(f"{WORKERS} workers on {len(gpus)} GPUs match the CPU, before and after a weight update.")


if __name__ == "__main__":
    ray.init(address="auto")
    main(*sys.argv[1:])
