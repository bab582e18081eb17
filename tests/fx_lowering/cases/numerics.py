"""NaN, signed zero, integers, promotion and the accuracy of reductions."""

import torch
import torch.nn.functional as F

from tests.fx_lowering.cases.registry import INF, NAN, case, pairs, tiled
from torch_tiles.runtime import Target


@case
def minmax_propagate_nan(device):
    """maximum, minimum, clamp and relu pass on a NaN from any operand; fmax drops it."""

    def fn(a, b):
        return torch.maximum(a, b), torch.minimum(a, b), a.clamp(-1, 1), a.clamp(min=b), a.relu(), torch.fmax(a, b)

    values = [NAN, -INF, -2.5, 0.0, 0.75, 3.0, INF]
    return fn, [pairs(values, values, device)]


@case
def argmax_ties_and_nan(device):
    """argmax and argmin pick the first of equal values, and the first NaN beats any number."""

    def fn(x):
        return x.argmax(1), x.argmin(1), x.amax(1), x.argmax(0)

    x = torch.randint(0, 3, (6, 131), device=device).float()
    x[1, 70] = x[1, 129] = x[2, 130] = NAN
    x[3], x[4] = -INF, INF
    return fn, [(x,)]


@case
def softmax_masked_rows(device):
    """A row of all -inf gives NaN (logsumexp: -inf); a long -inf prefix leaves the rest finite."""

    def fn(x, hidden):
        x = x.masked_fill(hidden, -INF)
        return x.softmax(-1), x.log_softmax(-1), x.logsumexp(-1)

    first_visible = torch.tensor([0, 2100, 2099, 1500], device=device)
    hidden = torch.arange(2100, device=device) < first_visible[:, None]
    return fn, [(torch.randn(4, 2100, device=device), hidden)]


@case
def signed_zero_survives(device):
    """Negation, abs, rounding and adding zero give a zero the IEEE sign."""

    def fn(x):
        return torch.signbit(x), 1 / -x, 1 / x.abs(), 1 / x.trunc(), 1 / (x + 0.0), torch.copysign(x + 2, x)

    return fn, [(tiled([0.0, -0.0, -0.25, 0.25, -3.0], device),)]


@case
def no_algebra_on_nonfinite(device):
    """x * 0, x - x, x / x and x == x are not constants, and sign(NaN) is 0."""

    def fn(x):
        return x * 0, x - x, x / x, x == x, ~(x < 1), x >= 1, x.sign()

    return fn, [(tiled([NAN, INF, -INF, 0.0, 1.5, -4.0], device),)]


@case
def activations_saturate(device):
    """Activations reach their limits at large arguments without passing through inf / inf."""

    def fn(x):
        return x.tanh(), x.sigmoid(), F.softplus(x), F.silu(x), F.gelu(x, approximate="tanh"), F.logsigmoid(x), x.erf()

    return fn, [(tiled([-1e4, -200.0, -89.0, -45.0, -12.0, 0.0, 12.0, 45.0, 89.0, 200.0, 1e4], device),)]


@case
def scaled_softmax_stays_finite(device):
    """A product has one rounded value, both inside a row maximum and when that is subtracted."""

    def fn(x, gain):
        return (x * gain).softmax(-1)

    return fn, [(torch.randn(9, 37, device=device), 3e11 * (1 + torch.rand(9, 37, device=device)))]


@case
def float_floor_divide(device):
    """Float // and % follow Python, also where the rounded quotient is a whole number."""

    def fn(a, b):
        return a // b, a % b, torch.fmod(a, b)

    return fn, [pairs([2.0, -2.0, 3.0, 7.5, -7.5, 0.0, 9.0], [0.2, -0.2, 0.3, 2.5, -4.0], device)]


@case
def floor_divide_negative(device):
    """Integer // and % round toward -inf; trunc division and fmod round toward zero."""

    def fn(a, b):
        return a // b, a % b, torch.div(a, b, rounding_mode="trunc"), torch.fmod(a, b), a // 4, a % -8

    return fn, [pairs([-(2**60) - 1, -13, -12, -1, 0, 5, 12, 2**60 + 1], [-5, -4, -1, 1, 3, 4], device, torch.int64)]


@case
def integer_division_by_zero(device):
    """A zero divisor raises and leaves the function usable; lanes past the end do not count."""

    def fn(a, b):
        return a // b + 1

    a, good = torch.arange(-18, 19, device=device), tiled([3, -2, 7], device, torch.int64, 37)
    bad = good.clone()
    bad[35] = 0
    raising = [] if Target.for_device(a.device).is_gpu else [(a, bad)]  # a GPU, emulated or not, returns junk
    return fn, [(a, good), *raising, (a, good)]


@case
def narrow_integers_wrap(device):
    """8- and 32-bit arithmetic wraps before it is widened or compared."""

    def fn(u, s, i):
        return (u * 3).long(), (-u).float(), u - 9 > u, (s + s).int(), s.abs().long(), (i * 5).long(), i + 1 > i

    u = tiled([0, 1, 8, 90, 200, 255], device, torch.uint8)
    s = tiled([-128, -100, -1, 64, 127], device, torch.int8)
    return fn, [(u, s, tiled([2**31 - 1, -(2**31), 2**30, -7], device, torch.int32))]


@case
def shifts_at_and_past_width(device):
    """Right shifts keep the sign, and a count of the full width or more shifts everything out."""

    def fn(a, n):
        return a << n, a >> n, a >> 3

    return fn, [pairs([-(2**31), -77, -1, 0, 1, 77, 2**31 - 1], [0, 1, 7, 31, 32, 33, 70], device, torch.int32)]


@case
def integer_power_is_exact(device):
    """Integer powers are exact beyond 2**53, not computed in floating point."""

    def fn(base, exponent):
        return base**exponent, base**3, 3**exponent

    return fn, [pairs([-3, -1, 0, 1, 2, 3], [0, 1, 2, 17, 35, 39], device, torch.int64)]


@case
def bool_arithmetic(device):
    """True + True is True, ~ is logical, sums count, and any nonzero value casts to True."""

    def fn(p, q, x):
        return (p + q).int(), (p * q).float(), (~p).long(), p > q, (p ^ q).sum(), x.bool(), x.bool().float()

    p, q = tiled([1, 1, 0, 0], device, torch.bool), tiled([1, 0, 0], device, torch.bool)
    return fn, [(p, q, tiled([0.0, -0.0, 0.3, 256.0, -2.0, NAN], device))]


@case
def arange_values_need_64_bits(device):
    """Values computed from arange are int64 even though the positions fit in 32 bits."""

    def fn(x):
        i = torch.arange(x.shape[0], device=x.device)
        return i * 900_000_007 + x, (i * 70_001) * (i * 70_003) % 1_000_003

    return fn, [(torch.arange(75, device=device),)]


@case
def half_round_trip_rounds(device):
    """An explicit cast to float16 or bfloat16 and back rounds, and float16 overflows to inf."""

    def fn(x, big):
        return (x - x.half().float()) * 4096, (x - x.bfloat16().float()) * 512, big.half().float()

    return fn, [(torch.randn(67, device=device), tiled([65504.0, 65520.0, -1e5, 2049.0, 2051.0], device))]


@case
def mixed_dtype_promotion(device):
    """Results take the promoted dtype; 0-d tensors and Python numbers do not widen their own kind."""

    def fn(i, u, h, d):
        return i / 4, i * 0.5, i < 2.5, u + i.to(torch.int8), h * d, i + d, torch.where(i > 0, u, h), u.sum(), u.sqrt()

    i = torch.randint(-9, 9, (41,), device=device, dtype=torch.int32)
    u = torch.randint(100, 256, (41,), device=device, dtype=torch.uint8)
    return fn, [(i, u, torch.randn(41, device=device).half(), torch.tensor(0.3, dtype=torch.float64, device=device))]


@case
def half_sums_accumulate_wide(device):
    """float16 and bfloat16 reductions accumulate in float32."""

    def fn(h, b):
        return h.sum(1), (h * 64).mean(1), b.sum(1), b.mean()

    x = torch.rand(3, 9001, device=device) + 0.5
    return fn, [(x.half(), x.bfloat16())]


@case
def bitcast_of_half(device):
    """view(dtype) sees the 16 stored bits of a computed half value, not its float32 form."""

    def fn(h, bits):
        return (h * 2).view(torch.int16) & 0x7C00, (bits + 1).view(torch.bfloat16).float()

    bits = torch.randint(0x3E00, 0x4200, (67,), device=device, dtype=torch.int16)
    return fn, [(torch.randn(67, device=device).half(), bits)]


@case
def variance_with_large_mean(device):
    """Variance does not cancel when the mean is hundreds of times the spread."""

    def fn(x):
        return x.var(1), x.std(0, correction=0), x.var()

    return fn, [(torch.randn(64, 1001, device=device) + 300,)]


@case
def long_sum_accuracy(device):
    """Millions of float32 terms sum without the drift of one running total."""

    def fn(x):
        return x.sum(), (x * x).mean(), x.view(2, -1).sum(1)

    return fn, [(torch.full((6_000_002,), 0.7, device=device),)]


@case
def cumsum_dtypes_and_infinity(device):
    """cumsum widens integers, obeys dtype=, carries across blocks and stays inf after an inf."""

    def fn(x, small):
        ones = torch.ones_like(small, dtype=torch.bool)
        return x.cumsum(1), x.cumsum(0), small.cumsum(0), (small > 60).cumsum(0), ones.cumsum(0, dtype=torch.float32)

    x = torch.rand(3, 2300, device=device)
    x[1, 40] = INF
    return fn, [(x, torch.randint(0, 128, (300,), device=device, dtype=torch.int8))]
