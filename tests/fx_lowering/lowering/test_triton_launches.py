"""Users' own Triton kernels. Without a GPU, a stand-in takes the kernel's place in Dynamo's table."""

from types import SimpleNamespace

import pytest
import torch
from torch._higher_order_ops import triton_kernel_wrap

from tests.fx_lowering.harness import compiled

try:
    import triton
    import triton.language as tl
except ImportError:
    triton = None


class StandIn:
    """Adds `scale * x` to `total`, and notes how it was launched."""

    arg_names = ("x", "total", "scale", "BLOCK")
    configs = tuple(SimpleNamespace(kwargs={"BLOCK": block}) for block in (2, 4))

    def __init__(self):
        self.launches = []

    def __getitem__(self, grid):
        def launch(x, total, scale):
            self.launches.append((grid({"BLOCK": 4}) if callable(grid) else grid, total.data_ptr()))
            total.add_(x * scale)

        return launch


def accumulator(kernel, tuned=False):
    table = triton_kernel_wrap.kernel_side_table
    numbers = table.add_kernel(kernel), table.add_constant_args({"scale": 3})

    @torch.compiler.allow_in_graph
    def accumulate(x, total):
        grids = [(x.numel() // 2, 1, 1), (x.numel() // 4, 1, 1)][: 1 + tuned]
        triton_kernel_wrap.triton_kernel_wrapper_mutation(*numbers, grids, {}, {"x": x, "total": total})
        return total

    return accumulate


@pytest.fixture
def kernel(monkeypatch):
    monkeypatch.setattr(triton_kernel_wrap, "get_mutated_tensors", lambda *_: ["total"])  # it would compile the kernel
    return StandIn()


def test_an_input_and_a_slice_of_one_are_written_in_place(kernel, device):
    accumulate = accumulator(kernel)

    def function(x, total, table):
        accumulate(x.sin(), total)
        accumulate(x, table[1])
        return total * 2

    x, total, table = (torch.randn(shape, device=device) for shape in (8, 8, (3, 8)))
    want = total + 3 * x.sin(), table.index_add(0, torch.tensor([1], device=device), 3 * x[None])
    torch.testing.assert_close(compiled(function)(x, total, table), want[0] * 2)
    torch.testing.assert_close((total, table), want)
    assert [address for _, address in kernel.launches] == [total.data_ptr(), table[1].data_ptr()]


def test_old_values_that_are_needed_later_survive(kernel, device):
    accumulate = accumulator(kernel)
    x, total = torch.randn(8, device=device), torch.randn(8, device=device)
    before = total.clone()
    old, new = compiled(lambda x, total: (total.flip(0), accumulate(x, total) * 1))(x, total)
    torch.testing.assert_close((old, new, total), (before.flip(0), before + 3 * x, before + 3 * x))


def test_an_autotuned_kernel_gets_the_grid_of_its_choice_at_each_size(kernel):
    accumulate = accumulator(kernel, tuned=True)
    fast = compiled(lambda x: accumulate(x, torch.ones_like(x)), dynamic=True)
    for size in (8, 20):
        assert fast(torch.ones(size)).tolist() == [4] * size
    assert [tuple(grid) for grid, _ in kernel.launches] == [(2, 1, 1), (5, 1, 1)]


if triton:

    @triton.jit
    def axpy(x, y, out, scale, n, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + at, tl.load(x + at, at < n) * scale + tl.load(y + at, at < n), at < n)

    tuned_axpy = triton.autotune([triton.Config({"BLOCK": block}) for block in (64, 256)], key=["n"])(axpy)

    @torch.library.triton_op("tests::axpy", mutates_args=())
    def axpy_op(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(x)
        torch.library.wrap_triton(axpy)[(triton.cdiv(x.numel(), 128),)](x, y, out, 2.0, x.numel(), BLOCK=128)
        return out

    axpy_op.register_autograd(lambda context, gradient: (axpy_op(gradient, gradient * 0), gradient))


def raw(x, y):
    out = torch.empty_like(x)
    axpy[(triton.cdiv(x.numel(), 128),)](x.sin(), y, out, 2.0, x.numel(), BLOCK=128)
    return out.softmax(0) @ out.t()


def tuned(x, y):
    out = torch.empty_like(x)
    tuned_axpy[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x.sin(), y, out, 2.0, x.numel())
    return out.softmax(0) @ out.t()


def in_place(x, y):
    axpy[(1,)](x.sin(), y[1], y[1], 2.0, y.shape[1], BLOCK=128)
    return y.softmax(0) @ y.t()


def as_op(x, y):
    return axpy_op(x.sin(), y).softmax(0) @ x.t()


@pytest.mark.skipif(triton is None, reason="needs Triton")
@pytest.mark.filterwarnings("error:torch_tiles runs a graph without")
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.parametrize("function", [raw, tuned, in_place, as_op])
def test_a_real_kernel(function, mode, gpu):
    fast = compiled(function, mode=mode)
    for rows in [6] * 6 + [9] * 4:
        x, y = torch.randn(2, rows, 100, device=gpu)
        x, twin = x.clone().requires_grad_(function is as_op), y.clone()
        got, want = fast(x, y := y.clone()), function(x, twin)
        torch.testing.assert_close((got, y), (want, twin), rtol=1e-4, atol=1e-4)
        if x.requires_grad:
            torch.testing.assert_close(
                *(torch.autograd.grad(z.square().sum(), x) for z in (got, want)), rtol=1e-3, atol=1e-4
            )
