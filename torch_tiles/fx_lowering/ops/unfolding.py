"""Putting overlapping patches back together. Each element gathers from the patches over it, so nothing is atomic."""

from collections.abc import Sequence

from torch_tiles.fx_lowering.loops.expr import TRUE, Expr, guarded, nonnegative, where
from torch_tiles.fx_lowering.loops.index import Index, coordinates
from torch_tiles.fx_lowering.loops.sizes import Shape, Size, as_size, product
from torch_tiles.fx_lowering.lowering.context import Context
from torch_tiles.fx_lowering.lowering.registry import Unsupported, aten, lowers
from torch_tiles.fx_lowering.lowering.values import Lazy, with_entry
from torch_tiles.fx_lowering.ops.pooling import Sliding
from torch_tiles.torch_internals.ops import floor_divide


def _require_fixed(*numbers: Size) -> None:
    if any(type(number) is not int for number in numbers):
        raise Unsupported("its window is known only at run time")


def _patch_over(windows: Sliding, own: Index, step: Index) -> tuple[Index, Index, Expr]:
    """A patch, the element's place in it, and whether the element is in it at all."""
    patch, valid = windows.window(own, step)
    offset = (own + windows.padding) % windows.stride + step * windows.stride
    on_lattice = TRUE if windows.dilation == 1 else ~nonnegative(offset % windows.dilation - 1)
    return patch, offset // windows.dilation, valid & on_lattice


def _total(cx: Context, patches: Lazy, index: Sequence[Index], valid: Expr, loop: Shape) -> Expr:
    term = where(valid, guarded(patches.at(index), valid), 0)
    return cx.reduce("sum", term, loop, range(len(loop) - len(cx.shape)), window=True)


@lowers(aten.unfold_backward.default)
def _unfold_backward(cx: Context, grad: Lazy, sizes: Shape, dim: int, width: Size, stride: Size) -> Expr:
    _require_fixed(width, stride)
    if not cx.shape or 0 in grad.shape:
        return grad.at([Index()] * grad.rank)  # the only element, or the zero that an empty tensor reads as
    dim %= len(cx.shape)
    windows = Sliding(cx.shape[dim], grad.shape[dim], width, stride)
    loop = (windows.overlap, *cx.shape)
    step, *index = coordinates(loop)
    patch, offset, valid = _patch_over(windows, index[dim], step)
    return _total(cx, grad, [*with_entry(index, dim, patch), offset], valid, loop)


@lowers(aten.col2im.default)
def _fold(cx: Context, columns: Lazy, sizes: Shape, *geometry: Sequence[int]) -> Expr:
    def along(size: Size, width: int, dilation: int, padding: int, stride: int) -> Sliding:
        _require_fixed(width, dilation, padding, stride)
        patches = floor_divide(as_size(size + 2 * padding - dilation * (width - 1) - 1), stride) + 1
        return Sliding(size, as_size(patches), width, stride, padding, dilation)

    down, across = map(along, cx.shape[-2:], *((list(numbers) * 2)[:2] for numbers in geometry))
    loop = (down.overlap, across.overlap, *cx.shape)
    first_step, second_step, *batch, channel, y, x = coordinates(loop)
    row, row_offset, in_rows = _patch_over(down, y, first_step)
    column, column_offset, in_columns = _patch_over(across, x, second_step)
    feature = channel * product([down.width, across.width]) + row_offset * across.width + column_offset
    return _total(cx, columns, [*batch, feature, row * across.outputs + column], in_rows & in_columns, loop)
