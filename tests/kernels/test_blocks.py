import itertools

import torch

import torch_tiles as tt
import torch_tiles.language as tl
from torch_tiles.kernels import blocks

SIDE = 256


@tt.jit
def hashed(seed, out, SIDE: tl.constexpr):
    matrix, row, column = tl.program_id(0), tl.program_id(1), tl.arange(0, SIDE)
    tl.store(out + (matrix * SIDE + row) * SIDE + column, blocks.hashed_word(tl.load(seed), matrix, row, column))


def test_hashed_words_that_share_work_or_lie_close_are_independent():
    words = torch.empty(2, 8, SIDE, SIDE, dtype=torch.int32)
    for seed, out in zip(torch.randint(2**63 - 1, (2, 1)), words, strict=True):
        hashed[(8, SIDE)](seed, out, SIDE)
    shifts = [(1, 0, 0, 0), (0, 1, 0, 0), *((0, 0, *each) for each in itertools.product((0, 1, 8, 16), repeat=2))]
    shifts.remove((0, 0, 0, 0))
    # Of the four that share a hash, and of any two.
    quarters = words.unflatten(3, (-1, 2, 8)).unflatten(2, (-1, 2, 8)).movedim((3, 6), (0, 1)).flatten(0, 1)
    for group in [quarters, *([words, words.roll(shift, (0, 1, 2, 3))] for shift in shifts)]:
        bits = 12 // len(group)
        cells = sum((each.flatten() >> 32 - bits & 2**bits - 1) << place * bits for place, each in enumerate(group))
        counts = cells.bincount(minlength=2**12).double()
        chi_squared = ((counts - counts.mean()) ** 2 / counts.mean()).sum()
        assert abs(chi_squared - 2**12) < 5 * 2**6.5  # five standard deviations
