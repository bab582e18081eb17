"""Making tiles, and moving their elements around."""

from __future__ import annotations

import math

from torch_tiles.errors import CompilationError
from torch_tiles.ir.types import int32
from torch_tiles.language.arithmetic import maximum, minimum, where
from torch_tiles.language.constants import static_axis, static_int, static_ints
from torch_tiles.language.context import ArgumentError
from torch_tiles.language.conversion import (
    broadcast_all,
    broadcasts_to,
    check_dtype,
    common_type,
    convert,
    stretch,
    to_tensor,
    unify,
)
from torch_tiles.language.tile import Operand, Static, emit, emit_all, method, tensor


def _grid_axis(axis: Static) -> int:
    if static_int("axis", axis) not in (0, 1, 2):
        raise ArgumentError("axis", f"the grid has no axis {axis}", "use 0, 1 or 2")
    return int(axis)


def program_id(axis: Static) -> tensor:
    """This program's place along one axis of the grid."""
    return emit("program_id", axis=_grid_axis(axis))


def num_programs(axis: Static) -> tensor:
    """The grid's size along one axis."""
    return emit("num_programs", axis=_grid_axis(axis))


def arange(start: Static, end: Static) -> tensor:
    """The int32 values from `start` up to `end`. Their number need not be a power of two."""
    start, end = static_int("start", start), static_int("end", end)
    if not -(2**31) <= start < end <= 2**31:
        hint = "make end greater than start, and keep both within int32"
        raise ArgumentError("end", f"arange({start}, {end}) is empty or does not fit in int32", hint)
    return emit("arange", start=start, size=end - start)


def full(shape: Static, value: Operand, dtype: Static) -> tensor:
    """A tile that holds one scalar everywhere."""
    check_dtype("dtype", dtype)
    if isinstance(value, tensor) and value.shape:
        if value.numel > 1:
            raise ArgumentError("value", f"full needs a scalar, not {value!r}", "call tl.broadcast_to")
        value = reshape(value, ())
    return stretch(convert(value, dtype), static_ints("shape", shape))


def zeros(shape: Static, dtype: Static) -> tensor:
    return full(shape, 0, dtype)


def zeros_like(input: Operand) -> tensor:
    input = to_tensor(input)
    return zeros(input.shape, input.dtype)


def broadcast(input: Operand, other: Operand) -> tuple[tensor, ...]:
    """Both tiles, in their common shape."""
    return tuple(broadcast_all(to_tensor(input), to_tensor(other)))


@method
def broadcast_to(input: Operand, *dims: Static, shape: Static = None) -> tensor:
    input, shape = to_tensor(input), static_ints("shape", dims or shape)
    if not broadcasts_to(input.shape, shape):
        message = f"shape {list(input.shape)} does not broadcast to {list(shape)}"
        raise CompilationError(message, hint="only dimensions of size 1 stretch; add one as in x[:, None]")
    return stretch(input, shape)


@method
def expand_dims(input: Operand, axis: Static) -> tensor:
    """Insert dimensions of size 1, at places counted in the result."""
    input, axes = to_tensor(input), static_ints("axis", axis)
    places = {static_axis("axis", place, len(input.shape) + len(axes)) for place in axes}
    if len(places) < len(axes):
        raise ArgumentError("axis", f"axis {list(axes)} names a dimension twice", "list each new dimension once")
    for place in sorted(places):
        input = emit("expand_dims", input, axis=place)
    return input


@method
def unsqueeze(x: Operand, dim: Static) -> tensor:
    x = to_tensor(x)
    return expand_dims(x, static_axis("dim", dim, len(x.shape) + 1))


@method
def squeeze(x: Operand, dim: Static) -> tensor:
    """Drop a dimension of size 1."""
    x = to_tensor(x)
    axis = static_axis("dim", dim, len(x.shape))
    if x.shape[axis] != 1:
        raise ArgumentError("dim", f"dimension {axis} of {list(x.shape)} is not 1", "reduce it, as with tl.sum")
    return reshape(x, _without(x.shape, axis))


@method
def subscript(input: tensor, index: Static) -> tensor:
    parts = index if isinstance(index, tuple) else (index,)
    if not all(part is None or part is ... or _is_whole(part) for part in parts):
        hint = "pick elements with tl.gather, tl.split or a masked tl.sum, or load them from memory"
        if input.dtype.is_ptr() and not input.shape:
            hint = "read memory with tl.load(pointer + offsets)"
        raise CompilationError(
            "unsupported tensor index: a tile can only be indexed with `:`, `...` and None", hint=hint
        )
    unnamed = len(input.shape) - sum(map(_is_whole, parts))
    # As in Triton, a scalar takes x[:, None] and becomes a tile of one element.
    if (unnamed < 0 and input.shape) or parts.count(...) > 1:
        raise CompilationError(f"too many indices for {input!r}", hint="write one `:` for each dimension")
    place = 0
    for part in parts:
        if part is None:
            input = emit("expand_dims", input, axis=min(place, len(input.shape)))
        place += max(unnamed, 0) if part is ... else 1
    return input


@method
def item(input: tensor) -> tensor:
    """The scalar in a tile of one element."""
    return reshape(input, ())


def _is_whole(item: object) -> bool:
    return isinstance(item, slice) and item.start is None and item.stop is None and item.step is None


@method
def reshape(input: Operand, *dims: Static, shape: Static = None, can_reorder: Static = False) -> tensor:
    """The same elements in another shape. Row-major order is always kept."""
    input, shape = to_tensor(input), static_ints("shape", dims or shape)
    if math.prod(shape) != input.numel or min(shape, default=1) < 1:
        message = f"cannot reshape {list(input.shape)} to {list(shape)}"
        raise CompilationError(message, hint=f"give positive sizes whose product is {input.numel}")
    if not input.shape:
        return stretch(input, shape)
    return input if shape == input.shape else emit("reshape", input, shape=shape)


@method
def view(input: Operand, *dims: Static, shape: Static = None) -> tensor:
    return reshape(input, *dims, shape=shape)


@method
def ravel(x: Operand, can_reorder: Static = False) -> tensor:
    x = to_tensor(x)
    return reshape(x, x.numel)


@method
def permute(input: Operand, *order: Static, dims: Static = None) -> tensor:
    """Dimension `i` of the result is dimension `order[i]` of the input."""
    input = to_tensor(input)
    rank = len(input.shape)
    order = tuple(static_axis("dims", dim, rank) for dim in static_ints("dims", order or dims))
    if sorted(order) != list(range(rank)):
        message = f"{list(order)} is no order of the dimensions of {input!r}"
        raise CompilationError(message, hint=f"list each of 0 to {rank - 1} once")
    return emit("permute", input, order=order)


@method
def trans(input: Operand, *order: Static, dims: Static = None) -> tensor:
    """Swap the last two dimensions, or permute them all if an order is given."""
    input = to_tensor(input)
    rank = len(input.shape)
    if order or dims:
        return permute(input, *order, dims=dims)
    if rank < 2:
        raise CompilationError(f"cannot transpose {input!r}", hint="add a dimension, as in x[:, None]")
    return permute(input, *range(rank - 2), rank - 1, rank - 2)


def join(a: Operand, b: Operand) -> tensor:
    """Stack two tiles along a new last dimension."""
    return emit("join", *unify(common_type(a, b), a, b))


@method
def split(a: Operand) -> tuple[tensor, ...]:
    """The two halves of a last dimension of size 2."""
    a = to_tensor(a)
    if a.shape[-1:] != (2,):
        message = f"split needs a last dimension of 2, not shape {list(a.shape)}"
        raise ArgumentError("a", message, "reshape and permute until the pairs come last")
    return emit_all("split", a)


def interleave(a: Operand, b: Operand) -> tensor:
    """Alternate the elements of two tiles along their last dimension."""
    pairs = join(a, b)
    return reshape(pairs, *pairs.shape[:-2], math.prod(pairs.shape[-2:]))


def _without(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return shape[:axis] + shape[axis + 1 :]


@method
def gather(src: Operand, index: Operand, axis: Static) -> tensor:
    """Pick elements of a tile along one axis, as `torch.gather` does."""
    src, index = to_tensor(src), to_tensor(index)
    axis = static_axis("axis", axis, len(src.shape))
    if not index.dtype.is_int():
        raise ArgumentError("index", f"index must hold integers, not {index.dtype}", "cast it with .to(tl.int32)")
    if len(index.shape) != len(src.shape) or _without(index.shape, axis) != _without(src.shape, axis):
        message = f"index has shape {list(index.shape)}, which differs from {list(src.shape)} off axis {axis}"
        raise ArgumentError("index", message, "stretch it with tl.broadcast_to")
    return emit("gather", src, convert(index, int32), axis=axis)


def coordinates(size: int, axis: int, rank: int) -> tensor:
    """`arange(0, size)` along one axis of a tile whose other dimensions are 1."""
    return expand_dims(arange(0, size), tuple(dim for dim in range(rank) if dim != axis))


def take(x: tensor, places: tensor, axis: int) -> tensor:
    """Gather with the same places for every line along the axis."""
    return gather(x, stretch(places, (*x.shape[:axis], places.shape[axis], *x.shape[axis + 1 :])), axis)


@method
def flip(x: Operand, dim: Static = None) -> tensor:
    """Reverse one dimension, by default the last."""
    x = to_tensor(x)
    axis = static_axis("dim", -1 if dim is None else dim, len(x.shape))
    return take(x, x.shape[axis] - 1 - coordinates(x.shape[axis], axis, len(x.shape)), axis)


def cat(input: Operand, other: Operand, can_reorder: Static = False, dim: Static = 0) -> tensor:
    """One tile after the other along `dim`. The order is always kept."""
    input, other = to_tensor(input), to_tensor(other)
    axis = static_axis("dim", dim, len(input.shape))
    if len(other.shape) != len(input.shape) or _without(other.shape, axis) != _without(input.shape, axis):
        message = f"cannot concatenate shapes {list(input.shape)} and {list(other.shape)} along dimension {axis}"
        raise CompilationError(message, hint="make the other dimensions equal")
    first = input.shape[axis]
    places = coordinates(first + other.shape[axis], axis, len(input.shape))
    head, tail = take(input, minimum(places, first - 1), axis), take(other, maximum(places - first, 0), axis)
    return where(places < first, head, tail)
