import pytest

from torch_tiles.ir import Builder, Effect, Parameter, PointerType
from torch_tiles.ir.provenance import accessed_parameters
from torch_tiles.ir.types import int64


@pytest.fixture
def b():
    return Builder("k", [*(Parameter(name, PointerType(int64)) for name in "pqr"), Parameter("n", int64)])


def accesses(b):
    return accessed_parameters(b.function, Effect.READ), accessed_parameters(b.function, Effect.WRITE)


def test_an_index_that_was_loaded_does_not_make_its_table_written(b):
    p, q, r, n = b.block.arguments
    b.op("store", b.value("offset", q, b.value("load", p)), n)
    b.value("atomic", r, n, kind="add")
    assert accesses(b) == ({0, 2}, {1, 2})


def test_pointers_that_a_loop_swaps_may_be_either(b):
    p, q, _, n = b.block.arguments
    with b.region([n.type, p.type, q.type]) as body:
        _, front, back = body.arguments
        b.op("store", front, n)
        b.op("yield", back, front)
    b.op("for", n, n, n, p, q, regions=[body])
    assert accesses(b) == (set(), {0, 1})


def test_a_pointer_made_from_an_integer_may_be_any(b):
    p, _, _, n = b.block.arguments
    b.op("store", b.value("bitcast", b.value("load", p), to=p.element), n)
    assert accesses(b) == ({0}, {0, 1, 2})
