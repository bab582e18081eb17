import pytest

from torch_tiles.errors import CompilationError
from torch_tiles.ir import Builder, Parameter, TileType, verify
from torch_tiles.ir.types import MAX_TILE_ELEMENTS, float32, int32


@pytest.fixture
def loop():
    b = Builder("k", [Parameter("n", int32)])
    (n,) = b.block.arguments
    with b.region([n.type, n.type]) as body:
        b.op("yield", b.value("add", *body.arguments))
    b.op("for", n, n, n, n, regions=[body])
    verify(b.function)
    return b, body


def test_a_regions_value_is_out_of_scope_after_it(loop):
    b, body = loop
    b.value("neg", body.yielded[0])
    with pytest.raises(CompilationError, match="neg uses a value that is not in scope"):
        verify(b.function)


def test_a_region_needs_its_yield(loop):
    b, body = loop
    body.ops.pop()
    with pytest.raises(CompilationError, match="a yield must end each region"):
        verify(b.function)


def test_a_result_must_follow_its_type_rule(loop):
    b, body = loop
    body.yielded[0].type = TileType(float32)
    with pytest.raises(CompilationError, match="the results of add"):
        verify(b.function)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda b: b.value("add", b.constant(1, int32), b.constant(1, float32)), r"add\(int32, fp32\): needs 2"),
        (lambda b: b.value("xor", b.constant(1, float32), b.constant(1, float32)), "not defined on fp32"),
        (lambda b: b.value("broadcast", b.constant(1, int32, (3,)), shape=(4,)), "does not broadcast"),
        (lambda b: b.value("arange", start=0, size=MAX_TILE_ELEMENTS + 1), "outside the limit"),
    ],
)
def test_the_builder_refuses_a_wrong_op(build, message):
    with pytest.raises(CompilationError, match=message):
        build(Builder("k", []))
