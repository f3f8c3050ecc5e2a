"""vLLM's GPU worker, less what needs its kernels: device set-up, the KV cache's memory and the forward pass."""

import weakref

import torch
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method
from vllm.model_executor.model_loader import get_model
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker import gpu_worker
from vllm.v1.worker.worker_base import CompilationTimes


def repack_experts(*_, w13_weight, w2_weight, **__):
    """After each load, a GPU's kernels get the experts in another layout than the checkpoint's."""
    return w13_weight.data.flip(-1), w2_weight.data.flip(-1)


unquantized_fused_moe_method.convert_to_unquantized_kernel_format = repack_experts
# The CPU platform's own repacking, which runs only at start-up. Its kernel is not in the wheel.
torch.ops._C.prepack_moe_weight = lambda weight, output, isa: output.copy_(weight)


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
            self.device = torch.device("cuda", self.rank % torch.cuda.device_count())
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

    def execute_dummy_batch(self):
        pass

    # The rest are for the tests. Their arguments are text, as a server passes them.

    def is_at(self, replica, rank):
        return (self.parallel_config.data_parallel_index, self.rank) == (int(replica), int(rank))

    def file_in(self, folder):
        return f"{folder}/{self.parallel_config.data_parallel_index}-{self.rank}.pt"

    def save_parameters(self, folder):
        parameters = dict(self.get_model().named_parameters(remove_duplicate=False))
        assert {parameter.device for parameter in parameters.values()} == {self.device}
        torch.save({name: value.data.cpu() for name, value in parameters.items()}, self.file_in(folder))
        return [parameter.data_ptr() for parameter in parameters.values()]

    def restore_parameters(self, folder):
        """What waking leaves, if the weights come back from a copy that is older than the last sync."""
        for name, value in torch.load(self.file_in(folder)).items():
            self.get_model().get_parameter(name).data.copy_(value)

    def discard_parameters(self, rank):
        """What waking from sleep(level=2) leaves. The real one needs CUDA's virtual memory calls."""
        if rank == self.rank:
            for parameter in self.get_model().parameters():
                parameter.data.zero_()

    def flip_last_bit(self, replica, rank, *names):
        if self.is_at(replica, rank):
            for name in names:
                self.get_model().get_parameter(name).data.view(-1).view(torch.int16)[-1] ^= 1

    def fail_next_load(self, replica, rank, times="1"):
        """Run out of memory halfway through the next loads of real weights."""
        model, left = self.get_model(), int(times)
        load = model.load_weights

        def fail(weights):
            nonlocal left
            pairs = list(weights)
            if pairs[0][1].is_meta:
                return load(pairs)
            left -= 1
            if not left:
                model.load_weights = load
            load(pairs[: len(pairs) // 2])
            raise torch.OutOfMemoryError("no room for a layer")

        if self.is_at(replica, rank):
            model.load_weights = fail

    def watch_next_load(self):
        model, alive = self.get_model(), weakref.WeakSet()
        load = model.load_weights
        self.seen = {"count": 0, "pinned": 0, "most_alive": 0}

        def watch(weights):
            for name, tensor in weights:
                if not tensor.is_meta:
                    model.load_weights = load
                    alive.add(tensor.untyped_storage())
                    self.seen["count"] += 1
                    self.seen["pinned"] += tensor.is_pinned()
                    self.seen["most_alive"] = max(self.seen["most_alive"], len(alive))
                yield name, tensor

        model.load_weights = lambda weights: load(watch(weights))

    def watched(self):
        # vLLM sets this on a model that it reloads in place, and not layer by layer.
        return {**self.seen, "directly": hasattr(self.get_model(), "_ckpt_param_names")}
