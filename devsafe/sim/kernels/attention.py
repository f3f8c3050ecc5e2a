"""What the flash and efficient kernels share. Where the CPU's fused kernel fits they use it, and so match the CPU."""

import itertools

import torch
from torch import Tensor

from devsafe.sim.patching import refusal

host_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
host_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
refuse = refusal(
    "A fused attention kernel with dropout, a debug mask, ALiBi or a paged cache",
    "Call scaled_dot_product_attention",
)


def host_fuses(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """Whether the CPU's fused kernel takes these. torch's own test is an operator, which sharded tensors lack."""
    tensors = (query, key, value)
    if any(x.is_nested or x.dim() != 4 or x.stride(3) != 1 or not x.numel() for x in tensors):
        return False
    if any(x.size(0) != query.size(0) or x.size(3) != query.size(3) for x in tensors):
        return False
    if value.size(1) != key.size(1) or query.size(1) % key.size(1):
        return False
    if mask is None:
        return True
    if mask.dim() not in (2, 4):
        return False
    scores = (*query.shape[:3], key.size(2))[-mask.dim() :]
    return all(size == full or size == 1 for size, full in zip(mask.shape, scores, strict=True))


class Attention:
    """One call without dropout, in float32, on tensors of (..., heads, length, width)."""

    def __init__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, bias: Tensor | None
    ) -> None:
        self.group = query.size(-3) // key.size(-3)
        self.query = query.float()
        self.key, self.value = (x.float().repeat_interleave(self.group, -3) for x in (key, value))
        self.scale = query.size(-1) ** -0.5 if scale is None else scale
        self.scores = self.query @ self.key.mT * self.scale
        if bias is not None:
            self.scores += bias

    def limit(self, left: int | None, right: int | None, offset: int) -> None:
        """Let query i see only the keys from i + offset - left to i + offset + right."""
        visible = torch.ones(self.scores.shape[-2:], dtype=torch.bool, device=self.scores.device)
        if left is not None and left >= 0:
            visible.triu_(offset - left)
        if right is not None and right >= 0:
            visible.tril_(offset + right)
        self.scores.masked_fill_(~visible, -torch.inf)

    def _weights(self, logsumexp: Tensor) -> Tensor:
        return (self.scores - logsumexp[..., None]).exp().masked_fill_(self.scores == -torch.inf, 0)

    def forward(self) -> tuple[Tensor, Tensor]:
        logsumexp = self.scores.logsumexp(-1)
        return self._weights(logsumexp) @ self.value, logsumexp

    def backward(self, gradient: Tensor, output: Tensor, logsumexp: Tensor) -> tuple[Tensor, ...]:
        """For query, key, value and scores. Ring attention passes the output and sums of the whole ring."""
        gradient, weights = gradient.float(), self._weights(logsumexp)
        d_scores = weights * (gradient @ self.value.mT - (gradient * output).sum(-1, keepdim=True))
        d_key, d_value = (
            x.unflatten(-3, (-1, self.group)).sum(-3)
            for x in (d_scores.mT @ self.query * self.scale, weights.mT @ gradient)
        )
        return d_scores @ self.key * self.scale, d_key, d_value, d_scores


def sequences(starts: Tensor | None) -> list[slice]:
    if starts is None:
        return [slice(None)]
    return [slice(start, end) for start, end in itertools.pairwise(starts.tolist())]
