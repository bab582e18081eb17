"""Shapes, layouts, mutation, aliasing and indexing."""

import torch
import torch.nn.functional as F

from tests.fx_lowering.cases.registry import case, cpu_only


@case
def zero_dim_tensors(device):
    """A 0-d tensor accepts dim 0 and -1, broadcasts, and can be updated in place."""

    def fn(s, x):
        s.mul_(1.5)
        return s.mean(-1), s.amax(0), s.argmax(), s.softmax(0), s.cumsum(0), s.flip(0), x * s

    return fn, [(torch.tensor(v, device=device), torch.randn(5, device=device)) for v in (2.0, -3.0)]


@case
def empty_tensors(device):
    """Reducing nothing gives the identity (mean: NaN), and empty results keep their shape."""

    def fn(e, x):
        return e.sum(1), e.prod(1), e.mean(1), (e > 0).all(1), e.amax(0), e.exp(), torch.cat([e, x, e], 1) + 1

    return fn, [(torch.empty(4, 0, device=device), torch.randn(4, 3, device=device))]


@case
def offset_and_misaligned_inputs(device):
    """Code compiled for an aligned input also serves the same shape at any storage offset."""

    def fn(x):
        return x * 2 + 1, x[2].cos(), x.sum(1)

    flat = torch.randn(300, device=device)
    return fn, [(flat[start : start + 256].view(4, 64),) for start in (0, 1, 3, 18)]


@case
def strided_and_expanded_inputs(device):
    """Transposed, stepped and stride-0 inputs are read through their strides."""

    def fn(a, b):
        return a - b, (a * b).sum(0), b.sum()

    dense = torch.randn(19, 35, device=device)
    return fn, [
        (torch.randn(35, 19, device=device).t(), torch.randn(19, 1, device=device).expand(19, 35)),
        (torch.randn(40, 110, device=device)[1:39:2, 2:107:3], dense),
    ]


@case
def output_strides_follow_eager(device):
    """Outputs keep channels_last or permuted layouts, and explicit layout requests are obeyed."""

    def fn(x, bias):
        y = (x + bias[:, None, None]).relu()
        return y, y.double(), (x * 2).contiguous(), x.permute(2, 0, 3, 1).sin(), torch.ones_like(x)

    x = torch.randn(2, 5, 6, 7, device=device).contiguous(memory_format=torch.channels_last)
    return fn, [(x, torch.randn(5, device=device))]


@case
def reduction_tails(device):
    """Lanes past the end add nothing to a reduction, whatever the fused function makes of them."""

    def fn(x):
        return x.exp().sum(2), x.amax(2), (-x).amin(0), (x * 0.01 + 1).prod(2), (x < 0).all(2), (1 / x).sum((0, 2))

    return fn, [(-0.5 - torch.rand(3, 17, 67, device=device),)]


@case
def copy_from_own_flip(device):
    """Overwriting a tensor with its own reversal reads only old values."""

    def fn(x):
        x.copy_(x.flip(1) * 0.5 + 1)
        return x.sum(0)

    return fn, [(torch.randn(3, 2501, device=device),)]


@case
def shift_in_place(device):
    """A clone between overlapping slices is kept, for shifts in both directions."""

    def fn(a, b):
        a[:, 3:] = a[:, :-3].clone()
        b[:-2] += b[2:].clone()

    return fn, [(torch.randn(4, 1500, device=device), torch.randn(5000, device=device))]


@case
def swap_two_inputs(device):
    """Values read before an input is overwritten are the old ones."""

    def fn(a, b):
        gap, kept = a - b, a.clone()
        a.copy_(b)
        b.copy_(kept)
        a.mul_(3)
        return gap, kept

    return fn, [(torch.randn(7, 33, device=device), torch.randn(7, 33, device=device))]


@case
def overlapping_input_views(device):
    """A write through one argument shows in another that overlaps it."""

    def fn(low, high):
        low.mul_(-2)
        return high + 1

    line = torch.randn(100, device=device)
    return fn, [(line[:60], line[40:])]


@case
def outputs_are_fresh_or_views(device):
    """No-op arithmetic and clones return new memory; views of an input stay views."""

    def fn(x):
        return x.clone(), x * 1, x + 0, x.t(), x[1]

    return fn, [(torch.randn(4, 9, device=device),) for _ in range(2)]


@case
def buffers_outlive_their_readers(device):
    """An intermediate stays intact while a view of it is needed, and results survive later calls."""

    def fn(x, w):
        first = (x @ w).tanh()
        late = first.t()
        second = (first @ w).sin()
        third = (second @ w) + 1
        return third * late, second[2:]

    w = torch.randn(24, 24, device=device) / 5
    return fn, [(torch.randn(24, 24, device=device), w) for _ in range(3)]


@case
def negative_indices_wrap(device):
    """Negative indices, constant or computed, count from the end."""

    def fn(x, rows, columns):
        return x[rows] * 2, x[rows, columns], x[:, [-2, 0, -11]] + 1, x[rows.abs() - 7]

    rows = torch.tensor([-1, 0, -7, 6, -3], device=device)
    return fn, [(torch.randn(7, 11, device=device), rows, torch.tensor([10, -11, -1, 4, -5], device=device))]


@case
def out_of_range_index_raises(device):
    """An index past either end raises, and the function stays usable."""

    def fn(x, index):
        return x[index].sum(1)

    x = torch.randn(6, 10, device=device)
    good, high, low = (torch.tensor([0, last, 2], device=device) for last in (-6, 6, -7))
    return fn, [(x, good), *cpu_only(device, (x, high), (x, low)), (x, good)]


@case
def scatter_with_duplicates(device):
    """Accumulating writes count every duplicate; x[i] += 1 counts it once."""

    def fn(x, index, values):
        once = x.clone()
        once[index] += 1
        return x.index_put((index,), values, accumulate=True), x.scatter_add(0, index, values * 2), once

    values = torch.randint(-8, 9, (700,), device=device).float()
    return fn, [(torch.arange(9.0, device=device), torch.randint(0, 7, (700,), device=device), values)]


@case
def pad_and_cat_masks(device):
    """Padding holds the fill value, not the fused function of it, also under a reduction."""

    def fn(x, one):
        padded = F.pad(x.exp(), (2, 3, 1, 0), value=-4.0)
        joined = torch.cat([x.log(), one.expand(5, 1), 1 / x[:, :3]], 1)
        return padded.sum(1), padded * 2, joined.sum(1), F.pad(one, (4, 4)) + 1, F.pad(x, (-2, 1)).cos()

    return fn, [(torch.rand(5, 21, device=device) + 0.5, torch.full((1, 1), 7.0, device=device))]


@case
def stepped_slice_assignment(device):
    """Assignment to a stepped slice hits every element, also if the step does not divide the span."""

    def fn(x):
        y = x + 1
        y[:, 2:19:5] = x[:, :4] * 10
        y[1::3, -1:] = 0
        y[:, 20:1000:7] *= -1
        y[4:2] = 99
        return y

    return fn, [(torch.randn(8, 23, device=device),)]


@case
def index_arithmetic_below_zero(device):
    """// and % of position expressions that go negative round toward -inf."""

    def fn(x):
        i = torch.arange(30, device=x.device)
        chain = x.view(5, 6).t().reshape(-1).roll(-7).flip(0).view(3, 10).t().reshape(-1)
        return (i - 17) // 4, (11 - i) % 7, x[(3 - 2 * i) % 30], x[(i - 29) // 3], chain + 1

    return fn, [(torch.randn(30, device=device),)]
