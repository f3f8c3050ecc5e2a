"""verl's example rollout. `make run-all` runs the whole trainer."""

import os

from casebook.verl_trainer import job
from devsafe import lab
from tests.processes import ROOT, run_script

SAMPLING = """
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM
    from verl.workers.config import RolloutConfig
    from verl_rollout import Server

    torch.manual_seed(0)
    sizes = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=70, eos_token_id=None, initializer_range=0.3, **sizes))
    server = Server(model.config, RolloutConfig(name="host", response_length=5))
    PROMPTS = [(3, 4, 5), (6,)]

    def answers(prompts, version=0, **changes):
        server.load(model.state_dict(), version)
        settings = {"temperature": 0.7, "top_p": 1.0, "top_k": -1, **changes}
        return [(prompt, server.generate(list(prompt), settings)) for prompt in prompts]

    def tokens(*args, **kwargs):
        return sorted((prompt, tuple(output.token_ids)) for prompt, output in answers(*args, **kwargs))

    def logits(prompt, output):
        return model(torch.tensor([[*prompt, *output.token_ids]])).logits[0, len(prompt) - 1 : -1]

    for prompt, output in answers(PROMPTS, version=7):
        expected = (logits(prompt, output) / 0.7).log_softmax(-1)[range(5), output.token_ids]
        torch.testing.assert_close(torch.tensor(output.log_probs), expected)
        assert output.extra_fields["global_steps"] == 7
    for greedy in ({"temperature": 0}, {"top_k": 1}, {"top_p": 0.001}):
        for prompt, output in answers(PROMPTS, **greedy):
            assert output.token_ids == logits(prompt, output).argmax(-1).tolist()

    group = tokens(PROMPTS * 3)
    assert len(set(group)) == 6
    assert group == tokens(sorted(PROMPTS * 3, reverse=True)) != tokens(PROMPTS * 3, version=1)
    assert {len(answer) for _, answer in tokens(PROMPTS, max_tokens=2)} == {2}
"""


def test_the_rollout_samples_from_the_weights_whatever_the_order_of_requests(tmp_path):
    paths = [*map(lab.release_folder, job.releases("0.9.1")), ROOT / "examples"]
    env = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "HF_HUB_OFFLINE": "1"}
    run_script(tmp_path, SAMPLING, env=env)
