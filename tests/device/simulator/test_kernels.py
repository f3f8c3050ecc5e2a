"""Operators that only a device has, against the same mathematics on the CPU."""

import pytest
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.utils.flop_counter import FlopCounterMode

aten = torch.ops.aten


def random(*shape, dtype=torch.float32):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def assert_close(actual, expected, tolerance=1e-4):
    options = {"check_device": False, "check_dtype": False, "rtol": tolerance, "atol": tolerance}
    torch.testing.assert_close(actual, expected, **options)


def with_gradients(function, *inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    output = function(*inputs)
    return output, *torch.autograd.grad(output, inputs, random(*output.shape).to(output))


def compare(on_card, on_host, *inputs, tolerance=1e-4):
    actual = with_gradients(on_card, *(x.cuda() for x in inputs))
    assert [gradient.dtype for gradient in actual[1:]] == [x.dtype for x in inputs]
    assert_close(actual, with_gradients(on_host, *(x.float() for x in inputs)), tolerance)
    return actual[0]


@pytest.mark.parametrize("name", ["mm", "addmm", "bmm", "baddbmm"])
def test_products_keep_float32_precision_with_out_dtype(name):
    product, batch = getattr(torch, name), [2] if name[0] == "b" else []
    inputs = [random(*batch, 8, 64, dtype=torch.bfloat16), random(*batch, 64, 16, dtype=torch.bfloat16)]
    options = {}
    if "add" in name:
        inputs, options = [random(*batch, 8, 16), *inputs], {"alpha": 2, "beta": 0.5}
    expected = product(*(x.float() for x in inputs), **options)
    inputs, out = [x.cuda() for x in inputs], torch.empty_like(expected, device="cuda")
    assert_close(product(*inputs, out_dtype=torch.float32, **options), expected)
    assert product(*inputs, out_dtype=torch.float32, out=out, **options) is out
    assert_close(out, expected)
    with pytest.raises(RuntimeError, match="out_dtype must be the same"):
        product(*inputs, out_dtype=torch.float64)


@pytest.mark.parametrize("function", [torch.softmax, torch.log_softmax])
def test_softmax_from_half_to_float(function):
    def under_autocast(x):
        with torch.autocast("cuda", torch.float16):
            return function(x, -1)

    x = random(4, 9, dtype=torch.float16)
    output = compare(under_autocast, lambda x: function(x, -1), x, tolerance=2e-3)
    assert output.dtype == torch.float32
    assert_close(output, function(x.float(), -1), 1e-5)


def test_grouped_products():
    def grouped(rows, weights):
        return torch._grouped_mm(rows, weights, torch.tensor([8, 24], dtype=torch.int32, device="cuda"))

    def looped(rows, weights):
        return torch.cat([rows[:8] @ weights[0], rows[8:] @ weights[1]])

    inputs = random(24, 16, dtype=torch.bfloat16), random(2, 16, 8, dtype=torch.bfloat16)
    compare(grouped, looped, *inputs, tolerance=5e-2)


def test_the_fused_rms_norm_and_its_backward():
    x, weight, gradient = random(3, 4, 8), random(4, 8), random(3, 4, 8).flip(0)
    output, rstd = aten._fused_rms_norm(x.cuda(), [4, 8], weight.cuda(), 1e-5)
    actual = aten._fused_rms_norm_backward(
        gradient.cuda(), x.cuda(), [4, 8], rstd, weight.cuda(), [True, True]
    )
    expected = functional.rms_norm(x.requires_grad_(), [4, 8], weight.requires_grad_(), 1e-5)
    assert_close((output, *actual), (expected, *torch.autograd.grad(expected, (x, weight), gradient)))


def test_the_steps_of_sync_batch_norm_on_uneven_parts():
    x, gradient = random(5, 3, 4).requires_grad_(), random(5, 3, 4).flip(1)
    norm = torch.nn.BatchNorm1d(3)
    norm.weight.data, norm.bias.data = random(3), random(3).flip(0)
    expected = norm(x)
    expected.backward(gradient)

    parts, gradients = x.detach().cuda().split([2, 3]), gradient.cuda().split([2, 3])
    weight, bias = norm.weight.data.cuda(), norm.bias.data.cuda()
    running, counts = [torch.zeros(3).cuda(), torch.ones(3).cuda()], torch.tensor([8.0, 12.0]).cuda()
    means, invstds = map(
        torch.stack, zip(*(torch.batch_norm_stats(part, 1e-5) for part in parts), strict=True)
    )
    stats = torch.batch_norm_gather_stats_with_counts(parts[0], means, invstds, *running, 0.1, 1e-5, counts)
    pairs = list(zip(gradients, parts, strict=True))
    sums = [torch.batch_norm_backward_reduce(*pair, *stats, weight, True, True, True) for pair in pairs]
    total, centred, d_weight, d_bias = map(torch.add, *sums)
    d_x = [
        torch.batch_norm_backward_elemt(*pair, *stats, weight, total, centred, counts.int()) for pair in pairs
    ]

    assert_close(
        torch.cat([torch.batch_norm_elemt(part, weight, bias, *stats, 1e-5) for part in parts]), expected
    )
    assert_close(running, [norm.running_mean, norm.running_var])
    assert_close([torch.cat(d_x), d_weight, d_bias], [x.grad, norm.weight.grad, norm.bias.grad])


def test_fused_dropout_and_depthwise_convolution():
    output, mask = torch._fused_dropout(torch.ones(1000, device="cuda"), 0.25)
    assert 150 < mask.sum() < 350 and torch.equal(output, mask * 4.0)
    x, weight = random(1, 2, 5, 5), random(4, 1, 3, 3)
    output = aten._conv_depthwise2d(x.cuda(), weight.cuda(), [3, 3], None, [1, 1], [1, 1], [1, 1])
    assert_close(output.cpu(), functional.conv2d(x, weight, padding=1, groups=2))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: functional.avg_pool3d(x, 2),
        lambda x: functional.interpolate(x, size=2, mode="bilinear", antialias=True),
        lambda x: functional.interpolate(x, size=2, mode="bicubic", antialias=True),
        lambda x: functional.multi_margin_loss(x[0, 0], torch.arange(4, device=x.device))[None],
        lambda x: torch.fft.irfft(torch.fft.rfft(x)),
    ],
)
@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_half_precision_where_the_cpu_has_none(function):
    output = compare(function, function, random(1, 2, 4, 4, dtype=torch.float16), tolerance=0.01)
    assert output.dtype == torch.float16


def test_a_histogram_of_integers():
    counts = torch.histc(torch.tensor([0, 3, 3, 1], dtype=torch.int32, device="cuda"), bins=4, min=0, max=3)
    assert counts.dtype == torch.int32 and counts.tolist() == [1, 1, 0, 2]


def heads(key_heads=4):
    query, key = random(2, 4, 8, 16, dtype=torch.float16), random(2, key_heads, 8, 16, dtype=torch.float16)
    return query, key.flip(2), key.flip(3)


def causal(*inputs, **options):
    return functional.scaled_dot_product_attention(*inputs, is_causal=True, **options)


@pytest.mark.parametrize(
    "kernel", [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
)
def test_attention_with_one_kernel_enabled(kernel):
    compare(sdpa_kernel(kernel)(causal), causal, *heads(), tolerance=1e-2)


def test_the_flash_kernel_by_name():
    def flash(*inputs):
        return aten._scaled_dot_product_flash_attention(*inputs, is_causal=True, scale=0.3)[0]

    compare(flash, lambda *inputs: causal(*inputs, scale=0.3, enable_gqa=True), *heads(2), tolerance=1e-2)


def test_the_efficient_kernel_by_name():
    def efficient(*inputs):
        return aten._scaled_dot_product_efficient_attention(*inputs, True)[0]

    bias = random(2, 4, 8, 8, dtype=torch.float16)
    compare(efficient, functional.scaled_dot_product_attention, *heads(), bias, tolerance=1e-2)


@pytest.mark.skipif(torch.__version__ < "2.11", reason="this torch has no varlen_attn with a window")
def test_packed_sequences_in_a_window():
    from torch.nn.attention.varlen import varlen_attn

    def packed(*inputs):
        starts = torch.tensor([0, 3, 8], dtype=torch.int32, device="cuda")
        return varlen_attn(*inputs, starts, starts, 5, 5, window_size=(2, 0))

    def masked(*inputs):
        visible = torch.block_diag(torch.ones(3, 3), torch.ones(5, 5)).tril().triu(-2).bool()
        return functional.scaled_dot_product_attention(
            *(x.transpose(0, 1) for x in inputs), visible
        ).transpose(0, 1)

    compare(packed, masked, *(x[0].transpose(0, 1).contiguous() for x in heads()), tolerance=1e-2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_is_counted_in_flops(dtype):
    query = heads()[0].to("cuda", dtype)
    with FlopCounterMode(display=False) as counter:
        functional.scaled_dot_product_attention(query, query, query)
    assert counter.get_total_flops() == 2 * 2 * query.numel() * query.size(2)


def test_attention_in_double_precision_has_second_derivatives():
    x = random(1, 1, 2, 4, dtype=torch.float64).cuda().requires_grad_()
    assert torch.autograd.gradgradcheck(lambda x: causal(x, x, x), x)


def test_a_solver_for_svd_can_be_named():
    x = random(4, 3)
    assert_close(torch.linalg.svdvals(x.cuda(), driver="gesvd"), torch.linalg.svdvals(x))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older kernels take one dtype")
def test_fused_adam_with_bfloat16_moments():
    def step(device, dtype):
        weight, gradient = random(8).to(device), random(8).flip(0).to(device)
        moments = [[torch.ones(8, device=device, dtype=dtype)] for _ in range(2)]
        settings = {"lr": 0.5, "beta1": 0.5, "beta2": 0.5, "weight_decay": 0, "eps": 1e-8}
        count = torch.ones((), device=device)
        torch._fused_adamw_(
            [weight], [gradient], *moments, [], [count], **settings, amsgrad=False, maximize=False
        )
        return weight, moments

    assert_close(step("cuda", torch.bfloat16), step("cpu", torch.float32), 1e-2)


def test_a_lazy_clone_is_independent():
    x = torch.arange(4, device="cuda")[1::2]
    assert torch._lazy_clone(x).add_(1).tolist() == [2, 4] and x.tolist() == [1, 3]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_causal_attention_on_jagged_tensors(dtype):
    def jagged(*inputs):
        starts = torch.tensor([0, 3, 8], device="cuda")
        nested = [torch.nested.nested_tensor_from_jagged(x, starts).transpose(1, 2) for x in inputs]
        return causal(*nested).transpose(1, 2).values()

    def one_by_one(*inputs):
        parts = zip(*(x.transpose(0, 1).split([3, 5], 1) for x in inputs), strict=True)
        return torch.cat([causal(*part) for part in parts], 1).transpose(0, 1)

    compare(
        jagged, one_by_one, *(x[0].transpose(0, 1).contiguous().to(dtype) for x in heads()), tolerance=1e-2
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_causal_mask_from_the_bottom_right(dtype):
    def with_mask(mask):
        return lambda query, *rest: functional.scaled_dot_product_attention(query[:, :, :3], *rest, mask)

    inputs, visible = [x.to(dtype) for x in heads()], torch.ones(3, 8, dtype=torch.bool).tril(5)
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        actual = with_gradients(with_mask(causal_lower_right(3, 8)), *(x.cuda() for x in inputs))
    assert_close(actual, with_gradients(with_mask(visible), *inputs), 1e-2)


def test_a_compiled_operator_outside_aten():
    """It stands for those of torchvision and the like."""
    look_up = torch.ops.quantized.embedding_bag_byte_rowwise_offsets
    inputs = (
        torch.ops.quantized.embedding_bag_byte_prepack(random(4, 8)),
        torch.tensor([0, 3]),
        torch.tensor([0]),
    )
    result = look_up(*(x.cuda() for x in inputs))
    assert result.is_cuda
    assert_close(result, look_up(*inputs))


def test_an_operator_written_in_python_keeps_its_devices():
    def define(name, device):
        return torch.library.custom_op(
            f"devsafe_tests::{name}",
            lambda x: x + x.is_cuda,
            mutates_args=(),
            device_types=device,
            schema="(Tensor x) -> Tensor",
        )

    x = torch.zeros(1, device="cuda")
    assert define("on_card", ("cpu", "cuda"))(x).item() == 1
    with pytest.raises(NotImplementedError):
        define("on_host", "cpu")(x)
