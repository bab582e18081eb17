"""The backend's stages in order, from Dynamo's graph to the nests that become kernels.

Each nest is then planned (`plans/`) and written in the tile language (`source/`) for the sizes of its launch.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial, update_wrapper

from torch import fx

from torch_tiles.fx_lowering import ops  # noqa: F401  (registers the lowerings)
from torch_tiles.fx_lowering.attention.flex import fix_block_sizes
from torch_tiles.fx_lowering.attention.rewriting import fuse_attention
from torch_tiles.fx_lowering.attention.sdpa import take_over_attention
from torch_tiles.fx_lowering.fusion.greedy import fuse_nests
from torch_tiles.fx_lowering.graph_passes.activations import restore_gelu
from torch_tiles.fx_lowering.graph_passes.attention import simplify_attention
from torch_tiles.fx_lowering.graph_passes.biases import move_biases, split_convolution_biases
from torch_tiles.fx_lowering.graph_passes.bounds import check_selected_indices
from torch_tiles.fx_lowering.graph_passes.chunking.logits import chunk_logits
from torch_tiles.fx_lowering.graph_passes.convolutions import lay_out_convolutions
from torch_tiles.fx_lowering.graph_passes.foreach import expand_foreach
from torch_tiles.fx_lowering.graph_passes.norms import spell_out_norms
from torch_tiles.fx_lowering.graph_passes.padding import pad_products
from torch_tiles.fx_lowering.graph_passes.regions import inline_regions
from torch_tiles.fx_lowering.graph_passes.scales import move_scales
from torch_tiles.fx_lowering.graph_passes.subexpressions import merge_subexpressions
from torch_tiles.fx_lowering.graph_passes.user_rules import keeping_values, pointwise_marker
from torch_tiles.fx_lowering.loop_passes.dependent_launch import overlap_launches
from torch_tiles.fx_lowering.loop_passes.fuse_epilogues import fuse_epilogues
from torch_tiles.fx_lowering.loop_passes.generate_products import generate_products
from torch_tiles.fx_lowering.loop_passes.horizontal_fusion import fuse_horizontally
from torch_tiles.fx_lowering.loop_passes.order_steps import order_for_memory
from torch_tiles.fx_lowering.loop_passes.reuse_buffers import reuse_buffers
from torch_tiles.fx_lowering.loop_passes.share_offsets import share_offsets
from torch_tiles.fx_lowering.loop_passes.split_reductions import split_reductions
from torch_tiles.fx_lowering.loops.dependencies import remove_dead_steps
from torch_tiles.fx_lowering.loops.printer import print_program
from torch_tiles.fx_lowering.loops.program import Program, Stopwatch, buffers_in
from torch_tiles.fx_lowering.loops.verifier import verify_program
from torch_tiles.fx_lowering.lowering.bodies import runs_bodies
from torch_tiles.fx_lowering.lowering.graph import lower_graph
from torch_tiles.fx_lowering.options import Settings
from torch_tiles.fx_lowering.rules import GraphPass
from torch_tiles.stages import Stages
from torch_tiles.torch_internals import autograd, compilation
from torch_tiles.torch_internals.higher_order import bodies_of
from torch_tiles.torch_internals.ops import fill_missing_values

# On an ATen graph before it is cut into forward and backward, so that the cut may keep what they make.
INFERENCE_PASSES = (
    inline_regions,
    fuse_attention,
    chunk_logits,
    lay_out_convolutions,
    split_convolution_biases,
    pad_products,
    merge_subexpressions,
)
TRAINING_PASSES = (inline_regions, spell_out_norms, *INFERENCE_PASSES[1:])
# On each ATen graph that is about to be lowered.
LAST_GRAPH_PASSES = (move_biases, move_scales, fill_missing_values, expand_foreach, check_selected_indices)
# On the loop IR that lowering makes of it.
LOOP_PASSES = (
    remove_dead_steps,
    generate_products,
    split_reductions,
    fuse_nests,
    fuse_horizontally,
    fuse_epilogues,
    order_for_memory,
    overlap_launches,
    reuse_buffers,
    share_offsets,
)


def traced_passes(settings: Settings) -> list[GraphPass]:
    """On Dynamo's graph, in which attention is still one call."""
    taking_over = update_wrapper(partial(take_over_attention, settings=settings), take_over_attention)
    keeps_ops = settings.round_every_op or settings.eager_ops or settings.rules  # which name the ops as they are
    respelling = [] if keeps_ops else [restore_gelu]
    return [simplify_attention, taking_over, fix_block_sizes, *respelling, *user_passes("traced", settings)]


def user_passes(stage: str, settings: Settings) -> list[GraphPass]:
    """Those of the option `rules`."""
    if (rules := settings.rules) is None:
        return []
    passes = [each if stage == "traced" else keeping_values(each) for each in rules.passes.get(stage, ())]
    return [*passes, pointwise_marker(rules.pointwise)] if stage == "joint" else passes


def run_graph_passes(passes: Iterable[GraphPass], graph: fx.Graph, stages: Stages) -> None:
    stages.show("graph", lambda: _print_graph(graph))
    stages.run(passes, graph, _print_graph, fx.Graph.lint)


def lower_program(
    module: fx.GraphModule, role: autograd.Role, settings: Settings, stages: Stages, stopwatch: Stopwatch | None = None
) -> Program:
    _prepare(module.graph, INFERENCE_PASSES if role.kind == "inference" else (), stages)
    with compilation.outside_tracing():
        program = lower_graph(module, settings)
        program.handed_over = list(buffers_in([program.inputs[place] for place in role.saved_inputs]))
        for each in program.with_bodies():
            each.keeps_library_products, each.rounds_every_op = settings.library_products, settings.round_every_op
            each.fastest_steps = stopwatch
        if not settings.cuda_graphs:  # whose recordings keep the saved tensors
            program.donated = list(buffers_in([program.inputs[place] for place in role.donated]))
        for body in program.with_bodies()[1:]:
            stages.run(LOOP_PASSES, body, print_program, verify_program)
    stages.show("lower_graph", lambda: print_program(program))
    return program


def optimized(lowered: Program, stages: Stages) -> Program:
    """Leaves `lowered` as it is, since a backward graph is optimised anew for each set of gradients that arrives."""
    program = replace(lowered, steps=list(lowered.steps), refusals=[], products={}, reused={})
    with compilation.outside_tracing():
        stages.run(LOOP_PASSES, program, print_program, verify_program)
    return program


def _prepare(graph: fx.Graph, first: Iterable[GraphPass], stages: Stages) -> None:
    run_graph_passes((*first, *LAST_GRAPH_PASSES), graph, stages)
    for body in dict.fromkeys(body for node in graph.nodes if runs_bodies(node) for body in bodies_of(node)):
        _prepare(body.graph, INFERENCE_PASSES, stages)


def _print_graph(graph: fx.Graph) -> str:
    return graph.python_code("self", verbose=True).src
