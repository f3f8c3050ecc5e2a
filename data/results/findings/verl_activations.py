"""verl's activation offload takes two views of one buffer for one tensor, and gives wrong gradients.

Needs a CUDA GPU and `pip install verl==0.9.1`.
Exit status: 0 if the bug did not strike, 3 if it struck, 1 if there is no verdict.
"""

import sys
from importlib.metadata import version

try:
    import torch
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore
    from transformers import LlamaConfig, LlamaForCausalLM
    from verl.utils.activation_offload import enable_activation_offloading
except ImportError as error:
    sys.exit(f"No verdict: {error}. Run `pip install verl==0.9.1`.")


def gradients(offload: bool, checkpointing: bool = False) -> dict[str, torch.Tensor]:
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=3, attn_implementation="sdpa", **sizes)).cuda()
    mesh = torch.distributed.init_device_mesh("cuda", (1,))
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh)
    if offload:
        enable_activation_offloading(model, "fsdp2", enable_ckpt=checkpointing)
    tokens = torch.randint(64, (2, 16)).cuda()
    model(tokens, labels=tokens, use_cache=False).loss.backward()
    return {name: weight.grad.to_local().cpu() for name, weight in model.named_parameters()}


def experiment(control: bool) -> tuple[str, str]:
    """The control also turns gradient checkpointing on, so that only each layer's inputs are offloaded."""
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    wanted, got = gradients(offload=False), gradients(offload=True, checkpointing=control)
    torch.distributed.destroy_process_group()
    wrong = [name for name in got if not (got[name] - wanted[name]).norm() <= 0.01 * wanted[name].norm()]
    return f"wrong gradients for {wrong}" if wrong else "the same gradients", "the same gradients"


if __name__ == "__main__":
    if torch.cuda.device_count() < 1:
        sys.exit(f"No verdict: this needs a CUDA GPU, and torch finds {torch.cuda.device_count()}.")
    releases = ", ".join(f"{name} {version(name)}" for name in ("verl", "torch"))
    print(releases, "on", torch.cuda.get_device_name())
    for control in (True, False):
        got, wanted = experiment(control)
        print(f"{'control' if control else 'trial'}: got {got}; wanted {wanted}")
        if control and got != wanted:
            sys.exit("No verdict: the control failed.")
    print("The bug did not strike." if got == wanted else "The bug struck.")
    sys.exit(0 if got == wanted else 3)
