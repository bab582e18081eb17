import pytest

from torch_tiles.ir import Builder, Options, Parameter, PointerType, TileType
from torch_tiles.ir.passes import optimize
from torch_tiles.ir.types import float32, int1, int8, int32, int64, uint8


def start(dtype=float32, **options):
    builder = Builder(
        "k", [Parameter("p", PointerType(dtype)), *(Parameter(n, dtype) for n in "xy")], Options(**options)
    )
    return builder, *builder.block.arguments


def optimized(builder):
    optimize(builder.function)
    return [op.opcode for op in builder.function.body.walk()]


def test_integer_identities_vanish():
    b, p, x, _ = start(int32)
    b.op("store", p, b.value("add", b.constant(0, int32), b.value("mul", x, b.constant(1, int32))))
    assert optimized(b) == ["store"]
    assert b.block.ops[0].operands == [p, x]


def test_adding_a_float_zero_stays_because_it_clears_a_negative_zero():
    b, p, x, _ = start()
    b.op("store", p, b.value("add", x, b.constant(0, float32)))
    assert optimized(b) == ["constant", "add", "store"]


def test_equal_pure_ops_merge_but_loads_and_signed_zeros_do_not():
    b, p, x, _ = start()
    for zero in (0.0, -0.0, 0.0):
        b.op("store", p, b.value("max", b.value("load", p), b.value("min", x, b.constant(zero, float32))))
    opcodes = optimized(b)
    assert [opcodes.count(opcode) for opcode in ("constant", "min", "load")] == [2, 2, 3]


def test_a_value_from_one_branch_is_not_reused_after_it():
    b, p, x, y = start()
    with b.region() as then:
        b.op("store", p, b.value("neg", x))
        b.op("yield")
    with b.region() as otherwise:
        b.op("yield")
    b.op("if", b.value("lt", x, y), regions=[then, otherwise])
    b.op("store", p, b.value("neg", x))
    assert optimized(b).count("neg") == 2


def test_a_mask_that_is_always_on_is_dropped():
    b, p, x, _ = start()
    on = b.constant(1, int1)
    b.op("store", p, b.value("load", p, on, x), on)
    assert optimized(b) == ["load", "store"]
    assert [len(op.operands) for op in b.block.ops] == [1, 2]


def test_only_ops_with_an_effect_survive_unused():
    b, p, x, _ = start(int32)
    b.value("load", p)
    b.value("load", p, volatile=True)
    b.value("atomic", p, x, kind="add", sem="relaxed", scope="gpu")
    with b.region([TileType(int32)]) as body:
        b.value("load", p)
        b.op("yield")
    b.op("for", x, x, x, regions=[body])
    assert optimized(b) == ["load", "atomic"]
    assert b.block.ops[0].attributes == {"volatile": True}


@pytest.mark.parametrize(("product_first", "negated"), [(True, 2), (False, 0)])
def test_a_difference_with_a_product_becomes_an_fma(product_first, negated):
    b, p, x, y = start()
    operands = [b.value("mul", x, x), y]
    b.op("store", p, b.value("sub", *operands[:: 1 if product_first else -1]))
    assert optimized(b) == ["neg", "fma", "store"]
    neg, fma, _ = b.block.ops
    assert fma.operands[negated] is neg.result
    assert neg.operands == [y if product_first else x]


def test_a_product_with_two_uses_is_not_contracted():
    b, p, x, y = start()
    product = b.value("mul", x, y)
    b.op("store", p, b.value("sub", product, b.value("max", product, y)))
    assert optimized(b) == ["mul", "max", "sub", "store"]


def test_contraction_can_be_turned_off():
    b, p, x, y = start(enable_fp_fusion=False)
    b.op("store", p, b.value("add", b.value("mul", x, x), y))
    assert optimized(b) == ["mul", "add", "store"]


@pytest.mark.parametrize(("number", "to", "folded"), [(1, int64, 1), (-1, uint8, 255), (200, int8, -56)])
def test_a_cast_of_an_integer_constant_is_a_constant(number, to, folded):
    b, p, _, _ = start(to)
    b.op("store", p, b.value("cast", b.constant(number, int32), to=to))
    assert optimized(b) == ["constant", "store"]
    assert b.block.ops[0].attributes == {"value": folded, "dtype": to}
