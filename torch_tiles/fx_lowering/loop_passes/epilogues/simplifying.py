"""Spares an epilogue registers and instructions, which bound it where memory bounded the separate kernel."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import torch

from torch_tiles.fx_lowering.loops.contraction import terms_of
from torch_tiles.fx_lowering.loops.expr import Expr, Rewriter, call, fma, postorder
from torch_tiles.fx_lowering.loops.folds import reduce
from torch_tiles.fx_lowering.loops.tiled_product import TiledProduct

_SMOOTH = ("add", "sub", "mul", "div", "divide", "sum", "tl.fma", "tl.exp", "tl.erf", "libdevice.tanh")


def with_products_unrounded(nest: TiledProduct, results: Iterable[Expr]) -> TiledProduct:
    """Like any value that stays inside a kernel, a product's result stays in fp32 unless it is stored."""
    unstored, rewrite = set(results).difference(store.value for store in nest.stores), Rewriter()
    for expr in nest.exprs:
        is_widened = expr.op == "cast" and expr.dtype == torch.float32 and expr.operands[0] in unstored
        if is_widened and (narrow := expr.operands[0]).op == "cast" and _is_used_smoothly(expr, nest):
            rewrite.done[expr] = narrow.operands[0]
    return replace(nest, stores=tuple(store.rewritten(rewrite) for store in nest.stores))


def _is_used_smoothly(value: Expr, nest: TiledProduct) -> bool:
    """A comparison, a maximum or a cast must see what eager would, unless it only asks for the sign."""
    copies = {value}
    for expr in nest.exprs:
        if copies.isdisjoint(expr.operands):
            continue
        asks_sign = any(each.op == "constant" and each.detail == 0 for each in expr.operands)
        if expr.op in ("neg", "abs", "where") or (expr.op in ("max", "min") and asks_sign):
            copies.add(expr)
            continue
        name = expr.detail if expr.op == "call" else expr.detail.kind if expr.op == "reduce" else expr.op
        is_stored = name == "cast" and expr.dtype == value.operands[0].dtype
        if name not in _SMOOTH and not is_stored and not (name in ("lt", "le", "gt", "ge") and asks_sign):
            return False
    return True


def with_sums_merged(nest: TiledProduct) -> TiledProduct:
    """Products of one loop that are only added to each other become one.

    They are added in the order of their loops, so that each can start from what the earlier ones gave.
    """
    uses = Counter([*(child for expr in nest.exprs for child in expr.children), *(s.value for s in nest.stores)])
    shared = set[Expr]()  # as they are once rewritten

    def is_product(expr: Expr) -> bool:
        return expr.op == "reduce" and expr.detail.axes[0] in nest.depths and expr not in shared

    def addends(expr: Expr) -> list[Expr]:
        return [leaf for x in expr.operands for leaf in (addends(x) if x.op == "add" and x not in shared else [x])]

    def merged(expr: Expr) -> Expr:
        if expr.op != "add" or not all(any(map(is_product, postorder([each]))) for each in expr.operands):
            return expr
        parts = addends(expr)
        others = [each for each in parts if not is_product(each)]
        scaled = [each for each in others if any(map(is_product, postorder([each])))]
        products = list[Expr]()
        for depth in nest.depths:
            terms = [term for x in parts if is_product(x) and x.detail.axes == (depth,) for term in terms_of(x)]
            products += reduce("sum", (sum(terms[1:], terms[0]),), (depth,)) if terms else ()
        in_order = [*scaled, *products, *(each for each in others if each not in scaled)]
        return sum(in_order[1:], in_order[0])

    rewrite = Rewriter(visit=merged)
    for expr in nest.exprs:
        if uses[expr] > 1:
            shared.add(rewrite(expr))
    return replace(nest, stores=tuple(store.rewritten(rewrite) for store in nest.stores))


def with_cheap_tanh(nest: TiledProduct) -> TiledProduct:
    return nest.rewritten(_cheap_beside_one)


def _cheap_beside_one(expr: Expr) -> Expr:
    """Beside a one, as in a GELU spelt by hand, only a tanh's absolute error counts, which takes few instructions."""

    def cheap(each: Expr) -> Expr:
        if each.op == "neg":
            return -cheap(each.operands[0])
        if each.op != "call" or each.detail != "libdevice.tanh" or each.dtype != torch.float32:
            return each
        return fma(1 / (1 + call("tl.exp", each.operands[0] * 2)), -2, 1)

    addends = expr.operands if expr.op in ("add", "sub") else ()
    if expr.op == "call" and expr.detail == "tl.fma" and expr.operands[0] is -expr.operands[1]:  # tanh's gradient
        addends = expr.operands[2:]
    if not any(each.op == "constant" and abs(each.detail) >= 1 for each in addends):
        return expr
    return Expr(expr.op, expr.dtype, tuple(map(cheap, expr.operands)), expr.detail)
