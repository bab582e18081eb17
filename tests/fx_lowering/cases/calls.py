"""Sizes and scalars that change between calls, and gradients."""

import torch
import torch.nn.functional as F

from tests.fx_lowering.cases.registry import case


@case
def sizes_change_between_calls(device):
    """One function serves short and long rows, and divides by the size of the current call."""

    def fn(x):
        return (x - x.mean(1, keepdim=True)) / x.shape[0], x.amax(1)

    shapes = [(4, 8), (5, 9), (3, 5003), (301, 2), (7, 1)]
    return fn, [(torch.randn(shape, device=device),) for shape in shapes]


@case
def slices_depend_on_size(device):
    """Slice bounds and shifts computed from a size hold for odd and even sizes."""

    def fn(x):
        half = x.shape[0] // 2
        return torch.cat([x[half:], -x[:half]]), x[::3] * 2, x.roll(-half) + x.flip(0)

    return fn, [(torch.randn(n, device=device),) for n in (12, 17, 40, 131)]


@case
def python_scalars_change(device):
    """Python floats and ints passed as arguments are not frozen at an earlier value."""

    def fn(x, bound, count):
        return (x * bound).clamp(max=bound) + count

    x = torch.randn(50, device=device) * 2
    return fn, [(x, bound, count) for bound, count in [(0.5, 2), (1.25, 3), (2.75, -4), (0.125, 2**33)]]


@case
def gradients_at_ties_and_kinks(device):
    """Gradients at ties, clamp bounds and zero follow eager's conventions."""

    def fn(a, b):
        return a.amax(1), torch.maximum(a, b), a.clamp(-1, 1), a.abs(), b.relu()

    return fn, [tuple(torch.randint(-2, 3, (5, 19), device=device).float().requires_grad_() for _ in range(2))]


@case
def gradient_of_slice_write(device):
    """A broadcast gradient that flows into a slice write is zeroed only inside the slice."""

    def fn(x, patch):
        y = x.clone()
        y[:, 3:7] = patch
        return y.sum(1), torch.select_scatter(x, patch[:, 0], 1, 9).mean()

    return fn, [
        (torch.randn(6, 14, device=device, requires_grad=True), torch.randn(6, 4, device=device, requires_grad=True))
    ]


@case
def norm_backward_at_two_sizes(device):
    """Gradients of a lookup with repeats, a layer norm and broadcast weights hold as sizes change."""

    def fn(table, ids, weight, bias):
        return F.gelu(F.layer_norm(F.embedding(ids, table), (20,), weight, bias))

    table, weight, bias = (torch.randn(s, device=device, requires_grad=True) for s in [(11, 20), (20,), (20,)])
    return fn, [(table, torch.randint(0, 11, (2, n), device=device), weight, bias) for n in (5, 9, 14)]
