"""Replaces each hand-spelt attention of an ATen graph by one op for each pass, whose body holds the nodes that it had.

This comes before the graph is cut into forward and backward, so that the cut saves no score matrix.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from torch_tiles.fx_lowering.attention.matching import (
    SOFTMAXES,
    Match,
    is_plain,
    is_pointwise,
    match_attention,
    product_behind,
    undetached,
)
from torch_tiles.fx_lowering.attention.tiling import FEW_QUERIES
from torch_tiles.fx_lowering.graph_passes.editing import (
    HALF_TYPES,
    INHERITED,
    Editor,
    fake,
    hinted_sizes,
    plans_for_gpu,
)
from torch_tiles.fx_lowering.loops.sizes import SizeValues, as_shape, product
from torch_tiles.fx_lowering.lowering.registry import VIEWS, aten
from torch_tiles.fx_lowering.ops.randomness import HASHED
from torch_tiles.kernels.common import MAX_HEAD_SIZE, dot_precision
from torch_tiles.torch_internals import compilation

# Besides pointwise ops and views, these are made again in the kernels rather than kept as large as the scores.
_RECOMPUTED = {"tril", "triu", "philox", "arange", "scalar_tensor"}
_RECOMPUTED |= {"full", "full_like", "ones", "ones_like", "zeros", "zeros_like", "new_ones"}
_HUGE_SCORES = 1 << 30  # training keeps two such matrices for each layer
_CPU_CACHED_SCORES = 1 << 24  # a CPU may have 16-bit products that we do not use, which win until memory binds them
_FEWEST_KEYS = 16  # a softmax over fewer is more likely a gate, and fills no tile


def attention(body: fx.GraphModule, roles: dict[str, Any], *inputs: Any) -> tuple[Tensor, ...]:
    """The result, and room for the statistics that the kernels hand to the backward pass."""
    out, _ = body(*inputs)
    return out, _statistics(out, roles)


def attention_backward(
    body: fx.GraphModule, roles: dict[str, Any], out: Tensor, statistics: Tensor, *inputs: Any
) -> Any:
    return body(*inputs)[:-1]


def _statistics(out: Tensor, roles: dict[str, Any]) -> Tensor:
    queries = out.shape[-1 if roles["results"]["out"] else -2]
    return out.new_zeros((2, *out.shape[:-2], queries), dtype=torch.float32)


def fuse_attention(graph: fx.Graph) -> None:
    softmaxes = [node for target in SOFTMAXES for node in graph.find_nodes(op="call_function", target=target)]
    if not softmaxes:
        return
    graph.eliminate_dead_code(lambda node: node.target not in VIEWS and not is_pointwise(node))
    hinted = hinted_sizes(graph)
    for softmax in (node for node in softmaxes if node.users):
        _skip_shift(softmax)
        scaled = _take_out_bias(softmax)
        order = {node: place for place, node in enumerate(graph.nodes)}
        if (match := match_attention(softmax, order)) and _is_worthwhile(match, hinted):
            _replace(match, order, hinted)
        if scaled and scaled.users:
            _scale_in_the_product(scaled)


def _skip_shift(softmax: fx.Node) -> None:
    """Many models subtract each row's maximum first, which the softmax does anyway."""
    reader, shifted = softmax, softmax.all_input_nodes[0]
    if shifted.target is aten._to_copy.default and len(shifted.users) == 1:
        reader, shifted = shifted, shifted.all_input_nodes[0]
    if softmax.target is not aten._softmax.default or shifted.target is not aten.sub.Tensor or shifted.kwargs:
        return
    scores, peak = map(undetached, shifted.args)
    if getattr(peak, "target", None) is operator.getitem and peak.args[1] == 0:
        peak = peak.args[0]
    if getattr(peak, "target", None) not in (aten.amax.default, aten.max.dim) or len(peak.args) < 3:
        return
    dims, rank = peak.args[1] if peak.target is aten.amax.default else [peak.args[1]], fake(softmax).dim()
    same_rows = rank and [dim % rank for dim in dims] == [softmax.args[1] % rank]  # type: ignore[operator]
    if undetached(peak.args[0]) is scores and peak.args[2] and same_rows:
        reader.replace_input_with(shifted, shifted.all_input_nodes[0])
        _erase_if_unused(shifted)


def _erase_if_unused(node: fx.Node) -> None:
    if not node.users and node.op == "call_function":
        sources = node.all_input_nodes
        node.graph.erase_node(node)
        for source in sources:
            _erase_if_unused(source)


def _take_out_bias(softmax: fx.Node) -> fx.Node | None:
    """`baddbmm` becomes a scaled product, which is returned, and a sum. The softmax's kernel does that for free."""
    if (node := product_behind(softmax.all_input_nodes[0], [aten.baddbmm.default])) is None:
        return None
    edit, (bias, left, right) = Editor(node), node.args
    scaled = edit(aten.mul.Tensor, edit(aten.bmm.default, left, right), node.kwargs.get("alpha", 1))
    beta = node.kwargs.get("beta", 1)
    edit.finish(scaled if beta == 0 else edit(aten.add.Tensor, scaled, bias, alpha=beta))
    return scaled


def _scale_in_the_product(scaled: fx.Node) -> None:
    """Scores that are not fused are stored, and in fp16 they may overflow unless they are scaled first."""
    unscaled, alpha = scaled.all_input_nodes[0], scaled.args[1]
    if fake(scaled).dtype == torch.float16 and alpha != 1:
        edit = Editor(scaled)
        unread = edit(aten.new_zeros.default, unscaled.args[0], [])
        edit.finish(edit(aten.baddbmm.default, unread, *unscaled.args, beta=0, alpha=alpha))
        unscaled.graph.erase_node(unscaled)


def _is_worthwhile(match: Match, hinted: SizeValues) -> bool:
    q, k, v = (match.operands[name] for name in "qkv")
    dtype = fake(q.node).dtype
    if dtype not in (*HALF_TYPES, torch.float32) or fake(v.node).dtype != dtype:
        return False
    if any(fake(node).dtype == torch.float64 for node in match.layouts):
        return False
    if 0 in (*q.shape, *v.shape) or hinted(k.shape[-2]) < _FEWEST_KEYS:
        return False
    score_bytes = hinted(product(as_shape(fake(match.product).shape))) * dtype.itemsize
    if score_bytes < _fewest_bytes(fake(q.node), hinted(q.shape[-2])):
        return False
    if match.bias_gradients and torch.are_deterministic_algorithms_enabled():
        return False  # the kernels would add them up in no fixed order
    if any(hinted(each.shape[-1]) > MAX_HEAD_SIZE for each in (q, v)):
        return False
    # A kernel is made for one head size, so a symbolic one becomes a guard.
    return all(int(fake(each.node).shape[-2 if each.transposed else -1]) for each in (q, v))


def _fewest_bytes(queries: Tensor, count: int) -> int:
    """Of scores. Where a library's products are much faster than ours, fusing pays only in memory or in launches."""
    if not plans_for_gpu(queries):
        return _CPU_CACHED_SCORES if queries.dtype in HALF_TYPES else 0
    return _HUGE_SCORES if dot_precision(queries.dtype) == "ieee" and count > FEW_QUERIES else 0


def _replace(match: Match, order: dict[fx.Node, int], hinted: SizeValues) -> None:
    graph, out = match.softmax.graph, match.results["out"].node
    gradients = [matrix.node for name, matrix in match.results.items() if name != "out"] + match.bias_gradients
    forward, backward = (_Body(match, ends, order, hinted) for ends in ([out], gradients))
    if forward.is_circular or backward.is_circular:
        return
    for node in forward.nodes:
        if node.target is torch.ops.torch_tiles.philox.default and fake(node).dtype in (torch.int32, torch.float32):
            node.update_arg(1, HASHED.get(node.args[1], node.args[1]))  # type: ignore[arg-type]
    roles = forward.roles(["out"])
    with compilation.computing_fakes(compilation.fake_mode_of(fake(out))):
        values = [fake(out), _statistics(fake(out), roles)]
    gradient_roles = backward.roles([name for name in match.results if name != "out"]) if gradients else {}
    results = _add_op(attention, forward.module(), roles, forward.inputs, values, out, after=out)
    results[1].meta["only_for_kernels"] = True  # the body computes no statistics to compare them with
    if gradients:
        gradient_roles["out"] = roles["results"]["out"]
        last = max([out, *backward.inputs, *gradients], key=order.__getitem__)
        values, inputs = list(map(fake, gradients)), [*results, *backward.inputs]
        replacements = _add_op(
            attention_backward, backward.module(), gradient_roles, inputs, values, match.nodes["dscores"], last
        )
        anchor = replacements[-1]
        for node in backward.followers:
            if order[node] < order[last]:
                anchor.append(node)
                anchor = node
        for old, new in zip(gradients, replacements, strict=True):
            old.replace_all_uses_with(new, lambda user: user not in backward.own)
    out.replace_all_uses_with(results[0])
    for node in sorted({*forward.nodes, *backward.nodes}, key=order.__getitem__, reverse=True):
        if not node.users:
            graph.erase_node(node)


def _add_op(
    op: Any,
    body: fx.GraphModule,
    roles: dict[str, Any],
    inputs: Sequence[fx.Node],
    values: Sequence[Tensor],
    like: fx.Node,
    after: fx.Node,
) -> list[fx.Node]:
    graph, owner = like.graph, like.graph.owning_module
    assert owner is not None
    owner.add_module(name := f"{op.__name__}_of_{like.name}", body)
    with graph.inserting_before(after.next):
        call = graph.call_function(op, (graph.get_attr(name), roles, *inputs))
        parts = [graph.call_function(operator.getitem, (call, place)) for place in range(len(values))]
    for node, value in zip([call, *parts], [tuple(values), *values], strict=True):
        node.meta.update({key: like.meta[key] for key in INHERITED if key in like.meta}, val=value)
    return parts


class _Body:
    """The nodes that compute `ends`, back to the operands and to what is smaller than the scores."""

    def __init__(self, match: Match, ends: list[fx.Node], order: dict[fx.Node, int], hinted: SizeValues) -> None:
        self.match, self.ends, self.hinted = match, ends, hinted
        self.own = {*match.layouts, *ends}
        area = hinted(product(as_shape(fake(match.product).shape[-2:])))
        operands = {matrix.node for matrix in match.operands.values()}
        # Even if no gradient needs them, the backward kernels take the weights and all operands.
        roots = [*ends, match.nodes["weights"]] if ends else []
        nodes, inputs, pending = set(roots), {match.operands["v"].node} if ends else set(), list(roots)
        while pending:
            for source in pending.pop().all_input_nodes:
                if source in self.own or (source not in operands and self._is_recomputed(source, area)):
                    pending += [source] * (source not in nodes)
                    nodes.add(source)
                else:
                    inputs.add(source)
        self.nodes, self.inputs = (sorted(each, key=order.__getitem__) for each in (nodes, inputs))
        last = max(map(order.__getitem__, nodes | inputs), default=0)
        self.followers = sorted(_followers(ends, self.own, order, last), key=order.__getitem__)
        self.is_circular = not (nodes | inputs).isdisjoint(self.followers)

    def _is_recomputed(self, node: fx.Node, area: int) -> bool:
        if not _is_cheap(node) or fake(node).device != fake(self.match.product).device:
            return False
        return self.hinted(product(as_shape(fake(node).shape))) >= area or _is_counted(node)

    def module(self) -> fx.GraphModule:
        graph, copies = fx.Graph(), {}
        for node in self.inputs:
            copies[node] = graph.placeholder(node.name)
            copies[node].meta["val"] = node.meta["val"]
        for node in self.nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output([copies[node] for node in (*self.ends, self.match.nodes["weights"])])
        return fx.GraphModule(torch.nn.Module(), graph)

    def roles(self, results: list[str]) -> dict[str, Any]:
        """Which node of the body is what. The matrix's nodes come with their dimensions in the product's order."""
        match, places = self.match, {node: place for place, node in enumerate(self.inputs)}

        def outermost_first(node: fx.Node) -> list[int]:
            strides = list(map(self.hinted, as_shape(match.layouts[node].stride())))
            return sorted(range(len(strides)), key=lambda dim: -strides[dim])

        tiles = {**match.nodes, "product": match.product, "softmax": match.softmax}
        return {
            "flipped": match.flipped,
            "tiles": {name: [node.name, outermost_first(node)] for name, node in tiles.items() if node in self.nodes},
            "operands": {
                name: [places[node], turned] for name, (node, turned) in match.operands.items() if node in places
            },
            "results": {name: match.results[name].transposed for name in results},
        }


def _is_cheap(node: fx.Node) -> bool:
    name = getattr(getattr(node.target, "overloadpacket", None), "__name__", None)
    return is_plain(node) and (is_pointwise(node) or node.target in VIEWS or name in _RECOMPUTED)


def _is_counted(node: fx.Node) -> bool:
    """Whether it is a number, or made of positions alone. The cut would save it, and so hide what it is."""
    pending = [node]
    for each in pending:
        if not _is_cheap(each) or (fake(each).dim() and fake(each).is_floating_point()):
            return False
        sources = (source for source in each.all_input_nodes if not isinstance(source.meta.get("val"), torch.SymInt))
        pending += [source for source in sources if source not in pending]
    return True


def _followers(ends: Iterable[fx.Node], own: set[fx.Node], order: dict[fx.Node, int], last: int) -> set[fx.Node]:
    """What needs the ends, up to a place in the graph."""
    found: set[fx.Node] = set()
    pending = list(ends)
    while pending:
        users = [user for user in pending.pop().users if user not in found and user not in own and order[user] <= last]
        found.update(users)
        pending += users
    return found
