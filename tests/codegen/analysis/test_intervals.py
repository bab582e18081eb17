import itertools
import operator

import pytest

from torch_tiles.codegen.analysis import intervals

BITS = 4
ALL = [(low, high) for low in range(-8, 8, 2) for high in range(low, 8, 3)]
MEANINGS = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "and": operator.and_,
    "min": min,
    "max": max,
    "div": lambda a, b: int(a / b),
    "rem": lambda a, b: a - b * int(a / b),
}


def pairs(a, b):
    return itertools.product(range(a[0], a[1] + 1), range(b[0], b[1] + 1))


@pytest.mark.parametrize("opcode", MEANINGS)
def test_every_result_lies_in_its_interval(opcode):
    for a, b in itertools.product(ALL, ALL):
        low, high = intervals.combine(opcode, a, b, BITS)
        results = [MEANINGS[opcode](x, y) for x, y in pairs(a, b) if y or opcode not in ("div", "rem")]
        assert all(low <= (result + 8) % 16 - 8 <= high for result in results)


@pytest.mark.parametrize("opcode", ["lt", "le", "gt", "ge", "eq", "ne"])
def test_a_comparison_is_decided_only_if_all_values_agree(opcode):
    for a, b in itertools.product(ALL, ALL):
        outcomes = {getattr(operator, opcode)(x, y) for x, y in pairs(a, b)}
        decided = intervals.decide(opcode, a, b)
        assert outcomes == {decided} or decided is None
        assert decided is not None or len(outcomes) == 2 or opcode in ("eq", "ne")
