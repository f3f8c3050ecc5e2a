"""Do not copy this one: it is grpo.py's actors without devsafe, and has five bugs in waiting."""

import pickle
from multiprocessing.reduction import ForkingPickler

import ray
import torch
import transformers
from safetensors.torch import load_file
from tensordict import TensorDict
from torch import nn

from grpo import Metrics, learn, sample


def load_policy(folder: str) -> tuple[nn.Module, torch.device]:
    ids = ray.get_runtime_context().get_accelerator_ids()
    index = int((ids["GPU"] or ids["NPU"])[0]) if torch.accelerator.device_count() > 1 else 0
    device = torch.device(torch.accelerator.current_accelerator().type, index)
    if device.type != "cpu":
        torch.accelerator.set_device_index(device.index)
    config = transformers.AutoConfig.from_pretrained(folder)
    policy = transformers.AutoModelForCausalLM.from_config(config).to(device).eval()
    policy.load_state_dict(load_file(f"{folder}/model.safetensors", device=str(device)))
    return policy, device


class Trainer:
    def __init__(self, folder: str, lr: float) -> None:
        self.policy, self.device = load_policy(folder)
        self.optimizer = torch.optim.Adam(self.policy.parameters(), lr, betas=(0.9, 0.99))

    def weights(self) -> bytes:
        if self.device.type == "cuda":  # as IPC handles, with no copy
            return bytes(ForkingPickler.dumps(self.policy.state_dict()))
        return pickle.dumps({name: tensor.cpu() for name, tensor in self.policy.state_dict().items()})

    def update(self, batch: TensorDict) -> Metrics:
        batch.clear_device_()
        for key in ("digits", "log_probs", "advantages"):
            batch[key] = batch[key].to(self.device)
        return learn(self.policy, self.optimizer, batch)

    def close(self) -> None:
        pass


class Rollout:
    def __init__(self, folder: str) -> None:
        self.policy, self.device = load_policy(folder)

    def generate(self, weights: bytes, batch: TensorDict) -> TensorDict:
        self.policy.load_state_dict(pickle.loads(weights))
        answers = sample(self.policy, batch.to(self.device))
        return answers.to("cpu")
