"""Gives 2-D convolutions on a GPU the form that tensor cores want.

cuDNN transposes its arguments to channels-last and its results back, in kernels of its own. Written as copies in the
graph, those transposes fuse into the kernels on either side, where most of them cancel.
"""

import operator
from typing import Any

import torch
from torch import fx

from torch_tiles.fx_lowering.graph_passes.editing import HALF_TYPES, Editor, aten, fake, plans_for_gpu
from torch_tiles.fx_lowering.loops.sizes import as_shape

_CHANNEL_VECTOR = 8


def lay_out_convolutions(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.convolution.default):
        image, weight, _, stride, padding, dilation, transposed, _, groups = node.args
        if not _uses_tensor_cores(image, weight) or transposed or groups != 1:
            continue
        if _reads_patches(image, weight, stride, padding, dilation):
            _as_product(node)
        elif _wants_channels_last(image, weight):
            edit = Editor(node)
            result = edit(node.target, *(_channels_last(edit, x) for x in (image, weight)), *node.args[2:])
            edit.finish(edit.laid_out_like(result, fake(node)))
    for node in graph.find_nodes(op="call_function", target=aten.convolution_backward.default):
        _, image, weight, *_, transposed, _, groups, _ = node.args
        if _uses_tensor_cores(image, weight) and not transposed and groups == 1 and _wants_channels_last(image, weight):
            _lay_out_backward(node)


def _uses_tensor_cores(image: Any, weight: Any) -> bool:
    is_static = all(type(size) is int for size in as_shape(fake(weight).shape))
    return fake(image).dim() == 4 and is_static and fake(image).dtype in HALF_TYPES and plans_for_gpu(fake(image))


def _wants_channels_last(image: Any, weight: Any) -> bool:
    """With one argument in channels-last, PyTorch already returns that. A 1 by 1 image is in both layouts."""
    _, channels, height, width = as_shape(fake(image).shape)
    _, channel_step, _, column_step = as_shape(fake(image).stride())
    is_aligned = all(size % _CHANNEL_VECTOR == 0 for size in as_shape(fake(weight).shape)[:2])
    return is_aligned and channels != 0 and column_step == 1 and channel_step != 1 and 1 not in (height, width)


def _channels_last(edit: Editor, tensor: Any) -> fx.Node:
    if as_shape(fake(tensor).stride())[1] == 1:
        return tensor
    return edit(aten.clone.default, tensor, memory_format=torch.channels_last)


def _lay_out_backward(node: fx.Node) -> None:
    if any(user.target is not operator.getitem for user in node.users):
        return
    edit = Editor(node)
    results = edit(node.target, *(_channels_last(edit, x) for x in node.args[:3]), *node.args[3:])
    for user in list(node.users):
        result = edit(operator.getitem, results, user.args[1])
        user.replace_all_uses_with(result if user.meta.get("val") is None else edit.laid_out_like(result, fake(user)))
        node.graph.erase_node(user)
    node.graph.erase_node(node)


def _reads_patches(image: Any, weight: Any, stride: Any, padding: Any, dilation: Any) -> bool:
    """Whether windows tile an image of so few channels that cuDNN has no fast kernel, as in a patch embedding."""
    _, channels, *window = as_shape(fake(weight).shape)
    sizes = as_shape(fake(image).shape)
    if any(type(size) is not int or size == 0 for size in sizes) or channels % _CHANNEL_VECTOR == 0:
        return False
    tiles = list(stride) == window and all(size % step == 0 for size, step in zip(sizes[2:], window, strict=True))
    return tiles and window != [1, 1] and set(padding) == {0} and set(dilation) == {1}


def _as_product(node: fx.Node) -> None:
    image, weight, bias = node.args[:3]
    batch, channels, height, width = as_shape(fake(image).shape)
    features, _, tall, wide = as_shape(fake(weight).shape)
    rows, columns, edit = height // tall, width // wide, Editor(node)

    def flattened(tensor: Any, shape: list[int]) -> fx.Node:
        return edit(aten.view.default, edit(aten.clone.default, tensor, memory_format=torch.contiguous_format), shape)

    split = edit(aten.view.default, image, [batch, channels, rows, tall, columns, wide])
    patches = flattened(edit(aten.permute.default, split, [0, 2, 4, 1, 3, 5]), [batch * rows * columns, -1])
    filters = edit(aten.permute.default, flattened(weight, [features, -1]), [1, 0])
    result = edit(aten.mm.default, patches, filters)
    if bias is not None:
        result = edit(aten.add.Tensor, result, bias)
    result = edit(aten.permute.default, edit(aten.view.default, result, [batch, rows, columns, features]), [0, 3, 1, 2])
    edit.finish(edit.laid_out_like(result, fake(node)))
