"""The op behind `associative_scan`, which the public function offers only on a GPU."""

import pytest
import torch
from torch._higher_order_ops.associative_scan import associative_scan, associative_scan_op

import torch_tiles as tt
from tests.fx_lowering.harness import compiled


def affine(scale, shift, next_scale, next_shift):
    return [scale * next_scale, shift * next_scale + next_shift]


def recurrence(decay, x):
    states = [x[0]]
    for step in range(1, len(x)):
        states.append(states[-1] * decay[step] + x[step])
    return torch.stack(states)


@pytest.mark.parametrize(("length", "contiguous_in_time"), [(1, False), (37, False), (1500, False), (9001, True)])
def test_a_linear_recurrence_is_one_kernel(length, contiguous_in_time, device):
    def function(gate, x):
        results.append(associative_scan_op(affine, [gate.sigmoid(), x * 2], ())[1].tanh())

    gate, x = (
        torch.randn(2, 6, length, device=device).mT if contiguous_in_time else torch.randn(2, length, 6, device=device)
    )
    results = []
    assert len(tt.explain(function, gate, x).kernels) == 1
    torch.testing.assert_close(
        results[0].cpu(), recurrence(gate.sigmoid().cpu(), x.cpu() * 2).tanh(), rtol=1e-4, atol=1e-5
    )


def test_a_body_reads_constants_and_mixes_types(device):
    def function(x, count, limit):
        return associative_scan_op(lambda a, m, b, n, limit: [(a + b).minimum(limit), m + n], [x, count], (limit,))

    fast, limit = compiled(function, dynamic=True), torch.tensor([3.0, 9, 40], device=device).bfloat16()
    for length in (5, 20):
        x = torch.randint(3, (length, 3), device=device)
        totals, counts = fast(x.bfloat16(), x, limit)
        assert torch.equal(counts, x.cumsum(0)) and torch.equal(totals, counts.bfloat16().minimum(limit))


def test_tensors_of_different_shapes_go_step_by_step_with_a_warning(device):
    decay, x = torch.rand(5, 1, device=device), torch.randn(5, 3, device=device)
    with pytest.warns(UserWarning, match="one step at a time"):
        _, got = compiled(lambda decay, x: associative_scan_op(affine, [decay, x], ()))(decay, x)
    torch.testing.assert_close(got, recurrence(decay, x))


@pytest.mark.filterwarnings("error:torch_tiles runs an")
@pytest.mark.parametrize("reverse", [False, True])
def test_the_public_function_and_its_gradients(reverse, gpu):
    def function(decay, x):
        return associative_scan(lambda a, b: tuple(affine(*a, *b)), (decay, x), 1, reverse=reverse)[1]

    def plain(decay, x):
        ordered = [each.transpose(0, 1).flip(0) if reverse else each.transpose(0, 1) for each in (decay, x)]
        return (recurrence(*ordered).flip(0) if reverse else recurrence(*ordered)).transpose(0, 1)

    decay, x = torch.rand(3, 70, 4, device=gpu), torch.rand(3, 70, 4, device=gpu, requires_grad=True)
    got, want = compiled(function)(decay, x), plain(decay, x)
    torch.testing.assert_close(got, want)
    gradients = (torch.autograd.grad(y.square().sum(), x) for y in (got, want))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
