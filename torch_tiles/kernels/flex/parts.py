"""What the attention kernels share: their arguments, the order of their programs, and which tiles each one visits.

A program owns a tile of queries and walks along the keys, or the other way round. Its walk is one or two runs, each
a loop of its own, so that the tiles which hide nothing pay for no mask:

    with a block mask      the partial blocks, masked     then the full blocks
    with a mask alone      every tile, masked
    with neither           the whole tiles                then the ragged last one
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch_tiles.language as tl
from torch_tiles.runtime import jit

FEW_ROWS = 4  # of fp32. Up to here a sum in a tree keeps all threads busy, and rounds less than a dot


class Heads(NamedTuple):
    """A tensor of [batch, head, position, feature]."""

    ptr: Any
    strides: Any
    size: int  # of a head
    width: int  # of a tile that holds one
    shared: int = 1  # how many neighbouring heads of queries use each of these


class Statistics(NamedTuple):
    """Contiguous fp32 for each query. Exponentials and logarithms are in base 2."""

    log: Any = None  # of the sum of the exponentials
    peak: Any = None  # the highest exponent
    shift: Any = None  # a score, not an exponent, that `log` leaves out, since a huge one would swallow the rest


class Hooks(NamedTuple):
    """Each function ends with the arguments (batch, head, query, key, captured), and leaves padding lanes unread."""

    captured: Any  # the tensors and numbers that the functions use
    gain: float  # turns what `score` gives into an exponent; log2(e) unless they are bounded
    bounded: bool = True  # no score stands in for a mask, so an FMA may apply the gain and subtract the peak at once
    score: Any = None  # (product, ...)
    mask: Any = None  # (...): whether the query sees the key
    weight: Any = None  # (...): a factor after the softmax, as for dropout
    gradient: Any = None  # (product, grad, ...): the product's gradient, linear in that of the softmax's input
    gradient_gain: float = 1.0  # a factor of that, left until the end
    accumulate: Any = None  # (product, grad, visible, ...): adds to the gradients of captured tensors
    hidden_row: float = 0.0  # the result for a query that sees no key


class BlockList(NamedTuple):
    """For each [batch, head, own block]: how many blocks it meets, and which."""

    counts: Any
    count_strides: Any
    indices: Any
    index_strides: Any


class Blocks(NamedTuple):
    own_size: int
    size: int
    partial: BlockList
    full: BlockList | None = None


class Tiling(NamedTuple):
    batch: Any
    heads: Any
    queries: Any
    keys: Any
    query_tile: int
    key_tile: int
    ragged_queries: bool  # whether a tile may reach past the end
    ragged_keys: bool
    section: int = 1  # heads whose programs take turns
    packed: int = 1  # heads that share their keys, and that one program serves together
    precision: str = "tf32"


class Run(NamedTuple):
    first: Any
    last: Any
    masked: bool
    ragged: bool
    indices: Any = None  # of the blocks that hold its tiles; without them, tiles are counted from position 0
    stride: Any = 1
    block: int = 1


@jit
def own_tile(batch: Any, heads: Any, tiles: Any, SECTION: tl.constexpr) -> Any:
    """This program's batch, head and tile.

    Under a mask tiles differ in their work, and a long one must not start last. So the heads of a section, whose
    tensors fit in L2 together, all take their first tile before any takes its second.
    """
    program = tl.program_id(0)
    before = program // (SECTION * tiles) * SECTION
    members, place = tl.minimum(SECTION, batch * heads - before), program - before * tiles
    pair = before + place % members
    return pair // heads, pair % heads, place // members


@jit
def head_start(x: Any, batch: Any, head: Any) -> Any:
    return x.ptr + batch.to(tl.int64) * x.strides[0] + (head // x.shared).to(tl.int64) * x.strides[1]


@jit
def pointers(x: Any, batch: Any, head: Any, positions: Any) -> Any:
    """`positions` is a column, and `head` is one too or a scalar."""
    start = head_start(x, batch, head)
    return start + positions.to(tl.int64) * x.strides[2] + tl.arange(0, x.width).to(tl.int64)[None, :] * x.strides[3]


@jit
def load_tile(x: Any, batch: Any, head: Any, start: Any, ROWS: tl.constexpr, present: Any) -> Any:
    """Rows from `start` on. What changes from one tile to the next is a scalar, so a loop keeps one address."""
    first = head_start(x, batch, head) + start.to(tl.int64) * x.strides[2]
    rows, columns = tl.arange(0, ROWS).to(tl.int64)[:, None], tl.arange(0, x.width).to(tl.int64)[None, :]
    return load_rows(x, first + (rows * x.strides[2] + columns * x.strides[3]), present)


@jit
def within(positions: Any, length: Any, RAGGED: tl.constexpr) -> Any:
    return positions < length if RAGGED else None


@jit
def both(a: Any, b: Any) -> Any:
    """Of two masks, where None hides nothing."""
    return b if a is None else a if b is None else a & b


@jit
def hide(x: Any, visible: Any, other: Any) -> Any:
    return x if visible is None else tl.where(visible, x, other)


@jit
def load_rows(x: Any, ptrs: Any, present: Any) -> Any:
    return tl.load(ptrs, both(present, within(tl.arange(0, x.width)[None, :], x.size, x.size < x.width)))


@jit
def store_rows(x: Any, ptrs: Any, rows: Any, present: Any) -> None:
    tl.store(ptrs, rows, both(present, within(tl.arange(0, x.width)[None, :], x.size, x.size < x.width)))


@jit
def row_products(a: Any, b: Any, tiling: Any) -> Any:
    """Of each row of `a` with each row of `b`."""
    if a.dtype.is_fp32() and min(a.shape[0], b.shape[0]) <= FEW_ROWS:
        return tl.sum(a[:, None, :] * b[None, :, :], 2)
    return tl.dot(a, tl.trans(b), input_precision=tiling.precision)


@jit
def add_product(total: Any, a: Any, b: Any, tiling: Any) -> Any:
    """Exact products are first added up apart: one chain of additions along a whole walk would round more."""
    if tiling.precision != "ieee":
        return tl.dot(a.to(b.dtype), b, total, input_precision=tiling.precision)
    return total + tl.dot(a, b, input_precision="ieee")


@jit
def row_numbers(tiling: Any, batch: Any, head: Any, queries: Any) -> Any:
    """Where queries lie in the statistics."""
    return (batch * tiling.heads + head).to(tl.int64) * tiling.queries + queries


@jit
def visible_in(run: Any, hooks: Any, at: Any, present: Any) -> Any:
    return both(hooks.mask(*at) if run.masked else None, present)


@jit
def _row_of(blocks: Any, batch: Any, head: Any, block: Any) -> Any:
    counts, indices = blocks.count_strides, blocks.index_strides
    return (
        blocks.counts + batch * counts[0] + head * counts[1] + block * counts[2],
        blocks.indices + batch * indices[0] + head * indices[1] + block * indices[2],
    )


@jit
def _listed_run(
    blocks: Any, row: Any, BLOCK: tl.constexpr, TILE: tl.constexpr, MASKED: tl.constexpr, RAGGED: tl.constexpr
) -> Any:
    count, indices = _row_of(blocks, *row)
    return Run(0, tl.load(count) * (BLOCK // TILE), MASKED, RAGGED, indices, blocks.index_strides[3], BLOCK)


@jit
def runs_of(
    blocks: Any, hooks: Any, batch: Any, head: Any, own: Any, length: Any, TILE: tl.constexpr, RAGGED: tl.constexpr
) -> Any:
    """The walk along `length` of the program whose own tile starts at `own`."""
    if blocks is not None:
        row = (batch, head, own // blocks.own_size)
        partial = _listed_run(blocks.partial, row, blocks.size, TILE, hooks.mask is not None, RAGGED)
        if blocks.full is None:
            return (partial,)
        return partial, _listed_run(blocks.full, row, blocks.size, TILE, False, RAGGED)
    if hooks.mask is not None or not RAGGED:
        return (Run(0, tl.cdiv(length, TILE), hooks.mask is not None, RAGGED),)
    return Run(0, length // TILE, False, False), Run(length // TILE, tl.cdiv(length, TILE), False, True)


@jit
def start_of(run: Any, tile: Any, length: Any, TILE: tl.constexpr) -> Any:
    if run.indices is None:
        return tile * TILE
    TILES: tl.constexpr = run.block // TILE
    block = tl.load(run.indices + tile // TILES * run.stride)
    # A list made by hand may name any block, and no load may leave its tensor.
    return tl.maximum(tl.minimum(block, (length - 1) // run.block), 0) * run.block + tile % TILES * TILE
