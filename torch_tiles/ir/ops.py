"""The op table: each opcode's type rule, memory effect and meaning.

Operands of an elementwise op all have one shape; the front end broadcasts and promotes first.
Signedness belongs to the type. Integer arithmetic wraps. Float arithmetic rounds each op on its own: only the
`contract` pass makes an `fma`. fp8 types are storage: they are cast, moved, selected and fed to `dot`, no more.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torch_tiles.errors import CompilationError
from torch_tiles.ir.nodes import Op, Value
from torch_tiles.ir.types import DType, ElementType, PointerType, Shape, TileType, float32, float64, int1, int32, int64

MATH_FUNCTIONS = ("exp", "exp2", "log", "log2", "cos", "sin", "sqrt", "sqrt_rn", "rsqrt", "erf", "floor", "ceil")
ORDERINGS = ("lt", "le", "gt", "ge")
COMPARISONS = (*ORDERINGS, "eq", "ne")
MASK_POSITION = {"load": 1, "store": 2, "atomic": 2}  # among the operands, if there are three


class Effect(enum.Flag):
    NONE = 0
    READ = enum.auto()  # of global memory, through operand 0
    WRITE = enum.auto()  # likewise
    OTHER = enum.auto()  # must happen, and in order


class Trait(enum.Flag):
    NONE = 0
    ELEMENTWISE = enum.auto()  # element i of a result depends on element i of the operands alone
    VIEW = enum.auto()  # only rearranges or repeats elements
    ONE_TO_ONE = enum.auto()  # a view that has each element of its one operand once
    FOLD = enum.auto()  # combines elements along an axis
    CONTROL_FLOW = enum.auto()
    DOT = enum.auto()


TypeRule = Callable[[Op], list[TileType]]


@dataclass(frozen=True, slots=True)
class OpInfo:
    rule: TypeRule
    effect: Effect = Effect.NONE
    traits: Trait = Trait.NONE

    @property
    def elementwise(self) -> bool:
        return Trait.ELEMENTWISE in self.traits


def _require(holds: bool, op: Op, problem: str) -> None:
    if not holds:
        operands = ", ".join(str(operand.type) for operand in op.operands)
        raise CompilationError(f"{op.opcode}({operands}): {problem}", op.location)


def _types(values: Iterable[Value]) -> list[TileType]:
    return [value.type for value in values]


def _one_shape(op: Op) -> Shape:
    shape = op.operands[0].shape if op.operands else ()
    _require(all(operand.shape == shape for operand in op.operands), op, "operands differ in shape")
    return shape


def _is_number(element: ElementType) -> bool:
    return element.is_int() or element.is_standard_floating()


def _arithmetic(arity: int, accepts: Callable[[ElementType], bool], result: DType | None = None) -> OpInfo:
    def rule(op: Op) -> list[TileType]:
        first = op.operands[0].type
        _require(_types(op.operands) == [first] * arity, op, f"needs {arity} operands of one type")
        _require(accepts(first.element), op, f"is not defined on {first.element}")
        return [TileType(result or first.element, first.shape)]

    return OpInfo(rule, traits=Trait.ELEMENTWISE)


def _select(op: Op) -> list[TileType]:
    condition, chosen, other = op.operands
    _require(condition.element == int1 and chosen.type == other.type, op, "needs int1 and two values of one type")
    return [TileType(chosen.element, _one_shape(op))]


def _cast(op: Op) -> list[TileType]:
    source, target = op.operands[0].type, op.attributes["to"]
    if op.opcode == "bitcast":
        _require(source.element.bits == target.bits, op, f"{target} has another width")
    else:
        _require(not source.element.is_ptr() and not target.is_ptr(), op, "pointers only bitcast")
    return [TileType(target, source.shape)]


def _offset(op: Op) -> list[TileType]:
    pointer, count = op.operands
    _require(pointer.element.is_ptr() and count.element.is_int(), op, "needs a pointer and an integer")
    return [TileType(pointer.element, _one_shape(op))]


def _declared(op: Op) -> list[TileType]:
    return [TileType(dtype, _one_shape(op)) for dtype in op.attributes["dtypes"]]


def _broadcast(op: Op) -> list[TileType]:
    source, shape = op.operands[0].type, op.attributes["shape"]
    fits = len(source.shape) == len(shape) and all(a in (1, b) for a, b in zip(source.shape, shape, strict=True))
    _require(fits or not source.shape, op, f"does not broadcast to {list(shape)}")
    return [TileType(source.element, shape)]


def _expand_dims(op: Op) -> list[TileType]:
    source, axis = op.operands[0].type, op.attributes["axis"]
    _require(0 <= axis <= len(source.shape), op, f"has no place {axis}")
    return [TileType(source.element, (*source.shape[:axis], 1, *source.shape[axis:]))]


def _reshape(op: Op) -> list[TileType]:
    source, shape = op.operands[0].type, op.attributes["shape"]
    _require(math.prod(shape) == source.numel, op, f"{list(shape)} holds another number of elements")
    return [TileType(source.element, shape)]


def _permute(op: Op) -> list[TileType]:
    source, order = op.operands[0].type, op.attributes["order"]
    _require(sorted(order) == list(range(len(source.shape))), op, f"{list(order)} is no order of its dimensions")
    return [TileType(source.element, tuple(source.shape[dim] for dim in order))]


def _join(op: Op) -> list[TileType]:
    left, right = _types(op.operands)
    _require(left == right, op, "needs two values of one type")
    return [TileType(left.element, (*left.shape, 2))]


def _split(op: Op) -> list[TileType]:
    source = op.operands[0].type
    _require(source.shape[-1:] == (2,), op, "the last dimension must be 2")
    return [TileType(source.element, source.shape[:-1])] * 2


def _gather(op: Op) -> list[TileType]:
    (source, index), axis = op.operands, op.attributes["axis"]
    rest = [shape[:axis] + shape[axis + 1 :] for shape in (source.shape, index.shape)]
    _require(0 <= axis < len(source.shape) == len(index.shape), op, f"both need dimension {axis}")
    _require(index.element == int32 and rest[0] == rest[1], op, "needs int32 indices that match off the axis")
    return [TileType(source.element, index.shape)]


def _access(*signatures: str) -> TypeRule:
    """The operands after the pointer, as letters: v is a value of the pointee's type and m a mask."""

    def rule(op: Op) -> list[TileType]:
        pointer, *rest = op.operands
        _require(isinstance(pointer.element, PointerType), op, "the first operand must be a pointer")
        accepted = [[pointer.dtype if letter == "v" else int1 for letter in letters] for letters in signatures]
        _require([operand.element for operand in rest] in accepted, op, "operands do not match the pointer")
        result = TileType(pointer.dtype, _one_shape(op))
        return [] if op.opcode == "store" else [result]

    return rule


def _fold(op: Op) -> list[TileType]:
    shape, axis, (combiner,) = _one_shape(op), op.attributes["axis"], op.regions
    scalars = [TileType(operand.element) for operand in op.operands]
    _require(0 <= axis < len(shape), op, f"has no dimension {axis}")
    _require(_types(combiner.arguments) == scalars * 2, op, "the combiner takes two scalars for each operand")
    _require(_types(combiner.yielded) == scalars, op, f"the combiner returns {_types(combiner.yielded)}")
    kept = shape if op.opcode == "scan" else shape[:axis] + shape[axis + 1 :]
    return [TileType(operand.element, kept) for operand in op.operands]


def _dot(op: Op) -> list[TileType]:
    a, b, total = _types(op.operands)
    _require(len(a.shape) == len(b.shape) in (2, 3), op, "needs two matrices, or two batches of them")
    _require(a.shape[:-2] == b.shape[:-2] and a.shape[-1] == b.shape[-2], op, "the inner dimensions differ")
    _require(total.shape == (*a.shape[:-1], b.shape[-1]), op, "the accumulator has another shape")
    return [total]


def _for(op: Op) -> list[TileType]:
    bounds, carried, (body,) = _types(op.operands[:3]), _types(op.operands[3:]), op.regions
    _require(bounds == [TileType(bounds[0].element)] * 3 and bounds[0].element.is_int(), op, "bad bounds")
    _require(_types(body.arguments) == [bounds[0], *carried], op, "the body takes other types")
    _require(_types(body.yielded) == carried, op, "the body yields other types")
    return carried


def _while(op: Op) -> list[TileType]:
    carried, (test, body) = _types(op.operands), op.regions
    _require(_types(test.arguments) == _types(body.arguments) == carried, op, "a region takes other types")
    _require(_types(test.yielded) == [TileType(int1)] and _types(body.yielded) == carried, op, "bad yield")
    return carried


def _if(op: Op) -> list[TileType]:
    then, otherwise = (_types(region.yielded) for region in op.regions)
    _require(_types(op.operands) == [TileType(int1)], op, "needs a scalar int1")
    _require(then == otherwise, op, "the branches yield different types")
    return then


def _condition(op: Op) -> list[TileType]:
    _require(op.operands[0].element == int1, op, "needs int1")
    return []


def _prefetch(op: Op) -> list[TileType]:
    pointer, count = op.operands
    _require(pointer.element.is_ptr() and count.element == int32 and not _one_shape(op), op, "needs two scalars")
    return []


def _descriptor(op: Op) -> list[TileType]:
    block, (base, *rest) = op.attributes["block"], op.operands
    rank, tile = len(block), TileType(base.dtype, op.attributes.get("shape", block))
    fields = [TileType(int32)] * rank + [TileType(int64)] * (rank - 1)
    fields += [TileType(int32)] * rank if op.opcode != "check_descriptor" else []
    fields += [tile] if op.opcode in ("descriptor_store", "descriptor_reduce") else []
    _require(base.type.is_ptr() and _types(rest) == fields, op, f"does not match blocks of {list(block)}")
    return [tile] if op.opcode == "descriptor_load" else []


def _nothing(op: Op) -> list[TileType]:
    return []


_READ_WRITE = Effect.READ | Effect.WRITE

OPS: dict[str, OpInfo] = {
    # A scalar. Attributes: value (an int in the type's range, or a float that the back end rounds), dtype.
    "constant": OpInfo(lambda op: [TileType(op.attributes["dtype"])]),
    # Attribute: axis. With num_ctas above one, a program is a whole cluster.
    "program_id": OpInfo(lambda op: [TileType(int32)]),
    "num_programs": OpInfo(lambda op: [TileType(int32)]),
    # Attributes: start, size.
    "arange": OpInfo(lambda op: [TileType(int32, (op.attributes["size"],))]),
    **dict.fromkeys(("add", "sub", "mul"), _arithmetic(2, _is_number)),
    # Integers truncate as in C. fp32 division may be 2 ulp off unless the attribute exact is true.
    # Float rem is fmod. Division by zero is a fault only where the result is used unmasked.
    **dict.fromkeys(("div", "rem"), _arithmetic(2, _is_number)),
    # A NaN operand is ignored unless the attribute propagate_nan is true.
    **dict.fromkeys(("min", "max"), _arithmetic(2, _is_number)),
    **dict.fromkeys(("neg", "abs"), _arithmetic(1, _is_number)),
    # A shift count is read as unsigned; the width or more shifts everything out. shr keeps a signed type's sign.
    **dict.fromkeys(("and", "or", "xor", "shl", "shr", "mulhi"), _arithmetic(2, lambda element: element.is_int())),
    "fma": _arithmetic(3, lambda element: element.is_standard_floating()),
    # With a NaN operand only ne is true.
    **dict.fromkeys(COMPARISONS, _arithmetic(2, _is_number, int1)),
    # Attribute: function, one of MATH_FUNCTIONS. On a GPU, fp32 exp, exp2, sqrt and rsqrt are approximate.
    "math": _arithmetic(1, lambda element: element in (float32, float64)),
    "select": OpInfo(_select, traits=Trait.ELEMENTWISE),
    # Attributes: to; rounding, "rtne" (the default) or "rtz", for narrowing floats. To int1 is `!= 0`.
    # Float to integer truncates and saturates. To fp8 saturates at the largest finite value.
    "cast": OpInfo(_cast, traits=Trait.ELEMENTWISE),
    # Attribute: to. Also between pointer types, and between pointers and 64-bit integers.
    "bitcast": OpInfo(_cast, traits=Trait.ELEMENTWISE),
    # A pointer moved by a number of elements.
    "offset": OpInfo(_offset, traits=Trait.ELEMENTWISE),
    # A libdevice call. Attributes: symbol, dtypes (of the one result).
    "extern": OpInfo(_declared, traits=Trait.ELEMENTWISE),
    # Attributes: asm, constraints, dtypes, pack, pure.
    "inline_asm": OpInfo(_declared, traits=Trait.ELEMENTWISE),
    # The operand, with a promise. Attributes: kind (multiple_of, max_contiguous, max_constancy), values (by dimension).
    "hint": OpInfo(lambda op: _types(op.operands), traits=Trait.ELEMENTWISE),
    # Attribute: shape. From a scalar, or from a tile of the same rank.
    "broadcast": OpInfo(_broadcast, traits=Trait.VIEW),
    # Attribute: axis.
    "expand_dims": OpInfo(_expand_dims, traits=Trait.VIEW | Trait.ONE_TO_ONE),
    # Attribute: shape. Keeps row-major order.
    "reshape": OpInfo(_reshape, traits=Trait.VIEW | Trait.ONE_TO_ONE),
    # Attribute: order. Dimension i of the result is dimension order[i] of the operand.
    "permute": OpInfo(_permute, traits=Trait.VIEW | Trait.ONE_TO_ONE),
    # Two tiles into one with a last dimension of 2, and back.
    "join": OpInfo(_join, traits=Trait.VIEW),
    "split": OpInfo(_split, traits=Trait.VIEW),
    # (source, index). Attribute: axis.
    "gather": OpInfo(_gather),
    # (pointer) or (pointer, mask, other). Optional attributes: cache_modifier, eviction_policy, volatile.
    "load": OpInfo(_access("", "mv"), Effect.READ),
    # (pointer, value) or (pointer, value, mask). Optional attributes: cache_modifier, eviction_policy.
    "store": OpInfo(_access("v", "vm"), Effect.WRITE),
    # (pointer, value) or (pointer, value, mask); gives the old value, or zero where masked off.
    # Attributes: kind (add, min, max, and, or, xor, xchg; min and max also on floats),
    # sem (relaxed, acquire, release, acq_rel), scope (cta, gpu, sys).
    "atomic": OpInfo(_access("v", "vm"), _READ_WRITE),
    # (pointer, expected, value); compares bits and gives the old value. Attributes: sem, scope.
    "atomic_cas": OpInfo(_access("vv"), _READ_WRITE),
    # (base, *sizes, *strides), as in `descriptors.py`: a fault unless they are aligned. Attribute: block.
    "check_descriptor": OpInfo(_descriptor, Effect.OTHER),
    # The same, then the block's offsets. Also: padding ("zero" or "nan"). The GPU back end may add the tile's shape.
    "descriptor_load": OpInfo(_descriptor, Effect.READ),
    # The same, then the tile. The second updates each element atomically. Also: kind (add, min, max, and, or, xor).
    "descriptor_store": OpInfo(_descriptor, Effect.WRITE),
    "descriptor_reduce": OpInfo(_descriptor, _READ_WRITE),
    # Attribute: axis. The combiner takes (*left, *right) and must be associative and commutative.
    "reduce": OpInfo(_fold, traits=Trait.FOLD),
    # Inclusive. Attributes: axis, reverse. The combiner takes (*earlier, *later) and must be associative.
    "scan": OpInfo(_fold, traits=Trait.FOLD),
    # (a, b, accumulator). Attribute: precision for fp32 operands ("tf32", "tf32x3" or "ieee").
    "dot": OpInfo(_dot, traits=Trait.DOT),
    # (start, stop, step, *carried), counting as Python's range; the body takes (counter, *carried).
    # Optional attributes: num_stages, warp_specialize.
    "for": OpInfo(_for, traits=Trait.CONTROL_FLOW),
    # (*carried). Both regions take the carried values; the first yields whether to run the second.
    "while": OpInfo(_while, traits=Trait.CONTROL_FLOW),
    "if": OpInfo(_if, traits=Trait.CONTROL_FLOW),
    "yield": OpInfo(_nothing, Effect.OTHER),
    # The GPU back end adds the attributes level and reason.
    "barrier": OpInfo(_nothing, Effect.OTHER),
    # Waits until the kernel before this one has ended. No access moves across it.
    "gdc_wait": OpInfo(_nothing, Effect.OTHER),
    # Lets the next kernel start, once every program has come here or ended.
    "gdc_launch_dependents": OpInfo(_nothing, Effect.OTHER),
    # (pointer, count), both scalars: a hint that these elements will be read soon.
    "prefetch": OpInfo(_prefetch, Effect.OTHER),
    # (condition), of any shape. Attribute: message. With may_trap, a GPU may leave that out to stay fast.
    "assert": OpInfo(_condition, Effect.OTHER),
    # (condition), which the compiler may take as true.
    "assume": OpInfo(_condition, Effect.OTHER),
    # One line for each element of each operand. Attributes: prefix, hex.
    "print": OpInfo(_nothing, Effect.OTHER),
    # The rest exist only inside the GPU back end.
    # Any number of tiles, moved between threads into other layouts. With the attribute shape, also reshaped.
    "convert": OpInfo(lambda op: [TileType(v.element, op.attributes.get("shape", v.shape)) for v in op.operands]),
    # The same tile in the same threads, with its registers in another order.
    "relabel": OpInfo(lambda op: _types(op.operands), traits=Trait.VIEW),
    # (pointer, the next iteration's): a hint that the addresses `steps` iterations on, at that pace, will be read.
    "prefetch_onward": OpInfo(_nothing, Effect.OTHER),
    # Attribute: buffer, a ring of tiles in shared memory.
    **dict.fromkeys(("allocate", "release"), OpInfo(_nothing, Effect.OTHER)),
    # (slot, whether to copy at all, pointer[, mask]): an asynchronous load, of zeros where masked off. Also: run.
    "copy": OpInfo(_nothing, Effect.OTHER),
    # The first closes a group of copies. The second waits until at most `pending` of the thread's groups run.
    **dict.fromkeys(("commit_copies", "wait_copies"), OpInfo(_nothing, Effect.OTHER)),
    # (slot, tile) and (slot).
    "write_shared": OpInfo(_nothing, Effect.OTHER),
    "read_shared": OpInfo(lambda op: [TileType(op.attributes["buffer"].dtype, op.attributes["buffer"].shape)]),
    # Zero, which the assembler cannot know, nor that those of another `number` are equal to it.
    "opaque_zero": OpInfo(lambda op: [TileType(int32)]),
    # (slot, indices). Attribute: axis. A gather from the buffer.
    "gather_shared": OpInfo(lambda op: [TileType(op.attributes["buffer"].dtype, op.operands[1].shape)]),
    # An asynchronous dot. Where the attribute a or b names a buffer, that operand is a slot.
    # With the attribute waits, it is not asynchronous after all. Warpgroups take turns from awaits_turn to passes_turn.
    "wgmma": OpInfo(lambda op: [op.operands[2].type], traits=Trait.DOT),
    # Attribute: buffer, of a ring that the copy engine fills. These wait for its next slot to be empty, or full.
    **dict.fromkeys(("claim_slot", "take_slot"), OpInfo(lambda op: [TileType(int32)], Effect.OTHER)),
    # A descriptor_load with a claimed slot as its last operand; passing over a slot to take; and handing (slot) back.
    **dict.fromkeys(("fill_slot", "skip_slot", "free_slot"), OpInfo(_nothing, Effect.OTHER)),
    # A producer leases room for the tensor maps that the host cannot make, and updates one with a descriptor_load's
    # operands before it fills a slot from that.
    **dict.fromkeys(("lease_maps", "update_map", "return_maps"), OpInfo(_nothing, Effect.OTHER)),
    # The first sets up all rings. The second waits until all slots of its buffer are empty.
    **dict.fromkeys(("start_rings", "drain_ring"), OpInfo(_nothing, Effect.OTHER)),
    # The number of a warp's consumer, or more for the producer; and whether this is the one chosen thread of `warp`.
    "warp_role": OpInfo(lambda op: [TileType(int32)]),
    "elect": OpInfo(lambda op: [TileType(int1)]),
    # Attribute: count, for each thread of the warpgroup.
    "set_registers": OpInfo(_nothing, Effect.OTHER),
    # Two consumers take turns in each `part` of an iteration. A loop with passes_turn passes one as it ends.
    **dict.fromkeys(("start_turns", "wait_turn", "pass_turn"), OpInfo(_nothing, Effect.OTHER)),
    # Its operands, once at most `pending` dots run.
    "wait_dots": OpInfo(lambda op: _types(op.operands), Effect.OTHER),
}


def _having(trait: Trait) -> frozenset[str]:
    return frozenset(opcode for opcode, info in OPS.items() if trait in info.traits)


VIEWS, ONE_TO_ONE_VIEWS, FOLDS = _having(Trait.VIEW), _having(Trait.ONE_TO_ONE), _having(Trait.FOLD)
CONTROL_FLOW, DOTS = _having(Trait.CONTROL_FLOW), _having(Trait.DOT)
ACCESSES = frozenset(opcode for opcode, info in OPS.items() if info.effect & _READ_WRITE)


def effect_of(op: Op) -> Effect:
    """What the op does besides giving results, its regions included."""
    effect = OPS[op.opcode].effect
    if op.attributes.get("volatile") or not op.attributes.get("pure", True):
        effect |= Effect.OTHER
    for region in op.regions:
        for inner in region.ops[:-1]:
            effect |= effect_of(inner)
    return effect
