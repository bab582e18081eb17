"""References for narrow floats, worked out from the formats' definitions."""

import torch

CODES = torch.arange(256).to(torch.uint8)


def toward_zero(x, dtype):
    nearest = x.to(dtype)
    return torch.where(nearest.double().abs() > x.abs(), nearest.nextafter(torch.zeros_like(nearest)), nearest)


def every_half():
    return torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16)


def halves_at_every_tie():
    """Each fp16 that is an fp8 value or midway between two, and its neighbours."""
    return every_half().view(-1, 64)[:, [0, 1, 63]].flatten()


def e4b15_values():
    """The value of each code, from the format's definition."""
    magnitudes = [
        (code & 7) / 8 * 2.0**-14 if code < 8 else (8 + (code & 7)) * 2.0 ** ((code >> 3) - 18) for code in range(128)
    ]
    return torch.tensor(magnitudes + [-magnitude for magnitude in magnitudes], dtype=torch.float64)


def e4b15_codes(x):
    """The nearest code, with ties away from zero, up to 1.75."""
    values = e4b15_values()[:127]
    codes = torch.bucketize(x.double().abs().nan_to_num(2), (values[1:] + values[:-1]) / 2, right=True)
    return (codes + 128 * x.signbit()).to(torch.uint8)
