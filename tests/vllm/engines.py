"""Tiny Qwen3 models in vLLM's `LLM` and in its server, and what their parameters must hold."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
import time

import pytest
import requests
import torch
from transformers import Qwen3Config, Qwen3ForCausalLM, Qwen3MoeConfig, Qwen3MoeForCausalLM
from vllm import LLM, SamplingParams
from vllm.config import WeightTransferConfig

from devsafe import WeightPublisher
from devsafe.integrations.vllm import sync

# vLLM pads this vocabulary to 256 rows. Biases take another path through its reload than weights do.
SIZES = {"vocab_size": 250, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "attention_bias": True}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
FUSED = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PROMPT = [7] * 300
WORKER = "tests.vllm.worker.Worker"


def train(model):
    for parameter in model.parameters():
        parameter.data.copy_(torch.randn(parameter.shape))
    return model


def shard(weights, name, rank, ranks):
    """What vLLM's parameter `name` must hold on `rank`."""
    for fused, parts in FUSED.items():
        if fused in name:
            return torch.cat([weights[name.replace(fused, part)].chunk(ranks)[rank] for part in parts])
    if name.endswith(("o_proj.weight", "down_proj.weight")):
        return weights[name].chunk(ranks, dim=1)[rank]
    if name.endswith(("embed_tokens.weight", "lm_head.weight")):
        return torch.nn.functional.pad(weights[name], (0, 0, 0, 6)).chunk(ranks)[rank]
    return weights[name]


def expert_shard(weights, name, index, count, whole_experts):
    """What worker `index` of `count` must hold: some of the experts, or a slice of each."""
    layer = name.partition(".experts.")[0]
    if name.endswith("w13_weight"):
        gate_up = weights[f"{layer}.experts.gate_up_proj"]
        if whole_experts:
            return gate_up.chunk(count)[index]
        return torch.cat([half.chunk(count, dim=1)[index] for half in gate_up.chunk(2, dim=1)], dim=1)
    return weights[f"{layer}.experts.down_proj"].chunk(count, dim=0 if whole_experts else 2)[index]


class Engine:
    """`llm` is what `sync` takes. `experts` is None for a dense model, or "sliced" or "whole"."""

    def __init__(self, folder, *, ranks=1, replicas=1, tied=False, experts=None):
        self.folder, self.ranks, self.replicas, self.tied, self.experts = (
            folder,
            ranks,
            replicas,
            tied,
            experts,
        )
        self.options = {
            "tensor_parallel_size": ranks,
            "enable_expert_parallel": experts == "whole",
            "worker_cls": WORKER,
            "dtype": "bfloat16",
            "max_model_len": 512,
            "enforce_eager": True,
            "skip_tokenizer_init": True,
        }

    def __enter__(self):
        self.trainer().cpu().save_pretrained(self.folder)
        self.start()
        self.addresses = self.call("save_parameters", str(self.folder))
        return self

    def trainer(self, **changes):
        sizes = {**SIZES, **HEADS, "tie_word_embeddings": self.tied}
        if self.experts:
            model = Qwen3MoeForCausalLM(Qwen3MoeConfig(**{**sizes, **EXPERTS, **changes}))
        else:
            model = Qwen3ForCausalLM(Qwen3Config(**{**sizes, **changes}))
        return train(model).to(DEVICE)

    def parameters(self):
        # CUDA graphs would go on reading the old addresses.
        assert self.call("save_parameters", str(self.folder)) == self.addresses
        return self.saved()

    def saved(self):
        places = [(replica, rank) for replica in range(self.replicas) for rank in range(self.ranks)]
        return [torch.load(self.folder / f"{replica}-{rank}.pt") for replica, rank in places]

    def assert_holds(self, trainer):
        weights = {name: value.cpu().bfloat16() for name, value in trainer.state_dict().items()}
        workers = self.parameters()
        for index, found in enumerate(workers):
            # vLLM also lists the router under the experts.
            parameters = {name.replace(".experts.gate.", ".gate."): value for name, value in found.items()}
            assert len(parameters) == 3 + (10 if self.experts else 9) * SIZES["num_hidden_layers"]
            for name, parameter in parameters.items():
                if name.endswith(("w13_weight", "w2_weight")):
                    expected = expert_shard(weights, name, index, len(workers), self.experts == "whole")
                    expected = expected.flip(-1)  # worker.py's repacking
                else:
                    expected = shard(weights, name, index % self.ranks, self.ranks)
                assert torch.equal(parameter, expected), (name, index)

    def assert_refuses(self, name, error, message):
        before = self.parameters()
        with pytest.raises(error, match=message) as caught:
            sync(self.llm, name)
        torch.testing.assert_close(self.parameters(), before, rtol=0, atol=0)
        self.cached_tokens()  # The engine still serves.
        return caught.value


class Offline(Engine):
    def start(self):
        transfer = WeightTransferConfig(backend="devsafe")
        self.llm = LLM(str(self.folder), weight_transfer_config=transfer, **self.options)

    def __exit__(self, *_):
        self.llm.llm_engine.engine_core.shutdown()

    def call(self, method, *arguments):
        return self.llm.collective_rpc(method, args=arguments)

    def cached_tokens(self):
        (output,) = self.llm.generate(
            {"prompt_token_ids": PROMPT}, SamplingParams(max_tokens=1), use_tqdm=False
        )
        return output.num_cached_tokens


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Server(Engine):
    """`vllm serve`, on loopback."""

    extra = ("--weight-transfer-config", json.dumps({"backend": "devsafe"}))

    def start(self):
        port = free_port()
        self.llm = f"http://127.0.0.1:{port}"
        self.session = requests.Session()
        self.session.trust_env = False
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", self.folder, *self.extra]
        command += ["--host=127.0.0.1", f"--port={port}", "--enable-prompt-tokens-details"]
        command += [f"--data-parallel-size={self.replicas}", "--api-server-count=1"]
        for name, value in self.options.items():
            flag = "--" + name.replace("_", "-")
            if value is not False:
                command.append(flag if value is True else f"{flag}={value}")
        self.process = subprocess.Popen(command, env={**os.environ, "VLLM_SERVER_DEV_MODE": "1"})
        try:
            while not self.is_up():
                assert self.process.poll() is None, "the server did not start"
                time.sleep(0.2)
        except BaseException:
            self.__exit__()
            raise

    def is_up(self):
        try:
            return self.session.get(f"{self.llm}/health").ok
        except requests.ConnectionError:
            return False

    def __exit__(self, *_):
        self.process.terminate()
        self.process.wait()

    def request(self, verb, path, **options):
        response = self.session.request(verb, self.llm + path, **options)
        assert response.ok, response.text
        return response.json()

    def call(self, method, *arguments):
        return self.request("POST", "/collective_rpc", json={"method": method, "args": arguments})["results"]

    def cached_tokens(self, replica=0):
        body = {"prompt": PROMPT, "max_tokens": 1}
        headers = {"X-data-parallel-rank": str(replica)}
        usage = self.request("POST", "/v1/completions", json=body, headers=headers)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]


@contextlib.contextmanager
def running_ahead(engine, pause):
    """A publisher that never stops. Every value of version n is (n - 1) % 256, which bfloat16 holds exactly."""
    values = {name: torch.zeros(value.shape) for name, value in engine.trainer().state_dict().items()}
    stop = threading.Event()

    def run_ahead():
        while not stop.wait(pause):
            for value in values.values():
                value.add_(1).remainder_(256)
            publisher.publish()

    with WeightPublisher(values) as publisher:
        publisher.publish()
        thread = threading.Thread(target=run_ahead)
        thread.start()
        try:
            yield publisher
        finally:
            stop.set()
            thread.join()


def first_values(workers):
    return {value[0].max().item() for parameters in workers for value in parameters.values()}
