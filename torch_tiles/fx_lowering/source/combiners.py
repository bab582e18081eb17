"""Writes a scan whose combiner comes from the graph. It has no identity, so a loop's first block takes no carry."""

from torch_tiles.fx_lowering.loops.expr import Combiner, Expr, postorder
from torch_tiles.fx_lowering.plans.plan import Walk
from torch_tiles.fx_lowering.source.body import Body, Code
from torch_tiles.fx_lowering.source.spelling import dtype_name, filled, literal, spell
from torch_tiles.fx_lowering.source.values import ValueWriter


def write_custom_scan(writer: ValueWriter, scan: Expr) -> Code:
    """One scan serves all of its components."""
    body, key = writer.body, (scan.detail.combiner, scan.operands)
    if key not in body.known:
        body.remember(key, _scanned(writer, scan), writer.geometry.varies(scan.axes))
    return Code(f"{body.known[key]}[{scan.detail.component}]")


def _scanned(writer: ValueWriter, scan: Expr) -> Code:
    geometry, body = writer.geometry, writer.body
    dim, shape, combine = geometry.dim_of(scan.detail.axes[0]), geometry.shape(scan.axes), body.fresh("combine")
    axis, varies = geometry.tiled.index(dim), geometry.varies(scan.axes)
    writer.helpers += _function(combine, scan.detail.combiner)
    operands = "".join(f"tl.broadcast_to({writer.typed(operand)}, {shape}), " for operand in scan.operands)
    scanned = body.assign("scanned", f"tl.associative_scan(({operands.strip()}), {axis}, {combine})", varies)
    if dim.walk is not Walk.LOOP:
        return scanned
    edge = [1 if place == axis else size for place, size in enumerate(shape)]
    carries = [body.assign("carry", f"tl.zeros({edge}, {dtype_name(operand.dtype)})") for operand in scan.operands]
    places = range(len(carries))
    arguments = ", ".join([*map(str, carries), *(f"{scanned}[{place}]" for place in places)])
    joined = body.assign("joined", f"{combine}({arguments})", varies)
    first = body.assign("is_first", f"{body.known[dim]} < {dim.block}", varies)
    chosen = "".join(f"tl.where({first}, {scanned}[{place}], {joined}[{place}]), " for place in places)
    running = body.assign("running", f"({chosen.strip()})", varies)
    last = body.assign("last", f"tl.full({edge}, {dim.block - 1}, tl.int32)")
    for place, carry in enumerate(carries):
        body.add(f"{carry} = tl.gather(tl.broadcast_to({running}[{place}], {shape}), {last}, {axis})", varies)
    return running


def _function(name: str, combiner: Combiner) -> str:
    body, results = Body(), combiner.results
    for expr in postorder(results):
        if expr.op in ("variable", "constant"):
            body.remember(expr, Code(expr.detail.name) if expr.op == "variable" else literal(expr.detail))
        else:
            body.remember(expr, body.assign("value", spell(expr, [body.known[operand] for operand in expr.operands])))
    sides = (Combiner.earlier, Combiner.later)
    parameters = [side(place, result.dtype).detail.name for side in sides for place, result in enumerate(results)]
    returned = "".join(f"{filled(result) if result.op == 'constant' else body.known[result]}, " for result in results)
    lines = [f"@tt.jit\ndef {name}({', '.join(parameters)}):", *body.lines, f"return ({returned.strip()})"]
    return "\n    ".join(lines) + "\n\n\n"
