"""A mixture of experts through from_pretrained, generate and Trainer, on the accelerator that they pick."""

import language
import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

kind = torch.accelerator.current_accelerator().type
tokens = torch.arange(2, 14).view(2, 6)
language.mixture().save_pretrained("model")

on_host, on_card = (AutoModelForCausalLM.from_pretrained("model", device_map=name) for name in ("cpu", kind))
torch.testing.assert_close(on_card(tokens.to(kind)).logits.cpu(), on_host(tokens).logits)
generated = on_card.generate(tokens.to(kind), max_new_tokens=4)
assert generated.tolist() == on_host.generate(tokens, max_new_tokens=4).tolist()
halved = AutoModelForCausalLM.from_pretrained("model", device_map="auto", dtype=torch.bfloat16)
assert halved.device.type == kind
logits = halved(tokens.to(halved.device)).logits
torch.testing.assert_close(logits.float().cpu(), on_host(tokens).logits, atol=0.05, rtol=0)

arguments = TrainingArguments(
    "run", max_steps=4, learning_rate=0.01, bf16=True, logging_steps=1, report_to="none"
)
trainer = Trainer(on_host, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in tokens] * 8)
trainer.train()
losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
assert trainer.model.device.type == kind and losses[-1] < losses[0] - 0.1, losses
