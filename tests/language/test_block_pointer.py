import math

import pytest
import torch

import torch_tiles as tt
import torch_tiles.language as tl
from tests.language.harness import assert_matches, check, integers, make_kernel, normal, translate
from torch_tiles import ir
from torch_tiles.codegen.analysis.facts import analyze
from torch_tiles.language.frontend import KnownInteger


def test_boundary_checks_pad_on_every_side(device):
    x = normal(5, 6)
    window = "tl.make_block_ptr(x_ptr, (5, 6), (6, 1), (-1, -2), (8, 10), order=(1, 0))"
    transposed = (
        "tl.make_block_ptr(x_ptr, shape=[6, 5], strides=[1, 6], offsets=[0, 0], block_shape=[4, 4], order=[0, 1])"
    )
    expected = {
        f"tl.load({window}, boundary_check=(0, 1))": torch.nn.functional.pad(x, (2, 2, 1, 2)),
        f'tl.load({window}, boundary_check=[1, 0], padding_option="nan")': torch.nn.functional.pad(
            x, (2, 2, 1, 2), value=math.nan
        ),
        f"tl.load({transposed}.advance((2, 1)))": x.T[2:, 1:],
        "tl.load(tl.make_block_ptr(x_ptr, (3,), (2,), (1,), (4,), (0,)), boundary_check=0)": torch.tensor(
            [x[0, 2], x[0, 4], 0, 0]
        ),
    }
    check(device, {"x": x}, expected)


@pytest.mark.parametrize(("m", "k", "n"), [(32, 48, 16), (21, 37, 19)])
def test_a_matrix_product_advances_its_windows(device, m, k, n):
    @tt.jit
    def kernel(a, b, c, m, k, n, B: tl.constexpr):
        row, column = tl.program_id(0) * B, tl.program_id(1) * B
        left = tl.make_block_ptr(a, (m, k), (k, 1), (row, 0), (B, B), (1, 0))
        right = tl.make_block_ptr(b, (k, n), (n, 1), (0, column), (B, B), (1, 0))
        total = tl.zeros((B, B), tl.float32)
        for _ in range(0, k, B):
            total += tl.dot(tl.load(left, boundary_check=(0, 1)), tl.load(right, boundary_check=(0, 1)))
            left, right = tl.advance(left, (0, B)), tl.advance(right, (B, 0))
        out = tl.make_block_ptr(c, (m, n), (n, 1), (row, column), (B, B), (1, 0))
        tl.store(out, total.to(out.dtype.element_ty), boundary_check=(0, 1))

    a, b, c = integers(-4, 5, m, k), integers(-4, 5, k, n, seed=1), torch.zeros(m, n, device=device)
    kernel[(tt.cdiv(m, 16), tt.cdiv(n, 16))](a.half().to(device), b.half().to(device), c, m, k, n, 16)
    assert_matches(c, (a @ b).float())


def test_a_window_stays_contiguous_through_a_loop():
    lines = [
        "window = tl.make_block_ptr(p, (n, n), (n, unit), (0, 0), (8, 64), (1, 0))",
        "for _ in range(n):",
        "    tl.store(window, 0.0)",
        "    window = window.advance((0, 64))",
    ]
    p, n = ir.Parameter("p", tl.pointer_type(tl.float32), 16), ir.Parameter("n", tl.int32, 16)
    function = translate(make_kernel(["p", "n", "unit"], lines), p=p, n=n, unit=KnownInteger(1, tl.int32)).function
    (store,) = (op for op in function.body.walk() if op.opcode == "store")
    assert analyze(function)[store.operands[0]].aligned_run(1) == 4
