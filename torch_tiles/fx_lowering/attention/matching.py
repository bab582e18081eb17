"""Finds attention that is spelt by hand in an ATen graph, by following the score matrix through it.

    product = bmm(q, k^T)                       dweights = bmm(dout, v^T)       dv = bmm(weights^T, dout)
    scores  = pointwise ops                     the factors of `weights` again
    softmax(scores)                             dscores = softmax_backward
    weights = factors, as of dropout            dproduct = pointwise ops        gradients of biases
    out     = bmm(weights, v)                   dq = bmm(dproduct, k)           dk = bmm(dproduct^T, q)

Views may rearrange the matrix at any point. Each of its nodes therefore has a *layout*: the fake tensor that would
show the same elements if no op had copied them since the product. If anything else needs the matrix, there is no match.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from torch_tiles.fx_lowering.graph_passes.editing import fake
from torch_tiles.fx_lowering.loops.sizes import Size, as_shape, product
from torch_tiles.fx_lowering.lowering.registry import LOWERINGS, VIEWS, aten
from torch_tiles.fx_lowering.lowering.values import steps, why_not_plain
from torch_tiles.torch_internals import compilation

SOFTMAXES = (aten._softmax.default, aten._safe_softmax.default)
PRODUCTS = (aten.bmm.default, aten.mm.default)
SUMS = (aten.sum.dim_IntList, aten.sum.default)
_COPIES = (aten._to_copy.default, aten.clone.default, torch.ops.prims.convert_element_type.default)
_UNTAGGED_POINTWISE = (*_COPIES, aten.masked_fill.Scalar, aten.masked_fill.Tensor, aten.native_dropout_backward.default)
# Ops that multiply an operand by something, with the places where that operand may stand.
_SCALINGS = {
    aten.mul: (0, 1),
    aten.div: (0,),
    aten.native_dropout_backward: (0,),
    aten.masked_fill: (0,),
    aten.where: (1, 2),
}


class Mismatch(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise Mismatch


class Matrix(NamedTuple):
    """An operand or a result of a product, which may be the transpose of the usual [..., position, feature]."""

    node: fx.Node
    transposed: bool

    @property
    def shape(self) -> tuple[Size, ...]:
        *outer, rows, columns = as_shape(fake(self.node).shape)
        return (*outer, columns, rows) if self.transposed else (*outer, rows, columns)

    def original(self) -> Matrix:
        node, arguments = self.node, self.node.args
        rank = fake(node).dim()
        swaps = node.target is aten.transpose.int and {dim % rank for dim in arguments[1:]} == {rank - 2, rank - 1}  # type: ignore[operator]
        if swaps or node.target in (aten.t.default, aten.detach.default):
            source = node.all_input_nodes[0]
            return Matrix(source, self.transposed == (node.target is aten.detach.default)).original()
        return self


def is_pointwise(node: fx.Node) -> bool:
    is_tagged = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return (is_tagged or node.target in _UNTAGGED_POINTWISE) and node.target in LOWERINGS and is_plain(node)


def is_plain(node: fx.Node) -> bool:
    return isinstance(value := node.meta.get("val"), Tensor) and why_not_plain(value) is None


def _numel(node: fx.Node) -> Size:
    return product(as_shape(fake(node).shape))


def _keeps_elements(node: fx.Node, source: fx.Node) -> bool:
    if not (is_pointwise(node) or (node.target in VIEWS and is_plain(node))) or not is_plain(source):
        return False
    return _numel(node) == _numel(source) and fake(node).device == fake(source).device


def product_behind(node: fx.Node, kinds: Iterable[Any] = PRODUCTS) -> fx.Node | None:
    """The nearest product whose elements reach the node one by one."""
    pending = [node]
    for each in pending:
        if each.target in kinds:
            return each
        pending += [
            source for source in each.all_input_nodes if source not in pending and _keeps_elements(each, source)
        ]
    return None


@dataclass
class Match:
    softmax: fx.Node
    product: fx.Node
    flipped: bool = False  # the product has a row for each key
    layouts: dict[fx.Node, Tensor] = field(default_factory=dict)
    # By the names above. `operands` also has q, k, v and dout, and `results` has out, dq, dk and dv.
    nodes: dict[str, fx.Node] = field(default_factory=dict)
    operands: dict[str, Matrix] = field(default_factory=dict)
    results: dict[str, Matrix] = field(default_factory=dict)
    bias_gradients: list[fx.Node] = field(default_factory=list)  # nodes of the matrix, or sums of them


def match_attention(softmax: fx.Node, order: dict[fx.Node, int]) -> Match | None:
    if (first := product_behind(softmax.all_input_nodes[0])) is None:
        return None
    try:
        with compilation.computing_fakes(compilation.fake_mode_of(fake(softmax))):
            return _Matcher(Match(softmax, first), order).run()
    except Mismatch:
        return None


class _Matcher:
    def __init__(self, match: Match, order: dict[fx.Node, int]) -> None:
        self.match, self.order, self.layouts = match, order, match.layouts

    def run(self) -> Match:
        match, first = self.match, self.match.product
        self._follow(first, fake(first).new_empty(fake(first).shape))
        self._orient()
        left, right = Matrix(first.args[0], False), Matrix(first.args[1], True)  # type: ignore[arg-type]
        match.operands["q"], match.operands["k"] = (right, left) if match.flipped else (left, right)
        weights = self._after(match.softmax)
        products = [user for node in weights for user in node.users if user.target in PRODUCTS]
        _require(products)
        last = min(products, key=self.order.__getitem__)
        tile, match.operands["v"], match.results["out"], sums_keys = self._contraction(last)
        _require(sums_keys and tile in weights)
        match.nodes |= {"scores": match.softmax.all_input_nodes[0], "weights": tile}
        factors = self._factors(tile, match.softmax)
        backward = [
            user for node in weights for user in node.users if user.target is aten._softmax_backward_data.default
        ]
        if backward:
            self._backward(backward, last, factors)
        self._close()
        return match

    def _follow(self, start: fx.Node, layout: Tensor) -> None:
        """Gives a layout to all that the start's elements reach one by one. Paths that meet must agree."""
        self.layouts[start], pending = layout, [start]
        for source in pending:
            for node in source.users:
                if (reached := self._layout_after(node, source)) is None:
                    continue
                if node not in self.layouts:
                    self.layouts[node] = reached
                    pending.append(node)
                _require(_steps(self.layouts[node]) == _steps(reached))

    def _layout_after(self, node: fx.Node, source: fx.Node) -> Tensor | None:
        layout = self.layouts[source]
        if node in (self.match.softmax, self.match.nodes.get("dscores")):
            return layout
        if not _keeps_elements(node, source):
            return None
        if node.target not in VIEWS:
            return layout[(None,) * (fake(node).dim() - layout.dim())]
        arguments, keywords = fx.node.map_arg((node.args[1:], node.kwargs), fake)
        try:
            return node.target(layout, *arguments, **keywords)  # type: ignore[operator]
        except (RuntimeError, ValueError):  # it merges dimensions that a transposition has parted
            return None

    def _orient(self) -> None:
        match = self.match
        _require(match.softmax in self.layouts)
        layout, dim = self.layouts[match.softmax], match.softmax.args[1]
        _require(layout.dim())
        rows, columns = as_shape(fake(match.product).shape[-2:])
        along = as_shape([layout.size(dim), layout.stride(dim)])  # type: ignore[arg-type]
        _require(along[0] != 1 and along in ((columns, 1), (rows, columns)))
        match.flipped = along != (columns, 1)

    def _after(self, start: fx.Node) -> list[fx.Node]:
        found = [start]
        for node in found:
            found += [user for user in node.users if user in self.layouts and user not in found]
        return found

    def _contraction(self, node: fx.Node) -> tuple[fx.Node, Matrix, Matrix, bool]:
        """A product's operand that is the matrix, its other one, its result, and whether it sums over the keys."""
        places = [place for place, operand in enumerate(node.args) if operand in self.layouts]
        _require(len(places) == 1)
        (place,), first = places, self.layouts[self.match.product]
        tile, other = node.args[place], node.args[1 - place]
        assert isinstance(tile, fx.Node) and isinstance(other, fx.Node)
        layout = self.layouts[tile]
        straight, turned = (layout.shape == each.shape and _steps(layout) == _steps(each) for each in (first, first.mT))
        _require(straight or turned)
        keys_last = straight != self.match.flipped
        return tile, Matrix(other, place == 1), Matrix(node, place == 1), keys_last == (place == 0)

    def _factors(self, node: fx.Node, start: fx.Node) -> set[Any]:
        """What multiplies the elements between two nodes. The online softmax allows nothing else after it."""
        factors: set[Any] = set()
        while node is not start:
            places = [
                place for place, each in enumerate(node.args) if isinstance(each, fx.Node) and each in self.layouts
            ]
            _require(len(places) == 1 and fake(node).is_floating_point() and fake(node).dtype.itemsize > 1)
            if node.target not in VIEWS and node.target not in _COPIES:
                op: Any = getattr(node.target, "overloadpacket", None)
                _require(places[0] in _SCALINGS.get(op, ()) and not node.kwargs)
                others = [each for place, each in enumerate(node.args) if place != places[0]]
                if op in (aten.where, aten.masked_fill):
                    _require(_is_zero(others.pop()))
                factors.update(undetached(each) for each in others)
            node = node.args[places[0]]  # type: ignore[assignment]
        return factors

    def _backward(self, found: list[fx.Node], last: fx.Node, factors: set[Any]) -> None:
        match, dscores = self.match, found[0]
        gradient, result, dim = dscores.args[:3]
        assert isinstance(gradient, fx.Node)
        _require(len(found) == 1 and undetached(result) is match.softmax and dim == match.softmax.args[1])
        second, place = product_behind(gradient), int(match.results["out"].transposed)
        _require(second and fake(second).shape == fake(match.nodes["weights"]).shape)
        assert second is not None
        match.nodes |= {"dscores": dscores, "dweights": second}
        match.operands["dout"] = Matrix(second.args[place], place == 1)  # type: ignore[arg-type]
        self._same(Matrix(second.args[1 - place], place == 0), "v")  # type: ignore[arg-type]
        self._follow(second, self.layouts[match.nodes["weights"]])
        _require(dscores in self.layouts and self._factors(gradient, second) == factors)
        _require(_steps(self.layouts[dscores]) == _steps(self.layouts[match.softmax]))
        gradients = self._after(dscores)
        others = {user for tile in self.layouts for user in tile.users if user.target in PRODUCTS} - {last}
        for node in sorted(others, key=self.order.__getitem__):
            tile, other, result, sums_keys = self._contraction(node)
            name, role, operand = "dv", "weights", "dout"
            if tile in gradients:
                name, role, operand = ("dq", "dproduct", "k") if sums_keys else ("dk", "dproduct", "q")
            if other.original() != match.operands[operand].original() and tile in gradients:
                continue  # it belongs to a bias that is a product too
            self._same(other, operand)
            _require(name not in match.results and (name != "dv" or not sums_keys))
            earlier = match.nodes.setdefault(role, tile)
            _require(Matrix(earlier, False).original().node is Matrix(tile, False).original().node)
            match.results[name] = result

    def _same(self, matrix: Matrix, name: str) -> None:
        _require(matrix.original() == self.match.operands[name].original())

    def _close(self) -> None:
        """Keeps the nodes that the results need, and sees that only gradients of biases lead elsewhere."""
        match, dscores = self.match, self.match.nodes.get("dscores")
        gradients = self._after(dscores) if dscores else []
        sums = [user for node in gradients for user in node.users if user.target in SUMS]
        ends = [matrix.node for matrix in match.results.values()] + sums
        kept = self._before(ends)
        leaving = [
            node
            for node in kept
            if any(user not in kept and user not in ends and _is_used(user) for user in node.users)
        ]
        _require(all(node in gradients for node in leaving))
        match.bias_gradients = sorted([*sums, *leaving], key=self.order.__getitem__)
        for node in match.bias_gradients:
            _require(self.layouts[node.all_input_nodes[0] if node in sums else node].is_contiguous())
        # The kernels have no weights to give to the gradient's hook.
        hooked = self._before(
            [node for name, node in match.nodes.items() if name == "dproduct"] + match.bias_gradients, stop=dscores
        )
        _require(match.softmax not in hooked and match.nodes.get("dweights") not in hooked)
        match.layouts = {node: self.layouts[node] for node in kept}

    def _before(self, ends: list[fx.Node], stop: fx.Node | None = None) -> set[fx.Node]:
        found, pending = {node for node in ends if node in self.layouts}, list(ends)
        while pending:
            if (node := pending.pop()) is not stop:
                sources = [source for source in node.all_input_nodes if source in self.layouts and source not in found]
                found.update(sources)
                pending += sources
        return found


def _steps(layout: Tensor) -> list[tuple[Size, Size]]:
    return steps(as_shape(layout.shape), as_shape(layout.stride()))


def _is_used(node: fx.Node) -> bool:
    """Autograd leaves behind aliases that nothing reads."""
    return node.target is not aten.detach.default or any(map(_is_used, node.users))


def undetached(value: Any) -> Any:
    while isinstance(value, fx.Node) and value.target in (aten.detach.default, aten.alias.default):
        value = value.args[0]
    return value


def _is_zero(value: Any) -> bool:
    if not isinstance(value, fx.Node):
        return value == 0
    return value.target in (aten.scalar_tensor.default, aten.full.default) and _is_zero(value.args[-1])
