"""Higher-order ops: their bodies get kernels, and give eager's values and gradients."""

import pytest
import torch
import torch.nn.functional as F
from torch._higher_order_ops import map as map_over
from torch._higher_order_ops import scan, while_loop

from tests.fx_lowering.harness import assert_same, compiled, copies, observe, programs_of
from tests.fx_lowering.spying import spied
from torch_tiles.fx_lowering.execution.module import CompiledGraph
from torch_tiles.fx_lowering.loops.program import Call, Nest


def branch(x, w):
    return torch.cond(x.sum() > 0, lambda x: (x @ w).tanh(), lambda x: x.softmax(1) * w[0], (x,))


def plain_branch(x, w):
    return (x @ w).tanh() if x.sum() > 0 else x.softmax(1) * w[0]


def loop(x, w):
    start = torch.zeros((), dtype=torch.int64, device=x.device)
    return while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, (x @ w).sin()), (start, x))[1]


def plain_loop(x, w):
    return (((x @ w).sin() @ w).sin() @ w).sin()


def recurrence(x, w):
    return scan(lambda h, row: ((h @ w + row).tanh(), h * row), x[0] * 0, x)


def plain_recurrence(x, w):
    h, outputs = x[0] * 0, []
    for row in x:
        h, output = (h @ w + row).tanh(), h * row
        outputs.append(output)
    return h, torch.stack(outputs)


def mapped(x, w):
    return map_over(lambda column, w: (column * 2).softmax(0) * w.sum(), x.t(), w)


def plain_mapped(x, w):
    return torch.stack([(column * 2).softmax(0) * w.sum() for column in x.t()])


PAIRS = [(branch, plain_branch), (loop, plain_loop), (recurrence, plain_recurrence), (mapped, plain_mapped)]


def operands(device, rows=5, trains=False):
    return [torch.randn(shape, device=device, requires_grad=trains) for shape in ((rows, 8), (8, 8))]


@pytest.mark.parametrize(("function", "plain"), PAIRS, ids=lambda function: function.__name__)
def test_bodies_get_kernels_in_both_passes(function, plain, device):
    args = operands(device, trains=True)
    with programs_of() as programs:
        assert_same(observe(compiled(function), args), observe(plain, copies(args)))
    assert len(programs) == 2
    for program in programs:
        assert any(isinstance(step, Nest) for body in program.with_bodies()[1:] for step in body.steps)
        reasons = [step.reason for step in program.all_steps() if isinstance(step, Call) and step.reason]
        assert [reason for reason in reasons if "depends on data" not in reason] == []


@pytest.mark.parametrize(("function", "plain"), PAIRS[:3], ids=lambda function: function.__name__)
def test_symbolic_sizes_reach_a_body(function, plain):
    fast = compiled(function, dynamic=True)
    for rows, sign in ((5, 1), (11, -1)):
        x, w = operands("cpu", rows)
        assert_same(observe(fast, [x.abs() * sign, w]), observe(plain, [x.abs() * sign, w]))


def test_a_loop_carries_a_number_and_may_never_run(device):
    def function(x, limit):
        return while_loop(lambda i, x: limit > i, lambda i, x: (i + 1, x * 2 + i), (0, x))[1]

    fast, x = compiled(function), torch.randn(6, device=device)
    torch.testing.assert_close(fast(x, torch.tensor(3, device=device)), x * 8 + 4)
    unchanged = fast(x, torch.tensor(0, device=device))
    assert torch.equal(unchanged, x) and unchanged.data_ptr() != x.data_ptr()


def test_bodies_nest_and_draw_new_random_numbers_each_time(device):
    def noisy(carry, row):
        drawn = torch.cond(row[0] > 0, lambda row: F.dropout(row, 0.5), lambda row: row - 1, (row,))
        return carry + 1, drawn

    x = torch.ones(4, 256, device=device)
    x[3] = -1
    count, rows = compiled(lambda x: scan(noisy, x.new_zeros(()), x))(x)
    assert count == 4 and rows[3].eq(-2).all()
    assert rows[:3].unique().tolist() == [0, 2] and len(rows.unique(dim=0)) == 4


def test_branches_may_give_sizes_that_depend_on_data(device):
    def function(x):
        return torch.cond(x[0] > 0, lambda x: x[x > 0] * 2, lambda x: x[:2] + 1, (x,)).cumsum(0)

    fast = compiled(function)
    for first, want in ((1.0, [2.0, 8.0, 16.0]), (-1.0, [0.0, -1.0])):
        assert fast(torch.tensor([first, -2, 3, 4], device=device)).tolist() == want


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older versions refuse a body that changes its operands")
@torch.no_grad()
def test_a_branch_may_change_its_operand(device):
    def function(x, count):
        return torch.cond(x[0] > 0, lambda x, n: x * n.add_(1) + torch.rand_like(x) * 0, lambda x, n: x - n, (x, count))

    fast, count = compiled(function), torch.zeros(2, device=device)
    results = [fast(torch.full((2,), x, device=device), count).tolist() for x in (5.0, -5.0, 5.0)]
    assert results == [[5, 5], [-6, -6], [10, 10]]


def test_a_graph_with_bodies_can_be_saved():
    (fast, graphs), args = spied(recurrence), operands("cpu")
    want = fast(*args)
    torch.testing.assert_close(CompiledGraph.loads(graphs[0].dumps())(list(args)), want, rtol=0, atol=0)
