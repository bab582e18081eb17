import math

import pytest
import torch

import torch_tiles as tt
import torch_tiles.language as tl
from tests.language.harness import check, integers


@tt.jit
def compare(x, y):
    if x < y:
        return -1
    elif x == y:
        return 0
    return 1


@tt.jit
def gcd_and_quotient(a, b):
    quotient = a // b if b != 0 else -1
    while b != 0:
        a, b = b, a % b
    return a, quotient


@tt.jit
def range_sum(start, stop, step):
    total = 0
    for i in range(start, stop, step):
        if i % 2 == 0:
            total += 1
    return total


@tt.jit
def running_sums(a, b, c, d):
    return a, a + b, a + b + c, a + b + c + d


def test_each_element_takes_its_own_branches_and_iterations(device):
    a, b = integers(0, 40, 6, 10), integers(0, 4, 10, seed=1) * 3
    top = 2**31 - 1

    def each(function):
        return torch.tensor(
            [[function(x, y) for x, y in zip(row, b.tolist(), strict=True)] for row in a.tolist()]
        ).int()

    def evens(*bounds):
        return sum(i % 2 == 0 for i in range(*bounds))

    expected = {
        "tl.map_elementwise(compare, a, b)": (a - b).sign(),
        "tl.map_elementwise(gcd_and_quotient, a, b)[0]": each(math.gcd),
        "tl.map_elementwise(gcd_and_quotient, a, b)[1]": each(lambda x, y: x // y if y else -1),
        "tl.map_elementwise(range_sum, a, 20, b - 4)": each(lambda x, y: evens(x, 20, y - 4)),
        f"tl.map_elementwise(range_sum, {top} - a, {top}, b + 1)": each(lambda x, y: evens(top - x, top, y + 1)),
        "tl.map_elementwise(running_sums, a, pack=4)[0]": a.view(-1, 4).cumsum(1).view_as(a).int(),
    }
    check(device, {"a": a, "b": b}, expected, names=globals())


def test_memory_and_asserts_are_reached_only_by_the_elements_that_get_there(device):
    @tt.jit
    def visit(table, counts, place):
        found = -1
        if place < 4:
            tl.device_assert(place < 4)
            found = tl.load(table + place)
            tl.atomic_add(counts + place, 1)
        return found

    @tt.jit
    def kernel(table, counts, places):
        at = places + tl.arange(0, 5)
        tl.store(at, tl.map_elementwise(visit, table, counts, tl.load(at)))

    lists = [10, 11, 12, 13], [0] * 4, [1, 2**28, 3, 4, 1]
    table, counts, places = (torch.tensor(each, dtype=torch.int32, device=device) for each in lists)
    kernel[(1,)](table, counts, places)
    assert places.tolist() == [11, -1, 13, -1, 11] and counts.tolist() == [0, 2, 0, 1]


@tt.jit
def makes_a_tile(x):
    return tl.sum(x + tl.arange(0, 4))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("makes_a_tile, a", "`arange` cannot be part of a function that is mapped"),
        ("compare, a, pack=3", "pack cannot be 3"),
        ("compare, a, pack=2", "return 2 scalars of one type"),
        ("compare", "nothing to map over"),
    ],
)
def test_a_wrong_use_is_named(call, message):
    a = integers(0, 4, 6)
    with pytest.raises(tt.CompilationError, match=message):
        check("cpu", {"a": a}, {f"tl.map_elementwise({call})": a}, names=globals())
