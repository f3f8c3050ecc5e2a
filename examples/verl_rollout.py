"""A rollout for verl 0.9 that needs no GPU and no inference engine: Transformers samples on the host.

Copy this file to a folder on PYTHONPATH. Then set VERL_USE_EXTERNAL_MODULES=verl_rollout and
actor_rollout_ref.rollout.name=host. It suits tiny text models, with whole weights and not LoRA adapters.

With +actor_rollout_ref.rollout.engine_kwargs.host.save_to=FOLDER it keeps each version of the weights that it
is sent, as FOLDER/STEP.safetensors.
"""

import random
from collections import Counter
from typing import Any

import ray
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, GenerationConfig
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.rollout import base
from verl.workers.rollout.replica import RolloutReplica, RolloutReplicaRegistry, TokenOutput


def server_name(replica_rank: int) -> str:
    return f"host_rollout_{replica_rank}"


class Server:
    """One replica's copy of the model. It answers one request at a time."""

    def __init__(self, model_config: Any, config: Any) -> None:
        self.model = AutoModelForCausalLM.from_config(model_config, dtype=torch.float32).eval()
        self.config = config
        self.version: int | None = None
        self.requests: Counter[tuple[int, ...]] = Counter()

    def load(self, weights: dict[str, torch.Tensor], version: int) -> None:
        self.model.load_state_dict(weights)
        self.version = version
        self.requests.clear()
        if folder := self.config.engine_kwargs.get("host", {}).get("save_to"):
            save_file(weights, f"{folder}/{version}.safetensors")

    def generate(self, prompt_ids: list[int], sampling_params: dict[str, Any], **request: Any) -> TokenOutput:
        # Requests arrive in any order. With this seed a prompt still gets the same answers in every run.
        self.requests[tuple(prompt_ids)] += 1
        occasion = (self.config.seed, self.version, prompt_ids, self.requests[tuple(prompt_ids)])
        torch.manual_seed(random.Random(str(occasion)).getrandbits(63))

        settings = GenerationConfig(
            max_new_tokens=sampling_params.get("max_tokens", self.config.response_length),
            return_dict_in_generate=True,
            output_scores=True,
        )
        if sampling_params["temperature"] > 0:
            settings.do_sample = True
            settings.temperature = float(sampling_params["temperature"])
            settings.top_p = sampling_params["top_p"]
            settings.top_k = max(sampling_params["top_k"], 0)  # For no limit, verl says -1.
        prompt = torch.tensor([prompt_ids])
        output = self.model.generate(prompt, settings, attention_mask=torch.ones_like(prompt))
        tokens = output.sequences[0, len(prompt_ids) :]
        log_probs = torch.cat(output.scores).log_softmax(-1).gather(-1, tokens[:, None])
        return TokenOutput(
            token_ids=tokens.tolist(),
            log_probs=log_probs.flatten().tolist(),
            stop_reason="completed",
            extra_fields={"global_steps": self.version},
        )


class Replica(RolloutReplica):
    """The trainer's handle on a server. `self.servers` stays empty, so sleeping and waking do nothing."""

    async def launch_servers(self) -> None:
        name = server_name(self.replica_rank)
        model_config = omega_conf_to_dataclass(self.model_config).hf_config
        self._server_handle = ray.remote(Server).options(name=name).remote(model_config, self.config)
        self._server_address = name


class Rollout(base.BaseRollout):
    """Lives in each of verl's workers, and passes the new weights to the server."""

    def __init__(self, config: Any, model_config: Any, device_mesh: Any, replica_rank: int = -1) -> None:
        super().__init__(config, model_config, device_mesh)
        self.replica_rank = replica_rank  # verl gives it only to workers that do not train

    async def update_weights(self, weights: Any, global_steps: int, **options: Any) -> None:
        if options.get("peft_config"):
            raise ValueError(
                "This rollout cannot load adapters. Set actor_rollout_ref.model.lora.merge=True."
            )
        # Every rank must read them all, since reading gathers the shards. A checkpoint engine reuses its buffer.
        if hasattr(weights, "__aiter__"):
            state = {name: tensor.to("cpu", copy=True) async for name, tensor in weights}
        else:
            state = {name: tensor.to("cpu", copy=True) for name, tensor in weights}

        ranks = self.config.tensor_model_parallel_size * self.config.data_parallel_size
        replica_rank, rank_in_replica = divmod(torch.distributed.get_rank(), ranks)
        if self.replica_rank >= 0:
            replica_rank = self.replica_rank
        if rank_in_replica == 0:
            await ray.get_actor(server_name(replica_rank)).load.remote(state, global_steps)

    async def resume(self, tags: list[str]) -> None:
        """It has no GPU memory to take back."""

    async def release(self) -> None:
        """It has no GPU memory to give up."""


RolloutReplicaRegistry.register("host", lambda: Replica)
base._ROLLOUT_REGISTRY["host", "async"] = f"{__name__}.Rollout"  # verl has no public way to add one
