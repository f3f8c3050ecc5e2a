"""Megatron-core's GPT, split over two cards, against the same model unsplit."""

import os

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig


def losses(parts):
    parallel_state.initialize_model_parallel(tensor_model_parallel_size=parts)
    torch.manual_seed(0)
    model_parallel_cuda_manual_seed(0)
    config = TransformerConfig(
        num_layers=2,
        hidden_size=16,
        num_attention_heads=4,
        tensor_model_parallel_size=parts,
        use_cpu_initialization=True,  # which gives the same weights however they are split
        hidden_dropout=0.0,
        attention_dropout=0.0,
    )
    model = GPTModel(config, get_gpt_layer_local_spec(), vocab_size=32, max_sequence_length=8).cuda()
    model = DistributedDataParallel(config, DistributedDataParallelConfig(), model)
    tokens, positions = (
        torch.arange(16, device="cuda").view(2, 8),
        torch.arange(8, device="cuda").expand(2, 8),
    )
    hidden = torch.ones(1, 1, 8, 8, dtype=torch.bool, device="cuda").triu(1)
    history = []
    for _ in range(3):
        model.zero_grad_buffer()
        loss = model(tokens, positions, hidden, labels=tokens + 1).mean()
        loss.backward()
        finalize_model_grads([model])
        for parameter in model.parameters():
            parameter.data -= 0.1 * parameter.main_grad
        history.append(loss.item())
    parallel_state.destroy_model_parallel()
    return history


torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
split, whole = losses(2), losses(1)
torch.testing.assert_close(split, whole, atol=1e-5, rtol=0)
assert split[-1] < split[0]
dist.destroy_process_group()
