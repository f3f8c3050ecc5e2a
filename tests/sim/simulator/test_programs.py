"""Larger programs that nobody wrote for the simulator."""

import re
import sys

from tests.processes import LOOPBACK, TORCHRUN, run, run_script


def test_a_seeded_sample_of_torchs_operator_database():
    output = run("-m", "tests.sim.simulator.opinfo", "--sample", "40").stdout
    found = re.search(r"(\d+) of (\d+) operators agree \((\d+) samples, (\d+) with gradients", output)
    agree, compared, samples, with_gradients = map(int, found.groups())
    assert agree == compared >= 36
    assert samples > with_gradients > compared


def test_the_operator_check_fails_when_it_compares_nothing():
    done = run("-m", "tests.sim.simulator.opinfo", "jiterator_unary", status=1)  # It has no CPU kernel.
    assert "0 of 0 operators agree" in done.stdout and "too few to pass" in done.stderr


def test_hugging_face_training_and_generation_match_the_cpu(tmp_path):
    program = """
        import torch
        from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

        def train(on_cpu):
            torch.manual_seed(0)
            sizes = dict(vocab_size=32, n_positions=16, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
            model = GPT2LMHeadModel(GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0))
            data = [{"input_ids": row, "labels": row} for row in torch.randint(1, 32, (16, 8))]
            options = TrainingArguments("out", max_steps=4, learning_rate=0.01, use_cpu=on_cpu, report_to=[])
            loss = Trainer(model, options, train_dataset=data).train().training_loss
            prompt = torch.tensor([[3, 4]], device=model.device)
            return model.device.type, loss, model.eval().generate(prompt, max_new_tokens=6).tolist()

        device, loss, tokens = train(on_cpu=False)
        from accelerate.state import AcceleratorState
        AcceleratorState._reset_state(reset_partial_state=True)
        reference = train(on_cpu=True)
        assert (device, reference[0]) == ("cuda", "cpu")
        assert abs(loss - reference[1]) < 1e-5 and tokens == reference[2]
    """
    run_script(tmp_path, program, sim="--devices 1", cwd=tmp_path)


DDP = """
import os, torch, torch.distributed as dist, devsafe.sim
from torch.nn.parallel import DistributedDataParallel

rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl", device_id=torch.device("cuda", rank))

def train(model, x):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    return list(model.parameters())

def start():
    torch.manual_seed(0)
    return torch.nn.Linear(4, 2), torch.randn(8, 4)

model, x = start()
weights = train(DistributedDataParallel(model.cuda(), device_ids=[rank]), x.chunk(2)[rank].cuda())
torch.testing.assert_close(weights, train(*start()), check_device=False)
ranks = torch.empty(2, device="cuda")
dist.all_gather_into_tensor(ranks, torch.tensor([float(rank)], device="cuda"))
dist.all_reduce(ranks, dist.ReduceOp.AVG)
names = [None, None]
dist.all_gather_object(names, torch.cuda.get_device_properties().uuid)
dist.barrier(device_ids=[rank])
assert ranks.tolist() == [0, 1] and names[0] != names[1] and devsafe.sim.card_of(weights[0]) == rank
dist.destroy_process_group()
"""


def test_ddp_under_torchrun_with_nccl(tmp_path):
    (script := tmp_path / "ddp.py").write_text(DDP)
    run("-m", "devsafe", "sim", "--", sys.executable, *TORCHRUN, script, env=LOOPBACK)
