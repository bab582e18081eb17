"""Prints the loop IR.

fused_sum: for i0 < 8, i1 < 100 on cpu
    v0 = load(input0[100 * i0 + i1])
    v1 = reduce(v0, sum over i1)
    buffer1[i0] = v1
"""

from torch_tiles.fx_lowering.loops.expr import TRUE, Access, Expr, Folding
from torch_tiles.fx_lowering.loops.index import Atom, Axis, Gathered, Index
from torch_tiles.fx_lowering.loops.program import Call, Nest, Program


def print_program(program: Program) -> str:
    steps = (print_nest(step) if isinstance(step, Nest) else _print_call(step) for step in program.steps)
    reused = (f"{new} takes the memory of {old}" for new, old in program.reused.items())
    return "\n".join([f"inputs {program.inputs}", *steps, f"return {program.outputs}", *reused]) + "\n"


def _print_call(call: Call) -> str:
    arguments = [*map(repr, call.args), *(f"{name}={value!r}" for name, value in call.kwargs.items())]
    return f"{call.result} = {call.op_name}({', '.join(arguments)})"


def print_nest(nest: Nest) -> str:
    if nest.horizontal:
        return "\n".join(["in one launch:", *map(print_nest, nest.horizontal.members)]).replace("\n", "\n    ")
    names: dict[Axis | Expr, str] = {axis: f"i{number}" for number, axis in enumerate(nest.axes)}

    def text(thing: object) -> str:
        match thing:
            case Axis() | Expr():
                return names.setdefault(thing, f"outside{len(names)}")
            case Index():
                terms = [atom(each) if step == 1 else f"{step} * {atom(each)}" for each, step in thing.terms.items()]
                return " + ".join(terms if terms and thing.constant == 0 else [*terms, str(thing.constant)])
            case Access():
                return f"{thing.buffer}[{text(thing.index)}]"
            case Folding():
                component = f".{thing.component}" if thing.component else ""
                return f"{thing.kind}{component} over {', '.join(map(text, thing.axes))}"
        return repr(thing)

    def atom(each: Atom) -> str:
        if isinstance(each, Axis | Gathered):
            return text(each.value if isinstance(each, Gathered) else each)
        return f"(({text(each.numerator)}) // {each.divisor})"

    names |= {expr: repr(expr.detail) for expr in nest.exprs if expr.op == "constant"}
    lines = [f"{nest.name}: for {', '.join(f'{names[a]} < {a.size}' for a in nest.axes) or 'once'} on {nest.device}"]
    # A store's index is among the expressions too, but is printed with the store.
    used = {child for expr in nest.exprs for child in expr.children} | {store.value for store in nest.stores}
    for number, expr in enumerate(e for e in nest.exprs if e not in names and (e.op != "index" or e in used)):
        names[expr], operands = f"v{number}", () if expr.op == "load" and expr.operands[0] is TRUE else expr.operands
        parts = [*operands, *([expr.dtype] if "cast" in expr.op else [] if expr.detail is None else [expr.detail])]
        lines.append(f"v{number} = {expr.op}({', '.join(map(text, parts))})")
    if nest.given:
        lines.append(f"{nest.writes()} = {type(nest.given).__name__}({nest.reads()})")
    for store in nest.stores:
        target, condition = Access(store.buffer, store.index), "" if store.mask is TRUE else f" if {text(store.mask)}"
        lines.append(f"{text(target)} {store.combine or ''}= {text(store.value)}{condition}")
    return "\n    ".join(lines)
