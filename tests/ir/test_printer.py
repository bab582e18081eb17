from torch_tiles.ir import Builder, Parameter, PointerType, print_function
from torch_tiles.ir.types import int32


def test_the_text_shows_guarantees_attributes_and_regions():
    b = Builder("count", [Parameter("p", PointerType(int32), 16, distinct=True), Parameter("n", int32)])
    p, n = b.block.arguments
    one = b.constant(1, int32)
    with b.region([n.type]) as body:
        b.op("store", p, body.arguments[0], cache_modifier=".cg")
        b.op("yield")
    b.op("for", one, n, one, regions=[body])
    header, *lines = print_function(b.function).splitlines()
    assert header.startswith("kernel count(%p: pointer<int32> divisor=16 distinct, %n: int32) Options(num_warps=4")
    assert lines == [
        "  %2: int32 = constant(value=1, dtype=int32)",
        "  for(%2, %n, %2)",
        "    ^(%3: int32)",
        "      store(%p, %3, cache_modifier='.cg')",
        "      yield()",
    ]
