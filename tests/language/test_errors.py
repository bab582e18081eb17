"""Each wrong kernel, what its error says, and what it underlines (the text between « and »)."""

import linecache
import operator
import re

import pytest
import torch

import torch_tiles as tt
import torch_tiles.language as tl
from tests.language.harness import define, make_kernel, translate
from torch_tiles.language.context import MAX_NESTING, StaticAssertionError
from torch_tiles.language.missing import MISSING_NAMES

PRELUDE = [
    "i = tl.arange(0, 8)",
    "x = tl.load(p + i)",
    "square = x[:, None] * x[None, :]",
    "half = square.to(tl.float16)",
    "window = tl.make_block_ptr(p, (n,), (1,), (0,), (8,), (0,))",
]
HELPERS = """
import numpy

TABLE = numpy.zeros(4)

def plain(a):
    return a

@tt.jit
def identity(a):
    return a

@tt.jit
def widens(a, b):
    return (a + b).to(tl.float64)

@tt.jit
def stores(a, b):
    tl.store(a.to(tl.int64).to(tl.pi32_t), 0)
    return a
"""
ASM = "tl.inline_asm_elementwise"

MEMORY = {
    "tl.store(p + i, x, «mask=square > 0»)": "mask has shape [8, 8], which does not broadcast to the pointers' [8]",
    "tl.store(p + i, «square»)": "value has shape [8, 8], which does not broadcast to the pointers' [8]",
    "tl.store(p, «x»)": "value has shape [8], which does not broadcast to the pointers' []",
    "(p + i).store(«square»)": "value has shape [8, 8]",
    "tl.atomic_add(p + i, «square»)": "val has shape [8, 8]",
    "tl.load(p + i, i < n, «other=square»)": "other has shape [8, 8]",
    "tl.load(p + i, «i»)": "mask must hold booleans, not int32",
    "tl.load(«i»)": "expected pointers, not a run-time int32[8]",
    "tl.load(«None»)": "expected pointers, not None",
    "tl.store(p, «p»)": "value holds pointers",
    "tl.load(p, «cache_modifier='.wb'»)": "cache_modifier cannot be '.wb'",
    "tl.store(p, 0, «eviction_policy='never'»)": "eviction_policy cannot be 'never'",
    "tl.load(p, «boundary_check=(0,)»)": "only a block pointer takes boundary_check",
    "tl.load(p, «padding_option='zero'»)": "only a block pointer takes padding_option",
    "tl.load(window, «mask=i < n»)": "a block pointer takes no mask",
    "tl.load(window, «boundary_check=(1,)»)": "boundary_check 1 is out of range",
    "tl.load(tl.make_block_ptr(q, 8, 1, 0, 8, 0), «padding_option='nan'»)": "int32 has no NaN",
    "tl.make_block_ptr(«p + i», 8, 1, 0, 8, 0)": "base must be one pointer",
    "tl.make_block_ptr(p, (8,), «(1, 1)», (0,), (8,), (0,))": "strides must be 1 integer scalars",
    "tl.make_block_ptr(p, (8,), (1,), (0,), (8,), «order=(1,)»)": "is no order of 1 dimensions",
    "tl.advance(«p», (1,))": "advance needs a block pointer",
    "«tl.advance(window, (8,))»": "this block pointer is not used",
    "tl.atomic_xor(«p», 1)": "atomic_xor is not defined on fp32",
    "tl.atomic_add(p, 1, «sem='strong'»)": "sem cannot be 'strong'",
    "tl.atomic_cas(p, 0, 1, «scope='warp'»)": "scope cannot be 'warp'",
}
TYPES = {
    "«x + tl.arange(0, 4)»": "shapes [8] and [4] do not broadcast",
    "«x + None»": "expected a tile or a number, not None",
    "«p + x»": "pointer<fp32> + fp32 is not defined",
    "«p * 2»": "pointer<fp32> * int32 is not defined",
    "«tl.maximum(p, p)»": "expected numbers, not pointer<fp32>",
    "«tl.where(i < n, p, x)»": "have no common type",
    "«p.to(tl.float32)»": "pointer<fp32> cannot be cast to fp32",
    "«x // 2»": "// needs integers, not fp32",
    "«i % i.to(tl.uint32)»": "% on int32 and uint32 because they have different signedness",
    "i < «n & x»": "invalid operands of type int32 and fp32: & needs integers or booleans",
    "«~x»": "~ needs integers or booleans",
    "«x ** 2»": "tiles have no ** operator",
    "«square @ square»": "tiles have no @ operator",
    "«i + 2**64»": "does not fit in 64 bits",
    "«i.to(tl.uint64) + -1»": "-1 is out of range for uint64",
    "x.to(«'float16'»)": "'float16' is no element type",
    "x.to(«tl.int64», bitcast=True)": "cannot bitcast fp32 (32 bits) to int64 (64 bits)",
    "x.to(tl.int32, «fp_downcast_rounding='rtz'»)": "does not narrow a float",
    "tl.maximum(x, x, «propagate_nan=True»)": "propagate_nan cannot be True",
    "«tl.exp(half)»": "exp is not defined on fp16; it accepts fp32, fp64",
    "«i.sqrt()»": "sqrt is not defined on int32; it accepts fp32, fp64",
    "«tl.div_rn(x.to(tl.float64), x)»": "div_rn is not defined on fp64; it accepts fp32",
    "«tl.fma(i, i, i)»": "fma is not defined on int32",
    "«tl.umulhi(x, x)»": "it accepts int32, uint32, int64, uint64",
    "«libdevice.tanh(half)»": "libdevice.tanh is not defined on (fp16); it accepts (fp32) or (fp64)",
    "«libdevice.pow(x)»": "libdevice.pow is not defined on (fp32)",
    "«libdevice.tanh()»": "libdevice.tanh is not defined on ()",
    "«tl.rand(0.5, i)»": "the seed must be an integer, not fp32",
    "tl.xor_sum(«x»)": "xor_sum needs integers",
    "tl.reduce(x, 0, «widens»)": "the combiner returns (fp64), but its inputs are (fp32)",
    "tl.reduce(x, 0, «stores»)": "a combiner cannot access memory",
    "tl.reduce(«()», 0, widens)": "there is nothing to combine",
    "cuda.convert_fp8e4b15_to_float16(«x»)": "expected fp8e4b15, not fp32",
    "«cuda.convert_custom_float8(x, tl.float16)»": "cannot convert fp32 to fp16",
}
SHAPES = {
    "tl.arange(0, «n»)": "end must be a compile-time integer, not a run-time int32",
    "size = 8\ntl.zeros(«[size]», tl.int8)": "shape must be a compile-time integer",
    "tl.arange(4, «4»)": "arange(4, 4) is empty",
    "«tl.arange(0, tl.TRITON_MAX_TENSOR_NUMEL + 1)»": "outside the limit of 1 to 1048576 elements",
    "wide = tl.arange(0, 2048)\n«wide[:, None] + wide»": "outside the limit of 1 to 1048576 elements",
    "«tl.zeros([0], tl.int8)»": "outside the limit",
    "tl.full([8], «x», tl.int8)": "full needs a scalar",
    "tl.program_id(«3»)": "the grid has no axis 3",
    "tl.sum(x, «axis=1»)": "axis 1 is out of range for 1 dimensions",
    "«x[0]»": "a tile can only be indexed with `:`, `...` and None",
    "«x[2:4]»": "a tile can only be indexed",
    "«x[i]»": "a tile can only be indexed",
    "«x[:, :]»": "too many indices",
    "tl.expand_dims(x, «(0, 0)»)": "names a dimension twice",
    "«tl.reshape(x, 3, 3)»": "cannot reshape [8] to [3, 3]",
    "«tl.broadcast_to(x, 4)»": "shape [8] does not broadcast to [4]",
    "«tl.permute(square, 0, 0)»": "[0, 0] is no order of the dimensions",
    "«x.T»": "cannot transpose a run-time fp32[8]",
    "tl.topk(x, «9»)": "cannot take 9 of 8 values",
    "tl.histogram(«x», 4)": "histogram needs integers",
    "tl.split(«x»)": "split needs a last dimension of 2",
    "tl.gather(x, «x», 0)": "index must hold integers",
    "tl.gather(square, «i», 0)": "index has shape [8]",
    "«tl.cat(x, square)»": "cannot concatenate shapes [8] and [8, 8]",
    "tl.multiple_of(i, «[2, 2]»)": "multiple_of got [2, 2] for a tile of shape [8]",
    "«tl.dot(x, square)»": "dot cannot multiply shapes [8] and [8, 8]",
    "«tl.dot(square, x[None, :])»": "dot cannot multiply shapes [8, 8] and [1, 8]",
    "«tl.dot(square[None], square.reshape(2, 8, 4))»": "dot cannot multiply shapes [1, 8, 8] and [2, 8, 4]",
    "«tl.dot(square, half)»": "dot needs one dtype, not fp32 and fp16",
    "«tl.dot(square.to(tl.int32), square.to(tl.int32))»": "dot is not defined on int32",
    "tl.dot(half, half, «half»)": "acc is fp16[8, 8], but this product is fp32[8, 8]",
    "tl.dot(half, half, «out_dtype=tl.bfloat16»)": "dot cannot give bf16",
    "tl.dot(half, half, «input_precision='fast'»)": "input_precision cannot be 'fast'",
    "tl.dot(half, half, input_precision='ieee', «allow_tf32=True»)": "are both given",
}
CONTROL_FLOW = {
    "if «x > 0»:\n    pass": "`if` needs a scalar condition, not a tile of int1[8]",
    "y = 1 if «x > 0» else 2": "`if` needs a scalar condition",
    "while «x > 0»:\n    pass": "`while` needs a scalar condition",
    "total = 0.0\nfor _ in range(n):\n    «total += x»": "total is fp32 before the loop, but fp32[8] after its body",
    "while n > 0:\n    «n = n / 2»": "n is int32 before the loop, but fp32 after its body",
    "y = None\nfor _ in range(n):\n    «y = x»": "y is None before the loop, but fp32[8] after its body",
    "if n > 0:\n    «x = x.to(tl.float16)»": "x is fp16[8] if the condition holds, but fp32[8] if not",
    "if n > 0:\n    y = (x, x)\nelse:\n    «y = x»": "y is (fp32[8], fp32[8]) if the condition holds",
    "y = «x if n > 0 else i»": "the result is fp32[8] if the condition holds, but int32[8] if not",
    "if n > 0:\n    «return x»": "the result is fp32[8] if the condition holds, but None if not",
    "if n > 0:\n    y = x\ntl.store(p + i, «y»)": "y is set in only one branch of a run-time `if`",
    "for _ in range(n):\n    y = x\ntl.store(p + i, «y»)": "y is set only inside a run-time loop",
    "for k in range(n):\n    pass\ntl.store(p, «k»)": "k is a loop's counter",
    "k = 0\nfor _ in range(n):\n    tl.store(p, k)\n    for «k» in range(n):\n        pass": "k is a loop's counter",
    "if False:\n    y = x\ntl.store(p + i, «y»)": "y is not defined",
    "for _ in range(n):\n    «return»": "`return` is not supported inside a run-time loop",
    "for _ in «range(0.5)»:\n    pass": "a loop's bounds must be integer scalars",
    "for _ in «range(i)»:\n    pass": "a loop's bounds must be integer scalars",
    "for _ in «range(0, n, 0)»:\n    pass": "step cannot be zero",
    "for «a, b» in range(n):\n    pass": "a range gives one value at a time",
    "for _ in «x»:\n    pass": "cannot loop over a run-time fp32[8]",
    "for _ in «tl.static_range(n)»:\n    pass": "each bound of static_range must be a compile-time integer",
    "for _ in «tl.static_range(10**30)»:\n    pass": "more than the limit of 4096 iterations",
    "for _ in tl.static_range(4096):\n    x += «tl.rand(0, i)»": "more than the limit of 100000 statements",
}
SYNTAX = {
    "y = «p.stride»(0)": "pointer<fp32> has no attribute 'stride'",
    "y = «p.shape[0]»": "a single pointer has no dimensions",
    "y = tl.squeeze(i, «0»)": "dimension 0 of",
    "y = x.to(«dtype=tl.float8e4b8»)": "fp8e4b8 is AMD's format",
    "for _ in range(n):\n    «break»": "`break` is not supported in a kernel",
    "for _ in range(n):\n    «continue»": "`continue` is not supported",
    "«while n > 0:»\n    pass\nelse:\n    pass": "a loop's `else` is not supported",
    "f = «lambda: 0»": "`lambda` is not supported",
    "«def inner():»\n    pass": "a nested function is not supported",
    "«raise ValueError»": "`raise` is not supported",
    "«import os»": "`import` is not supported",
    "«with x:»\n    pass": "this syntax (With) is not supported",
    "(«y := x»)": "`:=` is not supported",
    "«x[0]» = 1": "only names can be assigned to",
    "«x[0]» += 1": "only names can be assigned to",
    "«a, b» = x": "cannot unpack a run-time fp32[8] into 2 names",
    "«a, b» = 1, 2, 3": "cannot unpack 3 values into 2 names",
    "y = «{0: x}»": "a dictionary can only list compile-time values",
    "tl.load(p, «**{}»)": "`**` arguments are not supported",
    "«(1, 2)[n]»": "a compile-time value is needed here, not a run-time int32",
    "«tuple(x)»": "cannot be iterated or unpacked",
    "'é' + «sqare»": "did you mean square?",
    "«tl.lod»(p)": "did you mean load?",
    "«x.size»": "a run-time fp32[8] has no attribute 'size'",
    "y = «TABLE»[0]": "a kernel cannot read the contents of this ndarray",
    "«plain(x)»": "plain is a plain Python function",
    "«identity(x, x)»": "cannot call identity: too many positional arguments",
    "«tl.load(p, maks=None)»": "unexpected keyword argument 'maks'",
    "«n()»": "a run-time int32 is not a function",
    "«float(n)»": "float works only on compile-time values",
    "«math.sqrt(x)»": "sqrt works only on compile-time values",
    "«max(x)»": "reduce a tile with tl.max",
    "y = «1 // 0»": "ZeroDivisionError",
    "«tl.static_assert(x.shape[0] > 8, f'got {x.shape[0]}')»": "static assertion failed: got 8",
    "«assert x.numel == 9»": "static assertion failed: x.numel == 9",
    "tl.static_assert(«n > 0»)": "static_assert got a run-time int1",
    "tl.device_print(«x»)": "prefix must be a string",
    f"{ASM}('', «'=r'», [i], tl.int32, True, 1)": "do not describe 1 output and 1 input registers",
    f"{ASM}('', «'=r,q'», [i], tl.int32, True, 1)": "do not describe",
    f"{ASM}(«'mov.b32 $0, $2;'», '=r,r', [i], tl.int32, True, 1)": "the assembly uses $2, but has only 2 operands",
    f"{ASM}('', '=r,r', «i», tl.int32, True, 1)": "args must be a list",
    f"{ASM}('', '=r,r', [i], tl.int32, True, «pack=0»)": "pack cannot be 0",
    f"«{ASM}(1, '=r,r', [i], tl.int32, True, 1)»": "asm and constraints must be strings",
    "tl.extern_elementwise(«'mine'», 'mine.bc', [x], {}, True)": "cannot link the library 'mine'",
    **{f"«tl.{name}»": f"tl.{name} is a Triton name that torch_tiles does not have" for name in MISSING_NAMES},
}
CASES = MEMORY | TYPES | SHAPES | CONTROL_FLOW | SYNTAX


def error_of(kernel, **arguments):
    with pytest.raises(tt.CompilationError) as caught:
        translate(kernel, **arguments)
    return caught.value


@pytest.mark.parametrize("source", CASES)
def test_an_error_names_the_cause_the_span_and_a_fix(source):
    kernel = make_kernel(["p", "q", "n"], [*PRELUDE, re.sub("[«»]", "", source)], **define(HELPERS))
    error = error_of(kernel, p=tl.pointer_type(tl.float32), q=tl.pi32_t, n=tl.int32)
    assert type(error) in (tt.CompilationError, StaticAssertionError) and CASES[source] in str(error) and error.hint
    location = error.location
    underlined = linecache.getline(location.file, location.line)[location.column : location.end_column]
    assert underlined.rstrip() == re.search("«(.*)»", source)[1]
    assert location.line == 3 + len(PRELUDE) + source[: source.index("«")].count("\n")


def test_an_error_in_a_helper_shows_the_calls_that_led_there():
    module = define("""
        @tt.jit
        def inner(v):
            return tl.log(v) + 1

        @tt.jit
        def outer(n):
            y = inner(n)
        """)
    file = module["inner"].fn.__code__.co_filename
    assert str(error_of(module["outer"], n=tl.int32)).splitlines() == [
        "log is not defined on int32; it accepts fp32, fp64",
        f"  {file}:8, in outer",
        "    y = inner(n)",
        "        ^^^^^^^^",
        f"  {file}:4, in inner",
        "    return tl.log(v) + 1",
        "           ^^^^^^^^^",
        "  hint: cast first, as in x.to(tl.float32)",
    ]


@pytest.mark.parametrize(
    ("n", "message"),
    [(tl.int32, "ping calls itself, and this recursion never ends"), (-1, "recursion nest deeper than the limit")],
)
def test_endless_recursion_is_refused(n, message):
    module = define("""
        @tt.jit
        def ping(n):
            if n != 0:
                pong(n - 1)

        @tt.jit
        def pong(n):
            ping(n)
        """)
    assert message in error_of(module["ping"], n=n).message


def test_too_much_shared_memory_is_reported_at_the_op_that_needs_it():
    lines = ["i = tl.arange(0, 16384)", "x = tl.gather(tl.load(p + i), i ^ 1, 0)", "tl.store(p + i, x)"]
    with pytest.raises(tt.CompilationError, match="shared memory") as caught:
        make_kernel(["p"], lines).compile(torch.zeros(1).double(), target="sm_86", num_warps=32)
    assert caught.value.location.line == 4 and caught.value.hint


@pytest.mark.parametrize("name", ["language.semantic", "experimental", "runtime.MockTensor"])
def test_a_missing_name_says_so_on_the_host_too(name):
    with pytest.raises(AttributeError, match="Triton name that torch_tiles does not have"):
        operator.attrgetter(name)(tt)


def test_early_returns_may_nest_up_to_the_limit(device):
    @tt.jit
    def count(out, n, LIMIT: tl.constexpr):
        for i in tl.static_range(LIMIT):
            if i >= n:
                return
            tl.store(out + i, 1)

    out = torch.zeros(MAX_NESTING, device=device)
    count[(1,)](out, 70, MAX_NESTING - 1)
    assert out.tolist() == [1] * 70 + [0] * (MAX_NESTING - 70)
    with pytest.raises(tt.CompilationError, match=f"(?s)nest deeper than the limit of {MAX_NESTING}.*i >= n"):
        count[(1,)](out, 70, 1000)
