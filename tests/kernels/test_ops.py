import pytest
import torch
import torch.nn.functional as F

from torch_tiles import kernels

DTYPES = [torch.float32, torch.bfloat16]


def values_and_gradients(fn, inputs, seed=None):
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    output = fn(*inputs)
    seed = torch.randn_like(output) if seed is None else seed.to(output.dtype)
    return seed, [output, *torch.autograd.grad(output, [x for x in inputs if x.requires_grad], seed)]


def check(ours, reference, *inputs):
    """Each result must be PyTorch's in float64, to within its own dtype's rounding."""
    seed, results = values_and_gradients(ours, inputs)
    _, exact = values_and_gradients(reference, [x.double() if x.is_floating_point() else x for x in inputs], seed)
    for result, expected in zip(results, exact, strict=True):
        scale = expected.abs().max().item() if expected.numel() else 0
        precision = max(2 * torch.finfo(result.dtype).eps, 1e-5)
        torch.testing.assert_close(result.double(), expected, rtol=precision, atol=precision * scale)


@pytest.mark.parametrize(("shape", "dtype"), [((2, 3, 100), torch.bfloat16), ((2, 33000), torch.float32)])
def test_softmax(device, shape, dtype):
    x = torch.randn(shape, device=device, dtype=dtype) * 3
    x[0, ..., : shape[-1] // 2] = -torch.inf
    check(kernels.softmax, lambda x: x.softmax(-1), x)


@pytest.mark.parametrize(("shape", "dim"), [((5, 4, 3), 0), ((0, 4), 1), ((4, 0), 1), ((), 0)])
def test_softmax_of_any_shape(shape, dim):
    check(lambda x: kernels.softmax(x, dim), lambda x: x.softmax(dim), torch.randn(shape))


@pytest.mark.parametrize("dtype", DTYPES)
def test_layer_norm(device, dtype):
    x, w, b = (torch.randn(shape, device=device, dtype=dtype) for shape in [(2, 3, 200), 200, 200])
    check(kernels.layer_norm, lambda x, w, b: F.layer_norm(x, (200,), w, b), x + 10, w, b)


@pytest.mark.parametrize("rows", [0, 1100])
def test_layer_norm_with_no_bias_and_any_number_of_rows(rows):
    check(kernels.layer_norm, lambda x, w: F.layer_norm(x, (7,), w), torch.randn(7, rows).t(), torch.randn(7))


@pytest.mark.parametrize("dtype", DTYPES)
def test_rms_norm(device, dtype):
    x, w = torch.randn(5, 768, device=device, dtype=dtype), torch.randn(768, device=device)
    check(kernels.rms_norm, lambda x, w: F.rms_norm(x, (768,), w, 1e-6), x, w)


@pytest.mark.parametrize(
    ("classes", "dtype", "reduction"),
    [(50, torch.bfloat16, "mean"), (9001, torch.float32, "none"), (50, torch.bfloat16, "sum")],
)
def test_cross_entropy(device, classes, dtype, reduction):
    x = torch.randn(4, classes, device=device, dtype=dtype)
    target = torch.tensor([0, -100, classes - 1, 7], device=device)
    check(
        lambda x, t: kernels.cross_entropy(x, t, reduction=reduction),
        lambda x, t: F.cross_entropy(x, t, reduction=reduction),
        x,
        target,
    )


def test_cross_entropy_of_logits_far_from_zero(device):
    x = torch.randn(3, 20, device=device) + torch.tensor([[0], [1e6], [-1e9]], device=device)
    check(kernels.cross_entropy, F.cross_entropy, x, torch.tensor([0, 1, 2], device=device))


def test_cross_entropy_refuses_a_target_out_of_range():
    with pytest.raises(RuntimeError, match="target is out of range"):
        kernels.cross_entropy(torch.zeros(2, 5), torch.tensor([1, 5]))


@pytest.mark.parametrize("dtype", DTYPES)
def test_swiglu(device, dtype):
    gate, up = torch.randn(3, 1000, device=device, dtype=dtype).chunk(2, -1)
    check(kernels.swiglu, lambda gate, up: F.silu(gate) * up, gate * 4, up)


def test_dropout_follows_its_seed(device):
    x = torch.ones(10_000, device=device, requires_grad=True)
    y = kernels.dropout(x, 0.75, seed=3)
    y.sum().backward()
    assert y.unique().tolist() == [0, 4] and y.mean().item() == pytest.approx(1, abs=0.07)
    assert torch.equal(x.grad, y) and torch.equal(y.cpu(), kernels.dropout(x.cpu(), 0.75, seed=3))
    assert not torch.equal(y, kernels.dropout(x, 0.75, seed=4))
    assert kernels.dropout(x, 0, seed=3).eq(1).all() and kernels.dropout(x, 1, seed=3).eq(0).all()


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_ops_compile_into_one_graph(dynamic):
    def model(x, w, target):
        hidden = kernels.swiglu(kernels.layer_norm(x, w), kernels.dropout(kernels.rms_norm(x, w), 0.5, 1))
        return kernels.cross_entropy(kernels.softmax(hidden), target)

    inputs = torch.randn(6, 20), torch.randn(20), torch.randint(20, (6,))
    seed, expected = values_and_gradients(model, inputs)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    torch.testing.assert_close(values_and_gradients(compiled, inputs, seed)[1], expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: kernels.softmax(x.long()), "x must be float16, bfloat16 or float32"),
        (lambda x: kernels.layer_norm(x, x[0], x[0, :2]), r"bias must have shape \[4\]"),
        (lambda x: kernels.rms_norm(x[0, :1].expand(70000), x[0]), "at most 65536"),
        (lambda x: kernels.rms_norm(x, None), "weight must be a tensor, not NoneType"),
        (lambda x: kernels.swiglu(x, x[0]), r"up must have shape \[3, 4\]"),
        (lambda x: kernels.cross_entropy(x, x[:, 0]), "class indices"),
        (lambda x: kernels.cross_entropy(x, x[:, 0].long(), reduction="max"), "reduction must be"),
        (lambda x: kernels.dropout(x, 1.5, 0), "p must be from 0 to 1"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(torch.zeros(3, 4))
