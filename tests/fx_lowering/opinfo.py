"""Runs PyTorch's OpInfo database through the backend: `python -m tests.fx_lowering.opinfo`.

Several samples of an op are traced into one graph, without Dynamo, which is what makes the whole database affordable.
When a graph fails, each sample goes through `torch.compile` alone, and counts only if `aot_eager` gets it right.
"""

import argparse
import contextlib
import os
import random
import re
import warnings
from collections import Counter
from dataclasses import dataclass, field
from functools import partial

import torch
from functorch.compile import aot_function
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import torch_tiles as tt
from tests.fx_lowering.workers import Workers
from torch_tiles.fx_lowering import pipeline
from torch_tiles.fx_lowering.backend import compile_graph
from torch_tiles.fx_lowering.execution.module import CompiledGraph
from torch_tiles.fx_lowering.graph_passes.decompositions import decompositions
from torch_tiles.fx_lowering.graph_passes.partition import partition
from torch_tiles.fx_lowering.loops.dependencies import remove_dead_steps
from torch_tiles.fx_lowering.loops.program import Call
from torch_tiles.fx_lowering.lowering.graph import lower_graph
from torch_tiles.fx_lowering.lowering.registry import is_view
from torch_tiles.fx_lowering.options import Settings
from torch_tiles.stages import Stages
from torch_tiles.torch_internals import compilation
from torch_tiles.torch_internals.ops import is_random

VARIANTS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "int64": torch.int64, "gradients": torch.float32}
OPS = {op.full_name: op for op in op_db}
_TOLERANCES = {2: (1.6e-2, 1e-4), 4: (2e-5, 2e-5), 8: (1e-9, 1e-9)}  # (rtol, atol) by the bytes of a real number
_SAMPLES_IN_A_GRAPH = 12
_SEED = 42  # the one that the database's random ops set for themselves


@dataclass
class Outcome:
    passed: int = 0
    excused: int = 0  # samples that `aot_eager` fails too
    wrong: list[str] = field(default_factory=list)
    crashed: list[str] = field(default_factory=list)
    aten_calls: set[str] = field(default_factory=set)


class _Counted(Exception):
    pass


class Sample:
    def __init__(self, op, sample, dynamic):
        self.op, self.dynamic, self.summary = op, dynamic, " ".join(sample.summary().split())[:300]
        self.leaves, self.spec = tree_flatten((sample.input, sample.args, sample.kwargs))
        self.tensors = [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]

    def __call__(self, *tensors, widened=False):
        given = iter(tensors)
        leaves = [next(given) if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]
        if widened:  # the types that the op is asked for, as well as its inputs
            leaves = [torch.float64 if isinstance(x, torch.dtype) and x.is_floating_point else x for x in leaves]
        first, args, kwargs = tree_unflatten(leaves, self.spec)
        results = tree_leaves(self.op(first, *args, **kwargs))
        if self.op.name == "topk":  # which of several equal elements it names is left open
            results[1] = first.gather(args[1] if len(args) > 1 else -1, results[1])
        return results

    def inputs(self, widened=False):
        def fresh(tensor):
            copy = tensor.detach()
            if tensor.layout == torch.strided and not (tensor.is_conj() or tensor.is_neg()):
                place = tensor.storage_offset(), tensor.shape, tensor.stride()
                copy = tensor.new_empty(0).detach().set_(tensor.untyped_storage().clone(), *place)
            copy = copy.double() if widened and tensor.is_floating_point() else copy
            return copy.requires_grad_(tensor.requires_grad)

        return list(map(fresh, self.tensors))

    def observe(self, function, widened=False):
        (seen,) = _observe([self], lambda *tensors: [function(*tensors)], widened)
        return seen

    def difference(self, got):
        """None if each value is close to eager's, or about as near as eager's to the answer in float64."""
        if len(got) != len(self.expected):
            return f"{len(got)} values, eager {len(self.expected)}"
        for place, (mine, eagers) in enumerate(zip(got, self.expected, strict=True)):
            if re.search("empty|resize", self.op.name) and isinstance(mine, torch.Tensor):
                mine, eagers = torch.zeros_like(mine), torch.zeros_like(eagers)  # their contents are undefined
            if (problem := _mismatch(mine, eagers)) and not self._as_accurate(place, mine, eagers):
                return f"value {place}: {' '.join(problem.split())[:240]}"
        return None

    def _as_accurate(self, place, mine, eagers):
        try:
            exact = self.observe(partial(self, widened=True), widened=True)[place].to(eagers.dtype)
            if (mine.shape, mine.dtype) != (eagers.shape, eagers.dtype):
                return False
        except Exception:
            return False
        if not mine.is_floating_point():
            return _mismatch(mine, exact) is None
        rtol, atol = _TOLERANCES[mine.dtype.itemsize]
        slack = 2 * (eagers - exact).abs().nan_to_num(0, 0, 0).max().item()
        near_exact = torch.isclose(mine, exact, rtol, atol + slack, equal_nan=True)
        return bool((near_exact | torch.isclose(mine, eagers, rtol, atol, equal_nan=True)).all())


def _mismatch(mine, eagers):
    inexact = isinstance(eagers, torch.Tensor) and (eagers.is_floating_point() or eagers.is_complex())
    rtol, atol = _TOLERANCES[eagers.dtype.to_real().itemsize] if inexact else (0, 0)
    try:
        if isinstance(eagers, torch.Tensor | int | float | complex):
            torch.testing.assert_close(mine, eagers, rtol=rtol, atol=atol, equal_nan=True)
        else:
            assert mine == eagers, f"{mine}, eager {eagers}"
    except (AssertionError, TypeError) as error:
        return str(error)
    return None


def _observe(samples, function, widened=False):
    """For each sample its outputs, its inputs afterwards, and their gradients."""
    inputs = [sample.inputs(widened) for sample in samples]
    torch.manual_seed(_SEED)
    outputs = function(*tree_leaves(inputs))
    roots, seeds = [], []
    for root in tree_leaves(outputs):
        if isinstance(root, torch.Tensor) and root.requires_grad:
            roots.append(root)
            seeds.append(torch.arange(root.numel()).cos().reshape(root.shape).to(root))
    torch.autograd.backward(roots, seeds)
    return [
        [*results, *tensors, *(torch.zeros_like(t) if t.grad is None else t.grad for t in tensors if t.requires_grad)]
        for results, tensors in zip(outputs, inputs, strict=True)
    ]


def _permuted(value):
    """The same elements, with the order of the dimensions in memory rotated: channels last, or transposed."""
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.dim() < 2:
        return value
    inner = 1 if value.dim() > 2 else 0
    return value.detach().movedim(inner, -1).contiguous().movedim(-1, inner).requires_grad_(value.requires_grad)


def _samples(op, variant, device, limit, dynamic, permuted):
    dtype, gradients = VARIANTS[variant], variant == "gradients"
    supported = op.supported_backward_dtypes(device) if gradients else op.supported_dtypes(device)
    if dtype not in supported or (gradients and not op.supports_autograd):
        return
    torch.manual_seed(0)
    found = list(op.sample_inputs(device, dtype, requires_grad=gradients))
    for each in random.Random(f"{op.full_name} {variant}").sample(found, min(len(found), limit or len(found))):
        with contextlib.suppress(Exception):
            sample = Sample(op, each, dynamic)
            if permuted:
                sample.tensors = list(map(_permuted, sample.tensors))
            sample.expected = sample.observe(sample)
            yield sample


def _together(samples, compiler, eager_random):
    def every_sample(*tensors):
        given = iter(tensors)
        return [sample(*(next(given) for _ in sample.tensors)) for sample in samples]

    function = aot_function(
        every_sample, compiler, None, partition, decompositions(eager_random), 0, True, dynamic=samples[0].dynamic
    )
    return _observe(samples, function)


def _calls_in(program):
    calls = (step for step in program.steps if isinstance(step, Call))
    return {call for call in calls if call.reason and not is_view(call.target)}


def _count(samples):
    """The calls that remain in the first graph, with kernels drawing the random numbers. Nothing is compiled."""

    def compiler(graph, inputs):
        pipeline.run_graph_passes(pipeline.LAST_GRAPH_PASSES, graph.graph, Stages("graph"))
        with compilation.outside_tracing():
            program = lower_graph(graph, Settings())
        remove_dead_steps(program)
        raise _Counted(_calls_in(program))

    try:
        _together(samples, compiler, eager_random=False)
    except _Counted as counted:
        return counted.args[0]


def _run(samples):
    """The samples that differ from eager, and the calls that remain."""
    calls = set()

    def compiler(graph, inputs):
        compiled = CompiledGraph(graph, Settings(eager_random=True))
        calls.update(_calls_in(compiled.program))
        return compiled

    seen = _together(samples, compiler, eager_random=True)
    differing = [sample for sample, got in zip(samples, seen, strict=True) if sample.difference(got)]
    if any(is_random(call.target) for call in calls):
        calls = {call for call in calls if not is_random(call.target)} | _count(samples)
    return differing, calls


def _alone(sample, outcome, run):
    def ours(graph, inputs):
        return compile_graph(graph, inputs, options={"eager_random": True})

    def result(backend):
        torch._dynamo.reset()
        with torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True):
            return sample.observe(torch.compile(sample.__call__, backend=backend, dynamic=sample.dynamic))

    try:
        problem, kind = run and sample.difference(result(ours)), outcome.wrong
    except Exception as error:
        problem, kind = f"{type(error).__name__}: {' '.join(str(error).split())[:400]}", outcome.crashed
    if not problem:
        outcome.passed += 1
        return
    with contextlib.suppress(Exception):
        if sample.difference(result("aot_eager")) is None:
            kind.append(f"{problem}\n      {sample.summary}")
            return
    outcome.excused += 1


def run_op(name, variant, device="cpu", limit=None, run=True, dynamic=False, permuted=False):
    """Without `run`, the graphs are only lowered, to learn which ATen calls remain."""
    outcome = Outcome()
    with warnings.catch_warnings(action="ignore"):
        samples = list(_samples(OPS[name], variant, device, limit, dynamic, permuted))
        for start in range(0, len(samples), _SAMPLES_IN_A_GRAPH):
            doubtful = batch = samples[start : start + _SAMPLES_IN_A_GRAPH]
            try:
                doubtful, calls = _run(batch) if run else ([], _count(batch))
                outcome.aten_calls |= {f"{call.op_name}: {call.reason}" for call in calls}
            except Exception as error:
                outcome.aten_calls.add(f"not traced without Dynamo: {type(error).__name__}")
            outcome.passed += len(batch) - len(doubtful)
            for sample in doubtful:
                _alone(sample, outcome, run)
    return outcome


def _run_as_asked(options, variant, name):
    torch.set_num_threads(min(torch.get_num_threads(), 2))  # other workers want the cores
    device = "cuda" if options.target == "cuda" else "cpu"
    with tt.emulate() if options.target == "emulator" else contextlib.nullcontext():
        return run_op(name, variant, device, options.samples, not options.count_only, options.dynamic, options.permuted)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--only", default="", help="a regular expression for the names of ops")
    parser.add_argument("--samples", type=int, help="the most samples of each op; all if not given")
    parser.add_argument("--target", choices=["cpu", "emulator", "cuda"], default="cpu")
    parser.add_argument("--dynamic", action="store_true", help="trace with symbolic sizes")
    parser.add_argument("--permuted", action="store_true", help="make the inputs channels-last or transposed")
    parser.add_argument("--count-only", action="store_true", help="lower the graphs, but compile and check nothing")
    parser.add_argument("--verbose", action="store_true", help="list each op with the ATen calls that remain")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="processes; one for each core")
    options = parser.parse_args()
    names, workers, failures = list(filter(re.compile(options.only).search, OPS)), Workers(options.jobs), 0
    for variant in options.variants:
        totals = Counter()
        for name, outcome in workers.results(partial(_run_as_asked, options, variant), names):
            if isinstance(outcome, Exception):
                outcome = Outcome(crashed=[f"its worker failed: {outcome!r}"], aten_calls={"unknown"})
            ran = bool(outcome.passed or outcome.wrong or outcome.crashed)
            totals.update(ops=ran, lowered=ran and not outcome.aten_calls, passed=outcome.passed)
            totals.update(excused=outcome.excused, wrong=len(outcome.wrong), crashed=len(outcome.crashed))
            for label, problems in (("WRONG", outcome.wrong), ("CRASH", outcome.crashed)):
                for problem in problems[:2]:
                    print(f"{label} {name} {variant}: {problem}", flush=True)
            if options.verbose:
                print(
                    f"{name} {variant}: {outcome.passed} passed, {outcome.excused} excused",
                    *sorted(outcome.aten_calls),
                    sep="; ",
                    flush=True,
                )
        checked = (
            "{passed} samples right, {wrong} wrong, {crashed} crashed, {excused} failed by aot_eager too; ".format_map(
                totals
            )
        )
        share = f"{totals['lowered']} of {totals['ops']} ops ({totals['lowered'] / max(totals['ops'], 1):.1%})"
        print(f"{variant}: {'' if options.count_only else checked}{share} make no ATen call", flush=True)
        failures += totals["wrong"] + totals["crashed"]
    workers.close()
    return int(failures > 0)


if __name__ == "__main__":
    raise SystemExit(main())
