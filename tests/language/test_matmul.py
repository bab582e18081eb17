import pytest
import torch

from tests.language.harness import check, evaluate, integers, normal

RESULT_TYPES = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.float32: torch.float32,
    torch.float64: torch.float64,
    torch.float8_e4m3fn: torch.float32,
    torch.float8_e5m2: torch.float32,
    torch.int8: torch.int32,
    torch.uint8: torch.int32,
}


@pytest.mark.parametrize(("batch", "m", "k", "n"), [((), 32, 64, 16), ((), 5, 19, 12), ((2,), 16, 32, 16)])
@pytest.mark.parametrize(("dtype", "result"), RESULT_TYPES.items(), ids=str)
def test_every_dtype_is_exact_on_small_integers(device, dtype, result, batch, m, k, n):
    low, high = {torch.int8: (-128, 128), torch.uint8: (0, 256)}.get(dtype, (-4, 5))
    a, b = integers(low, high, *batch, m, k), integers(low, high, *batch, k, n, seed=1)
    acc = integers(-50, 50, *batch, m, n, seed=2)
    expected = {"tl.dot(a, b, acc)": (a @ b + acc).to(result), "tl.dot(b.T, a.T)": (a @ b).mT.to(result)}
    check(device, {"a": a.float().to(dtype), "b": b.float().to(dtype), "acc": acc.to(result)}, expected)


def test_precision_of_fp32(device):
    a, b = normal(32, 32), normal(32, 32, seed=1)
    exact = a.double() @ b.double()
    bounds = {
        "tl.dot(a, b)": 2e-3,
        "tl.dot(a, b, allow_tf32=True)": 2e-3,
        "tl.dot(a, b, allow_tf32=False)": 1e-6,
        'tl.dot(a, b, input_precision="ieee")': 1e-6,
        'tl.dot(a, b, input_precision="tf32x3")': 1e-6,
        'tl.dot(a, b, input_precision="BF16x3")': 3 * 2**-16,  # two terms keep 16 bits of each operand
        'tl.dot(a, b, input_precision="bf16x6")': 1e-6,
        'tl.dot(a, b, a, input_precision="bf16x6") - a': 1e-6,
    }
    for expression, product in evaluate(device, {"a": a, "b": b}, dict.fromkeys(bounds, a)).items():
        assert ((product - exact).abs() / (a.abs() @ b.abs())).max() < bounds[expression], expression


@pytest.mark.parametrize("precision", ["tf32x3", "bf16x3", "bf16x6"])
def test_split_products_keep_infinities_and_nans(device, precision):
    a, b = torch.ones(16, 16), torch.full((16, 16), 1 + 2**-12)
    a[1, 2], a[3, 4] = torch.inf, torch.nan
    expression = f"tl.dot(tl.dot(a, b, input_precision={precision!r}), b, input_precision={precision!r})"
    (product,) = evaluate(device, {"a": a, "b": b}, {expression: a}).values()
    torch.testing.assert_close(product, a @ b @ b, equal_nan=True)


def test_half_results_mixed_fp8_and_chains(device):
    a, b = integers(-2, 3, 16, 32).half(), integers(-2, 3, 32, 16, seed=1).half()
    product = a.float() @ b.float()
    expected = {
        "tl.dot(a, b, out_dtype=tl.float16)": product.half(),
        "tl.dot(a, b, acc=tl.full([16, 16], 1, tl.float16), out_dtype=tl.float16)": product.half() + 1,
        "tl.dot(a.to(tl.float8e4nv), b.to(tl.float8e5))": product,
        "tl.dot((a * 0.5).to(tl.float8e4b15), (b * 0.5).to(tl.float8e4b15))": product / 4,
        "tl.dot(tl.dot(a, b).to(tl.float16), a)": product @ a.float(),
        "tl.max(tl.dot(a, b), 1)": product.amax(1),
    }
    check(device, {"a": a, "b": b}, expected)


def test_several_batch_dimensions(device):
    a, b = integers(-2, 3, 2, 3, 4, 16).half(), integers(-2, 3, 2, 3, 16, 8, seed=1).half()
    check(device, {"a": a, "b": b}, {"tl.dot(a, b, tl.dot(a, b))": 2 * a.float() @ b.float()})
