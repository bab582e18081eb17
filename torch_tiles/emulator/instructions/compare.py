"""Comparisons and selection."""

from __future__ import annotations

import numpy as np

from torch_tiles.emulator.floats import FORMATS
from torch_tiles.emulator.instructions.arithmetic import format_of, per_element
from torch_tiles.emulator.kernel import TYPES, UNSIGNED, Array
from torch_tiles.emulator.table import Form, Function, plain, pure

COMPARISONS: dict[str, Function] = {
    "eq": np.equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "lo": np.less,
    "ls": np.less_equal,
    "hi": np.greater,
    "hs": np.greater_equal,
    "ne": lambda a, b: (a < b) | (a > b) if a.dtype.kind == "f" else a != b,
    "neu": np.not_equal,
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}
COMBINERS = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
OF_FLOATS = "{eq,ne,lt,le,gt,ge,equ,neu,ltu,leu,gtu,geu,num,nan}"
ORDERED = "{eq,ne,lt,le,gt,ge}"


def _comparison(form: Form) -> Function:
    compare, name = COMPARISONS[form.pick(COMPARISONS)], form.types[-1]
    if "bf16" not in name and "ftz" not in form:
        return compare
    source = format_of(name)
    prepare = (lambda stored: source.flush(source.decode(stored))) if "ftz" in form else source.decode
    return lambda a, b: compare(prepare(a), prepare(b))


def _set_predicates(form: Form) -> Function:
    """The second result is the comparison's negation, or for a packed type that of the upper halves."""
    compare, combine = per_element(form.types[-1], _comparison(form)), COMBINERS.get(form.pick(COMBINERS))

    def run(a: Array, b: Array, *other: Array) -> tuple[Array, Array]:
        result = compare(a, b)
        first, second = (result, ~result) if result.dtype == bool else (result & 1 != 0, result > 1)
        return (combine(first, other[0]), combine(second, other[0])) if combine else (first, second)

    return run


pure(
    f"setp.{{eq,ne}}.b{{16,32,64}} setp.{ORDERED}.{{s,u}}{{16,32,64}} setp.{{lo,ls,hi,hs}}.u{{16,32,64}} "
    f"setp.{OF_FLOATS}{{,.ftz}}.{{f32,f16,f16x2}} setp.{OF_FLOATS}.{{f64,bf16,bf16x2}}",
    "pred pred = T T",
)(_set_predicates)
pure(f"setp.{ORDERED}.{{and,or,xor}}.{{s32,u32,f32}}", "pred pred = T T pred")(_set_predicates)


@pure(
    f"set.{ORDERED}.{{u32,s32,f32}}.{{s32,u32,f32}} set.{OF_FLOATS}.{{u32,f16x2}}.f16x2 "
    f"set.{OF_FLOATS}.{{u32,bf16x2}}.bf16x2",
    "D = T T",
)
def _set(form: Form) -> Function:
    compare, (target, source) = _comparison(form), form.types
    bits = UNSIGNED[TYPES[source.removesuffix("x2")].itemsize]
    true = format_of(target).encode(np.ones(1)).view(bits) if "f" in target else ~np.zeros(1, bits)
    return per_element(source, lambda a, b: compare(a, b) * true)


plain("selp.{b,s,u}{16,32,64} selp.{f32,f64}", "T = T T pred", lambda a, b, choice: np.where(choice, a, b))


@pure("testp.{finite,infinite,number,notanumber,normal,subnormal}.{f32,f64}", "pred = T")
def _classify(form: Form) -> Function:
    def subnormal(a: Array) -> Array:
        return (np.abs(a) < FORMATS[form.types[0]].smallest_normal) & (a != 0)

    tests: dict[str, Function] = {
        "finite": np.isfinite,
        "infinite": np.isinf,
        "number": lambda a: a == a,
        "notanumber": np.isnan,
        "normal": lambda a: np.isfinite(a) & ~subnormal(a),  # The ISA counts zero as normal.
        "subnormal": subnormal,
    }
    return tests[form.pick(tests)]
