import functools
import math

import pytest
import torch
import torch.nn.functional as F

import torch_tiles as tt
import torch_tiles.language as tl
from tests.kernels.test_ops import check, values_and_gradients
from torch_tiles import kernels
from torch_tiles.kernels import attention_op, attention_tiles, matmul_hopper, matmul_tiles


@pytest.mark.parametrize(
    ("m", "n", "k", "dtype", "activation"),
    [
        (144, 80, 200, torch.bfloat16, "gelu"),
        (70, 33, 45, torch.float16, "silu"),
        (20, 24, 40, torch.float32, "relu"),
    ],
)
def test_matmul(device, m, n, k, dtype, activation):
    a, b, bias = (torch.randn(shape, device=device).to(dtype) for shape in [(2, m // 2, k), (n, k), n])
    check(
        lambda a, b, bias: kernels.matmul(a, b.T, bias, activation),
        lambda a, b, bias: getattr(F, activation)(a @ b.T + bias),
        *(a, b * k**-0.5, bias),
    )


@pytest.mark.parametrize("transposed", ["", "a", "b"])
def test_matmul_with_a_residual(device, transposed):
    a, b, r = (torch.randn(shape, device=device).half() for shape in [(72, 40), (40, 56), (72, 56)])
    a, b = (each.T.contiguous().T if name == transposed else each for name, each in (("a", a), ("b", b / 6)))
    check(lambda a, b, r: kernels.matmul(a, b, None, "silu", r), lambda a, b, r: F.silu(a @ b) + r, a, b, r)


def test_a_long_sum_of_few_tiles_is_cut_into_parts(ptx_device):
    assert matmul_hopper.choose_tiling(matmul_hopper.Product(768, 768, 256), 132, 227 * 1024).parts > 1
    a, b, r = (torch.randint(-2, 3, shape, device=ptx_device).half() for shape in [(70, 264), (264, 40), (70, 40)])
    y, z = torch.empty(2, 70, 40, dtype=r.dtype, device=ptx_device)
    matmul_hopper.launch(a, b, r[0], r, y, z, "relu", matmul_hopper.Tiling(64, 64, 4, parts=4))
    assert torch.equal(z.float(), a.float() @ b.float() + r[0])
    assert torch.equal(y, z.relu() + r)


@pytest.mark.parametrize(("a", "b"), [((5,), (5, 3)), ((0, 4), (4, 3)), ((2, 0), (0, 3)), ((600, 4), (4, 130))])
def test_matmul_of_any_shape(a, b):
    check(kernels.matmul, torch.matmul, torch.randn(a), torch.randn(b))


def test_matmul_uses_tf32_only_where_pytorch_may(ptx_device, request):
    a, b = torch.full((64, 32), 1 + 2**-16, device=ptx_device), torch.eye(32, device=ptx_device)
    assert torch.equal(kernels.matmul(a, b), a)
    settings = torch.backends.cuda.matmul
    request.addfinalizer(functools.partial(setattr, settings, "fp32_precision", settings.fp32_precision))
    settings.fp32_precision = "tf32"
    assert torch.equal(kernels.matmul(a, b), torch.ones_like(a))


@pytest.mark.parametrize(
    ("heads", "queries", "keys", "size", "causal", "dtype"),
    [
        ((2, 1), 200, 200, 64, True, torch.bfloat16),
        ((1, 1), 48, 384, 80, False, torch.float16),
        ((2, 2), 70, 37, 12, True, torch.float32),
    ],
    ids=str,
)
def test_attention(device, heads, queries, keys, size, causal, dtype):
    q = torch.randn(2, queries, heads[0], size, device=device).to(dtype).transpose(1, 2)
    k, v = torch.randn(2, 2, heads[1], keys, size, device=device).to(dtype)
    check(
        lambda *inputs: kernels.attention(*inputs, causal=causal),
        lambda *inputs: F.scaled_dot_product_attention(*inputs, is_causal=causal, enable_gqa=True),
        *(q, k, v),
    )


@pytest.mark.parametrize(("size", "causal"), [(128, True), (256, False)])
def test_attention_with_large_heads(gpu, size, causal):
    test_attention(gpu, (2, 1), 328, 328, size, causal, torch.bfloat16)


def test_attention_with_scores_far_from_zero():
    q, (k, v) = torch.full((1, 1, 3, 16), 8.0), torch.randint(-2, 3, (2, 1, 1, 37, 16)).float()
    k = k / 64 - 2
    results = [
        torch.autograd.grad(op(q.requires_grad_(), k, v, scale=1.0).sum(), q)[0]
        for op in (kernels.attention, F.scaled_dot_product_attention)
    ]
    torch.testing.assert_close(*results, rtol=0, atol=1e-3)


def test_attention_saves_memory_linear_in_the_length():
    q, saved = torch.randn(1, 1, 512, 16, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x):
        kernels.attention(q, q, q)
    assert sum(saved) == 512 * (4 * 16 + 1)


@pytest.mark.parametrize(("size", "keys", "causal"), [(72, 264, True), (32, 1000, False), (32, 1536, False)])
def test_long_attention_is_persistent_on_hopper(ptx_device, size, keys, causal):
    q, (k, v) = (
        torch.randn(1, 2, 264, size, device=ptx_device).half(),
        torch.randn(2, 1, 1, keys, size).to(ptx_device).half(),
    )
    assert attention_op.persistent_tiling(q, keys, causal)
    out, log = attention_op._attend(q, k, v, causal, 0.125)
    scores = q.double() @ k.double().mT / 8
    scores = scores.masked_fill(torch.ones_like(scores).triu(1).bool() & causal, -torch.inf)
    torch.testing.assert_close(out.double(), scores.softmax(-1) @ v.double(), rtol=2e-3, atol=2e-3)
    torch.testing.assert_close(log.double(), scores.logsumexp(-1) / math.log(2), rtol=1e-4, atol=1e-4)


def test_the_backward_pass_has_tiles_that_fit_older_gpus():
    q, log = torch.empty(2, 2, 512, 128, dtype=torch.bfloat16), torch.empty(2, 2, 512)
    for name, rest in (("queries", (q, log, q, log.clone(), q.clone())), ("keys", (log, q, log, q.clone(), q.clone()))):
        with tt.emulate("sm_80"):
            tiling = attention_op.choose_tiling(kernel := f"attention_backward_{name}", q)
        _, arguments, keywords = attention_op.launch_arguments(kernel, (q, q, q, *rest), True, 1, tiling)
        assert getattr(attention_tiles, kernel).compile(*arguments, **keywords, target="sm_80").spills == 0


def test_gelu_for_16_bits_is_within_its_bounds():
    @tt.jit
    def kernel(x, y):
        tl.store(y + tl.arange(0, 4096), matmul_tiles.narrow_gelu(tl.load(x + tl.arange(0, 4096))))

    x = torch.cat([torch.linspace(-8, 8, 4090), torch.tensor([-1e30, 1e30, 3e38, 1e-30, torch.inf, torch.nan])])
    kernel[(1,)](x, y := torch.empty_like(x))
    exact = x.double() * torch.special.ndtr(x.double())
    torch.testing.assert_close(y.double(), exact, rtol=1e-7, atol=1.1e-5, equal_nan=True)
    torch.testing.assert_close(y[x > -3.5].double(), exact[x > -3.5], rtol=1e-4, atol=0)


def test_both_compile_into_one_graph():
    def model(x, w):
        return kernels.attention(kernels.matmul(x, w, activation="relu"), x, x, causal=True)

    inputs = torch.randn(1, 2, 24, 16), torch.randn(16, 16)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    with tt.emulate():
        inputs = [each.half() for each in inputs]
        seed, expected = values_and_gradients(model, inputs)
        torch.testing.assert_close(values_and_gradients(compiled, inputs, seed)[1], expected)


X, Q = torch.zeros(4, 4), torch.zeros(1, 4, 8, 16)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: kernels.matmul(X, X.half()), TypeError, "b must be torch.float32 like a"),
        (lambda: kernels.matmul(X, X[:3]), ValueError, r"not \[4, 4\] and \[3, 4\]"),
        (lambda: kernels.matmul(X, X, X), ValueError, r"bias must have shape \[4\]"),
        (lambda: kernels.matmul(X, X, activation="tanh"), ValueError, "activation must be one of"),
        (lambda: kernels.attention(Q, Q, Q.half()), TypeError, "k and v must be torch.float32"),
        (lambda: kernels.attention(X, X, X), ValueError, "batch, heads, length, head size"),
        (lambda: kernels.attention(Q, Q[:, :3], Q[:, :3]), ValueError, "heads that divide q's 4"),
        (lambda: kernels.attention(Q, Q, Q[:, :, :4]), ValueError, "v must have shape"),
        (lambda: kernels.attention(*[torch.zeros(1, 1, 1, 300)] * 3), ValueError, "from 1 to 256, not 300"),
        (lambda: kernels.attention(Q, Q, Q, scale=0), ValueError, "scale must be positive"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
