"""verl's own GRPO trainer on a toy task, with FSDP2 on two GPUs and the rollout of verl_rollout.py.

    PYTHONPATH=notebooks devsafe check --devices 2 -- python examples/verl_grpo.py [SETTING=VALUE ...]

A prompt is one letter, and the right answer is the next letter. The settings are verl's.
"""

import json
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

LETTERS = "abcd"
# With Adam's usual eps, rounding in gradients that should be zero would move weights, and runs would drift apart.
SETTINGS = f"""
    algorithm.adv_estimator=grpo
    data.train_batch_size={len(LETTERS)}
    data.max_prompt_length=4
    data.max_response_length=1
    data.dataloader_num_workers=0
    data.filter_overlong_prompts=False
    data.shuffle=False
    actor_rollout_ref.model.use_remove_padding=False
    actor_rollout_ref.model.enable_gradient_checkpointing=False
    +actor_rollout_ref.model.override_config.attn_implementation=sdpa
    actor_rollout_ref.actor.strategy=fsdp2
    actor_rollout_ref.actor.use_torch_compile=False
    actor_rollout_ref.actor.fsdp_config.use_torch_compile=False
    +actor_rollout_ref.actor.fsdp_config.mixed_precision.param_dtype=fp32
    actor_rollout_ref.actor.optim.lr=0.04
    +actor_rollout_ref.actor.optim.override_optimizer_config.eps=1e-6
    actor_rollout_ref.actor.ppo_mini_batch_size={len(LETTERS)}
    actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=16
    actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=16
    actor_rollout_ref.rollout.name=host
    actor_rollout_ref.rollout.n=8
    actor_rollout_ref.rollout.calculate_log_probs=True
    actor_rollout_ref.rollout.agent.num_workers=1
    reward.num_workers=1
    reward.custom_reward_function.path=pkg://verl_grpo
    transfer_queue.backend.SimpleStorage.num_data_storage_units=1
    trainer.n_gpus_per_node=2
    trainer.total_epochs=6
    trainer.val_before_train=False
    trainer.resume_mode=disable
    trainer.logger=[file]
""".split()
RAY_CPUS = 32  # verl reserves three for each GPU and a few more, and leaves them idle
FEW_PROCESSES = {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}


def compute_score(solution_str: str, ground_truth: str, **sample: Any) -> float:
    return float(solution_str == ground_truth)


def write_task(folder: Path) -> None:
    """A one-layer Llama with random weights, its tokenizer, and the prompts."""
    import torch
    from tokenizers import Tokenizer, models
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    vocabulary = {word: index for index, word in enumerate(["<eos>", *LETTERS])}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="<eos>"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<eos>", pad_token="<eos>")
    tokenizer.chat_template = "{{ messages[-1].content }}"
    tokenizer.save_pretrained(folder)

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(vocabulary), bos_token_id=None, eos_token_id=0, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder)

    with open(folder / "prompts.jsonl", "w") as file:
        for letter, answer in zip(LETTERS, LETTERS[1:] + LETTERS[0], strict=True):
            row = {"prompt": [{"role": "user", "content": letter}], "reward_model": {"ground_truth": answer}}
            print(json.dumps({"data_source": "letters", **row}), file=file)


def environment(folder: Path) -> dict[str, str]:
    """What every process of the job needs, from before it imports verl."""
    paths = [str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH")]
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "VERL_USE_EXTERNAL_MODULES": "verl_rollout",
        "VERL_FILE_LOGGER_PATH": str(folder / "metrics.jsonl"),
        "VERL_PLATFORM": "nvidia",
        "TQ_NUM_THREADS": "1",
        "VERL_LOGGING_LEVEL": os.environ.get(
            "VERL_LOGGING_LEVEL", "ERROR"
        ),  # It warns of a Llama per sample.
        "HF_HOME": str(folder),
        "HF_HUB_OFFLINE": "1",
        "USE_HUB_KERNELS": "0",
        # The ranks meet through a file and on loopback. torch's TCP store would listen on every interface.
        "DIST_INIT_METHOD": (folder / "ranks").as_uri(),
        "GLOO_SOCKET_IFNAME": "lo",
    }


def train(folder: Path, settings: Sequence[str] = ()) -> list[dict[str, float]]:
    """Run verl on a Ray that has `environment(folder)`, and give its metrics for each step."""
    import hydra
    import ray
    from verl.trainer import main_ppo

    if not ray.is_initialized():
        raise RuntimeError(
            "Start Ray first, as main() does. verl would start one that contacts other machines."
        )
    files = [f"data.{split}_files={folder}/prompts.jsonl" for split in ("train", "val")]
    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        overrides = [*SETTINGS, *files, f"actor_rollout_ref.model.path={folder}", *settings]
        config = hydra.compose("ppo_trainer", overrides)
    main_ppo.main(config)
    with open(folder / "metrics.jsonl") as file:
        return [json.loads(line)["data"] for line in file]


def main(settings: Sequence[str]) -> None:
    from casebook.local_ray import local_ray  # Left to itself, Ray contacts addresses outside the machine.

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ.update(environment(folder))
        write_task(folder)
        with local_ray(num_cpus=RAY_CPUS, env=FEW_PROCESSES):
            steps = train(folder, settings)
    print("Reward at each step:", *(f"{step['critic/score/mean']:.2f}" for step in steps))


if __name__ == "__main__":
    main(sys.argv[1:])
