"""verl's fused linear cross-entropy, whole and with the vocabulary split over two ranks, against torch on the CPU."""

import os

import torch
import torch.distributed as dist
from verl.utils.kernel.linear_cross_entropy import linear_cross_entropy

rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl")
torch.manual_seed(0)
HIDDEN, HEAD, LABELS = torch.randn(6, 128), torch.randn(256, 128) / 8, torch.randint(256, (6,))
TEMPERATURE = 0.7


def plain(hidden, head):
    logprobs = (hidden @ head.T / TEMPERATURE).log_softmax(1)
    return logprobs[range(6), LABELS], -(logprobs.exp() * logprobs).sum(1)


def results(function, *inputs):
    inputs = [x.clone().requires_grad_() for x in inputs]
    logprobs, entropy = function(*inputs)
    weights = torch.linspace(1, 2, 6, device=logprobs.device)
    return [logprobs, entropy, *torch.autograd.grad([logprobs, entropy], inputs, [weights, -weights])]


def fused(group):
    return lambda hidden, head: linear_cross_entropy(hidden, head, LABELS.cuda(), TEMPERATURE, "none", group)


def compare(found, expected):
    torch.testing.assert_close([x.cpu() for x in found], expected, rtol=1e-4, atol=1e-4)


expected = results(plain, HIDDEN, HEAD)
compare(results(fused(None), HIDDEN.cuda(), HEAD.cuda()), expected)

split = results(fused(dist.group.WORLD), HIDDEN.cuda(), HEAD.chunk(2)[rank].cuda())
dist.all_reduce(split[2])
compare(split, [*expected[:3], expected[3].chunk(2)[rank]])
dist.destroy_process_group()
