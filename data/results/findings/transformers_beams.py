"""Transformers' beam search reorders an offloaded cache while it is still being uploaded.

Needs a CUDA GPU and `pip install transformers==5.27.1`.
Exit status: 0 if the bug did not strike, 3 if it struck, 1 if there is no verdict.
"""

import sys
from importlib.metadata import version

try:
    import torch
    from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM
except ImportError as error:
    sys.exit(f"No verdict: {error}. Run `pip install transformers==5.27.1`.")


class SlowStream(torch.cuda.Stream):
    def wait_stream(self, other):
        """The upload that follows takes about 0.05 s longer, as a long context's does."""
        super().wait_stream(other)
        with torch.cuda.stream(self):
            torch.cuda._sleep(100_000_000)


def experiment(control: bool) -> tuple[list[int], list[int]]:
    """The control waits for the GPU after each forward pass."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = LlamaConfig(num_hidden_layers=3, initializer_range=0.5, **sizes)
    model, prompt = LlamaForCausalLM(config).cuda().eval(), torch.tensor([[3, 4, 5]], device="cuda")
    search = {"num_beams": 3, "max_new_tokens": 6, "do_sample": False}
    wanted = model.generate(prompt, **search)

    cache = DynamicCache(config=config, offloading=True)  # what cache_implementation="offloaded" makes
    cache.prefetch_stream = SlowStream()
    if control:
        model.register_forward_hook(lambda *_: torch.cuda.synchronize())
    return model.generate(prompt, cache=cache, **search)[0].tolist(), wanted[0].tolist()


if __name__ == "__main__":
    if torch.cuda.device_count() < 1:
        sys.exit(f"No verdict: this needs a CUDA GPU, and torch finds {torch.cuda.device_count()}.")
    releases = ", ".join(f"{name} {version(name)}" for name in ("transformers", "torch"))
    print(releases, "on", torch.cuda.get_device_name())
    for control in (True, False):
        got, wanted = experiment(control)
        print(f"{'control' if control else 'trial'}: got {got}; wanted {wanted}")
        if control and got != wanted:
            sys.exit("No verdict: the control failed.")
    print("The bug did not strike." if got == wanted else "The bug struck.")
    sys.exit(0 if got == wanted else 3)
