"""TRL's GRPOTrainer with LoRA. Only the sizes differ from its defaults."""

import language
import torch
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer


def reward(completions, **columns):
    return [float(text.count("a")) for text in completions]


trainer = GRPOTrainer(
    language.dense(),
    reward_funcs=reward,
    args=GRPOConfig("run", max_steps=2, max_completion_length=8),
    train_dataset=Dataset.from_dict({"prompt": ["a b", "c d e", "f", "g h"] * 2}),
    processing_class=language.tokenizer(),
    peft_config=LoraConfig(),
)
trainer.train()

accelerator = trainer.accelerator
assert accelerator.device.type == torch.accelerator.current_accelerator().type and trainer.args.bf16
learned = torch.cat(
    [x.detach().flatten() for name, x in trainer.model.named_parameters() if "lora_B" in name]
)
assert learned.isfinite().all() and learned.any()  # LoRA starts these at zero
first, second = accelerator.gather(learned[None])
assert torch.equal(first, second)
accelerator.end_training()
