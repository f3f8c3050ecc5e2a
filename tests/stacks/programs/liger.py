"""Liger's Triton kernels, forward and backward, against plain torch on the CPU."""

import torch
from liger_kernel.transformers import functional as liger
from torch.nn import functional

torch.manual_seed(0)
HIDDEN, HEAD, GAIN = torch.randn(6, 32), torch.randn(50, 32) / 4, torch.rand(32)
LABELS = torch.tensor([3, 49, -100, 0, 17, 17])


def fused(hidden, head, gain):
    hidden = liger.liger_rms_norm(hidden, gain, 1e-6)
    hidden = liger.liger_geglu(liger.liger_swiglu(hidden.clone(), hidden.clone()), hidden.clone())
    return liger.liger_fused_linear_cross_entropy(hidden, head, LABELS.cuda())


def plain(hidden, head, gain):
    hidden = functional.rms_norm(hidden, (32,), gain, 1e-6)
    hidden = functional.gelu(functional.silu(hidden) * hidden, approximate="tanh") * hidden
    return functional.cross_entropy(hidden @ head.T, LABELS)


def loss_and_gradients(function, device, dtype):
    inputs = [x.to(device, dtype, copy=True).requires_grad_() for x in (HIDDEN, HEAD, GAIN)]
    loss = function(*inputs)
    return [x.float().cpu() for x in (loss, *torch.autograd.grad(loss, inputs))]


expected = loss_and_gradients(plain, "cpu", torch.float32)
for dtype, tolerance in ((torch.float32, 1e-5), (torch.bfloat16, 3e-2)):
    found = loss_and_gradients(fused, "cuda", dtype)
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)
