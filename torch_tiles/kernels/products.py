"""Pieces of generated matrix products: a step on the tensor cores, and integer codes as floats."""

from typing import Any

import torch_tiles.language as tl
from torch_tiles.language.function import constexpr_function
from torch_tiles.runtime import jit


@jit
def on_tensor_cores(inputs: Any, weights: Any, total: Any) -> Any:
    """Add [rows, depth] by [columns, depth] to `total`, which is [columns, rows], or that for each slice of the depth.

    Each slice has warps of its own, which need not meet until the end.
    """
    if len(total.shape) == 2:
        a, b = weights, tl.trans(inputs)
    else:
        slices: tl.constexpr = total.shape[0]
        depth: tl.constexpr = weights.shape[1] // slices
        a = tl.permute(tl.reshape(weights, total.shape[1], slices, depth), 1, 0, 2)
        b = tl.permute(tl.reshape(inputs, total.shape[2], slices, depth), 1, 2, 0)
    return tl.dot(a, b, total)


@jit
def _evens_and_odds(x: Any) -> Any:
    return tl.split(tl.reshape(x, (*x.shape[:-1], x.shape[-1] // 2, 2)))


@jit
def dealt(x: Any, count: tl.constexpr) -> Any:
    """`count` tiles, a power of two, that take the elements of the last dimension in turn."""
    if count == 1:
        hands: Any = (x,)
    else:
        even, odd = _evens_and_odds(x)
        evens, odds, hands = dealt(even, count // 2), dealt(odd, count // 2), ()
        for number in tl.static_range(count // 2):
            hands = (*hands, evens[number], odds[number])
    return hands


@jit
def interleaved(hands: Any) -> Any:
    """The tile that was `dealt` into these."""
    if len(hands) == 1:
        x = hands[0]
    else:
        evens: Any = ()
        odds: Any = ()
        for number in tl.static_range(len(hands) // 2):
            evens, odds = (*evens, hands[2 * number]), (*odds, hands[2 * number + 1])
        x = tl.interleave(interleaved(evens), interleaved(odds))
    return x


@jit
def in_lanes(inputs: Any, weights: Any, total: Any) -> Any:
    """`inputs * weights + total`. If the total's last dimension is shorter, each lane takes a run of neighbours."""
    if total.shape[-1] == weights.shape[-1]:
        total = tl.fma(inputs, weights, total)
    else:
        inputs, weights = tl.broadcast(inputs, weights)  # the inputs then follow the weights' layout
        (even_inputs, odd_inputs), (even_weights, odd_weights) = _evens_and_odds(inputs), _evens_and_odds(weights)
        total = in_lanes(odd_inputs, odd_weights, in_lanes(even_inputs, even_weights, total))
    return total


@constexpr_function
def _masking(is_bytes: bool, shift: int, mask: int, pattern: int) -> str:
    """PTX for two pairs. A lookup table of 0x6a is `a & b ^ c`."""
    lines = [".reg .b32 pair;"]
    for result, selector in enumerate(("0x4140", "0x4342")):
        lines.append(f"prmt.b32 pair, $2, 0, {selector};" if is_bytes else f"mov.b32 pair, ${2 + result};")
        lines.append(f"shr.u32 pair, pair, {shift};")
        lines.append(f"lop3.b32 ${result}, pair, {mask * 0x10001:#x}, {pattern * 0x10001:#x}, 0x6a;")
    return f"{{ {' '.join(lines)} }}"


@constexpr_function
def _spreading(shift: int, mask: int, pattern: int) -> str:
    """PTX that masks four bytes at once, and puts each under the pattern's other three."""
    lines = [".reg .b32 four;", f"shr.u32 four, $4, {shift};"]
    lines.append(f"lop3.b32 four, four, {mask * 0x1010101:#x}, {(pattern & 0xFF) * 0x1010101:#x}, 0x6a;")
    lines += [f"prmt.b32 ${byte}, four, {pattern:#x}, {0x7650 + byte:#x};" for byte in range(4)]
    return f"{{ {' '.join(lines)} }}"


@jit
def with_bits(words: Any, shift: tl.constexpr, mask: tl.constexpr, pattern: tl.constexpr, dtype: tl.constexpr) -> Any:
    """The floats whose bits are `words >> shift & mask ^ pattern`. Those of 16 bits are made two at a time."""
    if dtype == tl.float32 and words.dtype.primitive_bitwidth == 8:
        result = tl.inline_asm_elementwise(_spreading(shift, mask, pattern), "=f,=f,=f,=f,r", [words], dtype, True, 4)
    elif dtype == tl.float32:
        result = ((words >> shift).to(tl.int32) & mask ^ pattern).to(dtype, bitcast=True)
    elif words.dtype.primitive_bitwidth == 8:
        result = tl.inline_asm_elementwise(_masking(True, shift, mask, pattern), "=r,=r,r", [words], dtype, True, 4)
    else:
        # All the codes in one half of a word share the work of pairing up those halves.
        within: tl.constexpr = shift % 16 if mask << shift % 16 < 1 << 16 else 0
        halves = (words >> shift - within).to(tl.int16)
        text: tl.constexpr = _masking(False, within, mask, pattern)
        result = tl.inline_asm_elementwise(text, "=r,=r,r,r", [halves], dtype, True, 4)
    return result
