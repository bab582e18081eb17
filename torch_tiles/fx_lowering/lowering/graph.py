"""Walks an ATen graph, giving each node to its rule or to PyTorch."""

import operator
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import fx

from torch_tiles.fx_lowering.loops.dependencies import memories
from torch_tiles.fx_lowering.loops.expr import Expr, compute_dtype, postorder
from torch_tiles.fx_lowering.loops.program import Call, Opaque, Origin, Program, View, buffers_in
from torch_tiles.fx_lowering.loops.sizes import as_shape, as_size
from torch_tiles.fx_lowering.lowering.bodies import call_bodies, call_in_order, runs_bodies
from torch_tiles.fx_lowering.lowering.calls import call_in_place, call_pytorch, can_call_in_place, for_host
from torch_tiles.fx_lowering.lowering.context import Context
from torch_tiles.fx_lowering.lowering.demand import find_demands, worth_storing
from torch_tiles.fx_lowering.lowering.registry import (
    KERNEL_RULES,
    LOWERINGS,
    VIEWS,
    Unsupported,
    apply_rule,
    aten,
    is_view,
)
from torch_tiles.fx_lowering.lowering.reinplacing import find_overwrites
from torch_tiles.fx_lowering.lowering.triton_launches import launch_triton_kernel
from torch_tiles.fx_lowering.lowering.values import (
    NUMBERS,
    Lazy,
    number,
    operand,
    respelt,
    rounded,
    symbols_in,
    why_not_plain,
)
from torch_tiles.fx_lowering.options import Settings
from torch_tiles.fx_lowering.reproduce import internal_error
from torch_tiles.torch_internals import autograd, higher_order
from torch_tiles.torch_internals import ops as op_info
from torch_tiles.torch_internals.ops import tree_leaves, tree_map
from torch_tiles.torch_internals.triton_kernels import FUNCTIONAL_LAUNCH

_REMEMBERED_ORIGINS = 12


def lower_graph(module: fx.GraphModule, settings: Settings) -> Program:
    return Walker(module, settings).run()


def origin_of(node: fx.Node) -> Origin:
    op = getattr(node.target, "overloadpacket", node.target)
    return Origin(node.name, getattr(op, "__name__", node.name).strip("_"), op_info.source_line(node))


class Walker:
    def __init__(self, module: fx.GraphModule, settings: Settings, outer: Context | None = None) -> None:
        """The body of a higher-order op sees the symbols of the `outer` graph."""
        self.module, self.is_body = module, outer is not None
        inputs = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
        self.program = Program(hints=op_info.size_hints(inputs) | (outer.program.hints if outer else {}))
        self.hinted = self.program.hinted()
        self.cx = Context(self.program, find_demands(module.graph, self.hinted), settings)
        self.cx.known_symbols = symbols_in(inputs)
        if outer:
            self.cx.known_symbols |= outer.known_symbols
            self.cx.numbers = outer.numbers
        self.overwrites = find_overwrites(module.graph)
        self.numbers: dict[Lazy, sympy.Symbol] = {}  # what the host has read from 0-d CPU tensors
        self.values: dict[fx.Node, Any] = {}

    def run(self) -> Program:
        for node in self.module.graph.nodes:
            try:
                self.values[node] = self._visit(node)
            except Exception as error:
                raise internal_error(f"lowering {node.format_node()}", [origin_of(node)], error) from error
        views = {node: value.view if isinstance(value, Lazy) else None for node, value in self.values.items()}
        self.program.nodes.update({node.name: (node, view) for node, view in views.items()})
        return self.program

    def _visit(self, node: fx.Node) -> Any:
        cx, meta = self.cx, node.meta.get("val")
        if node.op == "placeholder":
            return self._input(meta)
        if node.op == "get_attr":
            return self._attribute(operator.attrgetter(str(node.target))(self.module))
        arguments: Any = fx.node.map_arg((node.args, node.kwargs), self.values.__getitem__)
        args, kwargs = arguments
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Lazy)]
        inherited = dict.fromkeys(origin for tensor in tensors for origin in tensor.origins)
        cx.node, cx.result, cx.origins = node, meta, (*list(inherited)[:_REMEMBERED_ORIGINS], origin_of(node))
        cx.spent = [self.values[source] for source in self.overwrites.get(node, ())]
        if node.op == "output":
            outputs = map(self._unshared, tree_leaves(args)) if self.is_body else self._with_views_of_inputs(args[0])
            self.program.outputs = for_host(cx, list(outputs) if self.is_body else outputs)
            return None
        if node.target is operator.getitem and isinstance(args[0], list | tuple | dict):
            return self._settled(args[0][args[1]])
        if runs_bodies(node):
            return call_bodies(cx, args, kwargs, lambda body: Walker(body, cx.settings, cx).run())
        if higher_order.is_effectful_call(node):
            return call_in_order(cx, *args, **kwargs)
        if node.target is FUNCTIONAL_LAUNCH:
            return launch_triton_kernel(cx, dict(kwargs))
        if op_info.is_functionalized_call(node) and can_call_in_place(cx, kwargs["_all_bases"]):
            return call_in_place(cx, args[0], dict(kwargs), kwargs["_all_bases"])
        if not symbols_in(meta) <= self.cx.known_symbols:
            return self._call(args, kwargs, "its size depends on data")
        if isinstance(meta, NUMBERS) and not op_info.has_side_effect(node.target):
            return number(meta)
        try:
            return self._settled(self._lower(tuple(args), dict(kwargs), tensors))
        except Unsupported as reason:
            return self._call(args, kwargs, str(reason))

    def _input(self, meta: Any) -> Any:
        if isinstance(meta, torch.Tensor):
            buffer = self.cx.buffer_like(meta, "input", owned=False, aligned=False)
            self.program.inputs.append(buffer)
            return self.cx.in_memory(meta, View.of(buffer))
        is_number = isinstance(meta, NUMBERS)
        self.program.inputs.append(number(meta) if is_number else Opaque(self.cx.name("input")))
        return self.program.inputs[-1]

    def _with_views_of_inputs(self, outputs: Any) -> Any:
        for place, (source, whole, part) in autograd.views_of_changed_inputs(self.module).items():
            offset = part.storage_offset() - whole.storage_offset()
            if part.dtype == whole.dtype and symbols_in((part, offset)) <= self.cx.known_symbols:
                view = View(self.program.inputs[source], as_shape(part.shape), as_shape(part.stride()), as_size(offset))
                outputs = [*outputs[:place], view, *outputs[place + 1 :]]
        return outputs

    def _unshared(self, output: Any) -> Any:
        """A body's result in memory of its own, so that the outer graph need not ask what it shares."""
        cx, given = self.cx, {*buffers_in(self.program.inputs), *self.program.constants}
        if not isinstance(output, Lazy) or given.isdisjoint(memories([cx.stored(output).buffer])):
            return output
        if reason := why_not_plain(output.meta):
            return call_pytorch(cx, aten.clone.default, (output,), {}, output.meta, reason)
        return cx.deferred(output.meta, output.expr)

    def _attribute(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        buffer = self.cx.buffer_like(value, "constant", owned=False, aligned=False)
        self.program.constants[buffer] = value
        return self.cx.in_memory(value, View.of(buffer))

    def _lower(self, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Lazy]) -> Any:
        cx, target = self.cx, self.cx.node.target
        if target in KERNEL_RULES:
            cx.device = tree_leaves(cx.result)[0].device
            return KERNEL_RULES[target](cx, *args, **kwargs)
        if cx.settings.leaves_to_pytorch(target):
            raise Unsupported("the option eager_ops names it")
        if target not in LOWERINGS and not is_view(target) and target is not aten.copy_.default:
            is_custom = getattr(target, "namespace", "aten") not in ("aten", "prims", "higher_order")
            raise Unsupported(
                "it is a custom op" if is_custom and not op_info.is_collective(target) else "it has no lowering"
            )
        results = [leaf for leaf in tree_leaves(cx.result) if isinstance(leaf, torch.Tensor)]
        for meta in (*results, *(tensor.meta for tensor in tensors)):
            if reason := why_not_plain(meta):
                raise Unsupported(reason)
        if not results:
            raise Unsupported("it returns no tensor")
        cx.device = results[0].device
        if target not in LOWERINGS and is_view(target):
            return self._view(args, kwargs)
        if any(tensor.device != cx.device for tensor in tensors):
            args, kwargs = tree_map(self._on_device, (args, kwargs))
        if target is aten.copy_.default:
            return self._copy_in_place(*args[:2])
        if all(0 in as_shape(meta.shape) for meta in results):
            return tree_map(lambda meta: meta if meta is None else cx.empty(meta), cx.result)
        lowered = apply_rule(LOWERINGS[target], cx, target, args, kwargs)
        if isinstance(cx.result, torch.Tensor):
            return self._tensor(cx.result, lowered)
        return [self._tensor(meta, part) for meta, part in zip(cx.result, lowered, strict=True)]

    def _tensor(self, meta: torch.Tensor | None, lowered: Expr | Lazy | None) -> Lazy | None:
        if meta is None or not isinstance(lowered, Expr):
            return lowered if isinstance(lowered, Lazy) else None
        if 0 in as_shape(meta.shape):
            return self.cx.empty(meta)
        lowered = respelt(lowered, as_shape(meta.shape)).to(compute_dtype(meta.dtype))
        return self.cx.deferred(meta, rounded(lowered, meta.dtype) if self.cx.settings.round_every_op else lowered)

    def _settled(self, value: Any) -> Any:
        if isinstance(value, Lazy) and value.view is None and value.base is None:
            demand = self.cx.demands[self.cx.node]
            if worth_storing(list(postorder([value.expr])), value.shape, value.dtype, demand, self.hinted):
                self.cx.stored(value)
        return value

    def _on_device(self, value: Any) -> Any:
        """A 0-d CPU tensor may join an op on another device. It travels as a launch argument."""
        if not isinstance(value, Lazy) or value.device == self.cx.device:
            return value
        if value.rank or value.device.type != "cpu":
            raise Unsupported("its tensors are on different devices")
        if not any(expr.op == "load" for expr in postorder([value.expr])):
            return replace(value, view=None, base=None)
        if (symbol := self.numbers.get(value)) is None:
            symbol = self.numbers[value] = sympy.Symbol(self.cx.name("number"))
            self.program.steps.append(
                Call(torch.Tensor.item, (self.cx.stored(value),), {}, symbol, self.cx.origins[-1])
            )
        passed = Expr("scalar", torch.float64 if value.dtype.is_floating_point else torch.int64, (), symbol)
        return Lazy(value.meta, passed.to(compute_dtype(value.dtype)))

    def _view(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        cx, target, source = self.cx, self.cx.node.target, args[0]
        metas = [cx.result] if isinstance(cx.result, torch.Tensor) else list(cx.result)
        if target not in VIEWS:
            counts_from_storage = target is aten.as_strided.default and not cx.stored(source).buffer.owned
            if counts_from_storage or any((m.dtype, m.device) != (source.dtype, source.device) for m in metas):
                raise Unsupported("it is a view that strides alone do not describe")
            cx.stored(source)
        places = [cx.view_by_strides(source, meta) for meta in metas]
        if any(place and getattr(place.offset, "free_symbols", set()) - self.cx.known_symbols for place in places):
            raise Unsupported("its offset depends on data")
        if all(places):
            values = [cx.in_memory(meta, place) for meta, place in zip(metas, places, strict=True) if place]
        elif target not in VIEWS:
            raise Unsupported("its source overlaps itself")
        elif 0 in source.shape or (len(metas) == 1 and 0 in as_shape(metas[0].shape)):
            values = [cx.empty(meta) for meta in metas]
        else:
            cx.origins = source.origins
            found = apply_rule(VIEWS[target], cx, target, args, kwargs)
            indices = [found] if isinstance(cx.result, torch.Tensor) else found
            values = [cx.deferred(meta, source.at(index), source) for meta, index in zip(metas, indices, strict=True)]
        return values[0] if isinstance(cx.result, torch.Tensor) else values

    def _copy_in_place(self, destination: Lazy, source: Lazy) -> Lazy:
        cx = self.cx
        view = cx.stored(destination)
        if source.view != view and source.expr is not destination.expr:
            cx.before_write(view.buffer)
            value = operand(source, destination.dtype, destination.shape)
            if any(e.op == "load" and e.detail.buffer is view.buffer for e in postorder([value])):
                value = cx.stash(value, destination.shape)
            cx.write(view, value)
        return destination

    def _call(self, args: Any, kwargs: Any, reason: str) -> Any:
        target = self.cx.node.target
        assert callable(target)
        return call_pytorch(self.cx, target, args, kwargs, self.cx.result, reason)
