"""The IR as text, for people and for cache keys."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from torch_tiles.ir.nodes import Block, Function, Op, Value


def print_function(function: Function, comment: Callable[[Op], str] = lambda op: "") -> str:
    names: dict[Value, str] = {}

    def define(values: list[Value]) -> str:
        return ", ".join(f"{names.setdefault(value, f'%{len(names)}')}: {value.type}" for value in values)

    def lines(block: Block, indent: str) -> Iterator[str]:
        for op in block.ops:
            inputs = [names[operand] for operand in op.operands]
            inputs += [f"{key}={value!r}" for key, value in op.attributes.items()]
            results = f"{define(op.results)} = " if op.results else ""
            yield f"{indent}{results}{op.opcode}({', '.join(inputs)}){comment(op)}"
            for region in op.regions:
                yield f"{indent}  ^({define(region.arguments)})"
                yield from lines(region, indent + "    ")

    header = []
    for parameter, value in zip(function.parameters, function.body.arguments, strict=True):
        names[value] = f"%{parameter.name}"
        divisor = f" divisor={parameter.divisor}" if parameter.divisor > 1 else ""
        header.append(f"%{parameter.name}: {parameter.type}{divisor}{' distinct' if parameter.distinct else ''}")
    return "\n".join([f"kernel {function.name}({', '.join(header)}) {function.options}", *lines(function.body, "  ")])
