"""Wherever a watched choice's conditions hold, its code gives what choosing again would."""

import pytest
import sympy

from torch_tiles.packaging.arguments import evaluate
from torch_tiles.packaging.watched_sizes import WatchedSizes, code_of
from torch_tiles.runtime import cdiv, next_power_of_2

CHOICES = {
    "ceiling": (lambda n: cdiv(n, 8) if n > 10 else 1, True),
    "power": (lambda n: cdiv(n, next_power_of_2(n) // 4 or 1), True),
    "ragged": (lambda n: max(100 - n, abs(-n)) + bool(n % 4), True),
    "bits": (lambda n: n // (1 << n.bit_length() - 1), True),
    "printed": (lambda n: len(f"{n}") + int(n / 7), False),
    "hashed": (lambda n: {21: 1}.get(n, 0), False),
}


@pytest.mark.parametrize(("choose", "serves_others"), CHOICES.values(), ids=CHOICES)
def test_a_choice_holds_under_its_conditions(choose, serves_others):
    sizes = WatchedSizes({sympy.Symbol("n"): 21})
    code = code_of(choose(sizes(sympy.Symbol("n"))))
    served = [n for n in range(1, 100) if all(evaluate(each, {"n": n}) for each in sizes.conditions)]
    assert 21 in served and (len(served) > 1) == serves_others
    assert [evaluate(code, {"n": n}) for n in served] == list(map(choose, served))
