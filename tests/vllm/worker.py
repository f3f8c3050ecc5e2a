"""vLLM's GPU worker, less what needs its kernels: device set-up, the KV cache's memory and the forward pass."""

import torch
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.model_loader import get_model
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker import gpu_worker
from vllm.v1.worker.worker_base import CompilationTimes


class Runner:
    """Stands in for the model runner. It loads the real model with vLLM's loader."""

    intermediate_tensors = None

    def __init__(self, config):
        self.config = config

    def load_model(self, load_dummy_weights):
        self.model = get_model(vllm_config=self.config)

    def get_model(self):
        return self.model

    def get_supported_tasks(self):
        return ("generate",)

    def get_kv_cache_spec(self):
        layers = [layer for layer in self.model.modules() if isinstance(layer, Attention)]
        return {layer.layer_name: layer.get_kv_cache_spec(self.config) for layer in layers}

    def get_kv_cache_layer_configs(self):
        from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs

        return get_kv_cache_layer_configs(self.config)

    def get_draft_model(self):
        return None

    def ignore(self):
        pass

    reset_mm_cache = reset_encoder_cache = reset_lora_state = on_target_weights_replaced = shutdown = ignore


class Worker(gpu_worker.Worker):
    def _validate_triton(self):
        pass

    def init_device(self):
        if torch.cuda.is_available():
            self.device = torch.device("cuda", self.rank)
            torch.cuda.set_device(self.device)
        else:
            import vllm.v1.worker.cpu.shm  # noqa: F401  vLLM's own replacements for torch.accelerator

            self.device = torch.device("cpu")
        self.vllm_config.load_config.device = str(self.device)
        gpu_worker.init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        self.model_runner = Runner(self.vllm_config)

    def next_kv_transfer_poll_time(self):
        return None

    def determine_available_memory(self):
        return 2**24

    def initialize_from_config(self, kv_cache_config):
        pass

    def compile_or_warm_up_model(self):
        return CompilationTimes(language_model=0.0, encoder=0.0)

    def execute_model(self, scheduler_output):
        """Every request gets token 1, which is enough for the real scheduler to fill its prefix cache."""
        requests = list(scheduler_output.num_scheduled_tokens)
        fields = {"req_ids": requests, "sampled_token_ids": [[1] for _ in requests]}
        if "req_id_to_index" in ModelRunnerOutput.__dataclass_fields__:
            fields["req_id_to_index"] = {request: index for index, request in enumerate(requests)}
        return ModelRunnerOutput(**fields)

    def save_parameters(self, folder):
        parameters = dict(self.get_model().named_parameters(remove_duplicate=False))
        assert {parameter.device for parameter in parameters.values()} == {self.device}
        torch.save({name: value.data.cpu() for name, value in parameters.items()}, f"{folder}/{self.rank}.pt")
        return [parameter.data_ptr() for parameter in parameters.values()]

    def discard_parameters(self, rank):
        """What waking from sleep(level=2) leaves. The real one needs CUDA's virtual memory calls."""
        if rank == self.rank:
            for parameter in self.get_model().parameters():
                parameter.data.zero_()

    def fail_next_load(self, rank):
        """Run out of memory halfway through the next load of real weights."""
        model = self.get_model()

        def fail(weights):
            del model.model.load_weights
            pairs = list(weights)
            model.model.load_weights(pairs[: len(pairs) // 2])
            raise torch.OutOfMemoryError("no room for a layer")

        if rank == self.rank:
            model.model.load_weights = fail
