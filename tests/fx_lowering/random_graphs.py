"""Random programs, checked against eager: `python -m tests.fx_lowering.random_graphs FIRST LAST [--target emulator]`.

A program grows a statement at a time, running on two sets of sizes, each also in float64. The float64 twin tells how
far rounding may move a result. Ops that jump (comparisons, casts, argmax) get only values that hold no rounding error.
"""

import argparse
import contextlib
import dataclasses
import random
import traceback
import warnings
from unittest import mock

import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import torch_tiles as tt
from tests.fx_lowering.bodies import branch, each, region, running, twice
from tests.fx_lowering.harness import assert_same, compiled, observe
from tests.fx_lowering.test_in_place import add_one
from torch_tiles.fx_lowering.plans import tiler
from torch_tiles.fx_lowering.plans.thresholds import thresholds_of
from torch_tiles.torch_internals.ops import traced_size

_SHORT, _LONG = (2, 3, 4, 5, 6, 7, 8, 12, 16, 17), (24, 33, 64, 100, 131, 256, 300, 768, 1009, 2050)
_MOST_ELEMENTS, _LARGEST = 40_000, 1e4

# In a template x, y and z are tensors, d and e are dimensions of x, s is some of them, and p is an order of them all.
_VIEWS = """
    {x}.transpose({d}, {e}) ; {x}.permute({p}) ; {x}.unsqueeze({d}) ; {x}.flatten({d}) ; {x}.reshape(-1)
    {x}.narrow({d}, 1, {x}.shape[{d}] - 1) ; {x}[..., ::2] ; {x}[1::3] ; {x}.select({d}, -1) ; {x}.chunk(2, {d})[1]
    {x}.unflatten({d}, (2, -1)) ; {x}.reshape({x}.shape[::-1]) ; {x}.unsqueeze(0).expand(3, *{x}.shape)
    {x}.diagonal(1, {d}, {e}) ; {x}.unfold({d}, 3, 2) ; {x}.transpose({d}, {e}).contiguous()
"""
_EXACT = """
    {x} + {y} ; {x} - {y} ; {x} * {y} ; {x} + {y} ; {x} * {y} + {z} ; -{x} ; {x} * 0.5 + 1 ; {x}.clone()
    {x}.flip({d}) ; {x}.roll(2, {d}) ; torch.cat([{x}, {y}], {d}) ; torch.stack([{x}, {y}], {d}) ; {x}.tril()
    F.pad({x}, (2, 1), value=3) ; {x}.repeat_interleave(2, {d}) ; {x}.to(real) ; torch.where({z}.bool(), {x}, {y})
    {x}.index_select({d}, ids % {x}.shape[{d}]) ; {x}[ids % {x}.shape[0] - 1]
    torch.zeros_like({x}).index_add({d}, torch.arange({x}.shape[{d}], device=ids.device) // 2, {x})
    {x} + torch.arange({x}.shape[-1], device=ids.device) % 3
    torch.stack([{x}, {y}], -1).flatten(-2) ; torch.stack([{x}, {y}, {z}], -1) ; torch.stack([{x}, -{y}] * 5, -1)
    {x}[..., ::2] - {x}[..., 1::2] ; torch.cat([-{x}, {y}], -1)
    ({x} * 1).diagonal_scatter({y}.diagonal(1) * 2, 1) ; ({x} * 1).select_scatter({y}.select({d}, 0) * 2, {d}, 1)
"""
_REDUCTIONS = """
    {x}.sum({s}) ; {x}.sum({s}, keepdim=True) ; {x}.sum() ; {x}.cumsum({d}) ; ({x} * {y}).sum({s})
    {x} - {x}.sum({d}, keepdim=True) ; {x}.sum(0) ; {x}.sum(-1, keepdim=True) * {y}
    F.pad({x}, (1, 0), value=3).sum(-1) ; torch.cat([{y}, {x}], {d}).sum(-1) ; F.pad({x}, (0, 0, 1, 2)).cumsum(-1)
"""
_SMOOTH = """
    {x}.tanh() ; {x}.sigmoid() ; F.gelu({x}) ; {x} / (1 + {y} * {y}) ; {x}.mean({s}, keepdim=True) ; {x}.var({s})
    {x}.softmax({d}) ; {x}.log_softmax({d}) ; {x}.logsumexp({s}) ; {x} - {x}.mean({s}, keepdim=True)
    F.layer_norm({x}, {x}.shape[-1:], eps=0.1) * {y} ; {x} * ({x}.square().mean({d}, keepdim=True) + 1).rsqrt()
    {x} @ {y}.mT ; F.avg_pool1d({x} * 1.0, 3, 2, 1)
"""
_JUMPING = """
    {x} > {y} ; {x} == 0 ; {x}.argmax({d}) ; {x}.min({d}).indices ; {x}.amax({s}) ; {x}.amin({s}, keepdim=True)
    {x}.int() ; {x}.long() // 3 ; {x}.to(torch.int8) ; {x}.bfloat16() ; {x}.half() ; {x}.relu() ; {x}.abs()
    torch.maximum({x}, {y}) ; {x}.any({d}) ; {x}.cummax({d}).values ; {x} - {x}.amax({d}, keepdim=True)
    F.max_pool1d({x}, 3, 2, 1) ; {x}.sort(dim={d}, stable=True).values
    {x}.argsort(dim={d}, descending=True, stable=True) ; {x}.detach().topk(2, {d}).values
"""
_MUTATIONS = """
    {x}.add_({y}.clone()) ; {x}.mul_(2) ; {x}.copy_({y}.clone()) ; {x}[1:].copy_({x}[:-1].clone())
    {x}.select({d}, 1).zero_() ; {x}[..., ::2].sub_(1) ; {x}.copy_({x}.flip({d}))
    {x}.index_fill_({d}, ids % {x}.shape[{d}], 2) ; {x}[-1].index_fill_(0, ids[:2] % {x}.shape[1], -1)
    {x}.index_add_({d}, ids % {x}.shape[{d}], {x}.index_select({d}, (ids + 1) % {x}.shape[{d}]))
    {x}.masked_fill_({y} > 0, 1) ; {x}.tril_() ; {x}.cumsum_({d})
    add_one({x}[1:]) ; add_one({x}.select({d}, 1))
"""
_BODIES = """
    region({x}, -{y}) ; region(region({x}, {x} + 1), -{y})
    branch(ids[0] > 50, lambda t: t.cumsum({d}), torch.neg, {x})
    branch(ids[1] > 50, lambda t: t - t.sum({d}, keepdim=True), lambda t: t.flip({d}) * 2, {x})
    twice(lambda t: t.roll(1, {d}) - t, {x}) ; each(lambda t: t * 2 + t.sum(), {x})
    running(lambda state, t: t - state.flip(-1), {x})
"""
_KINDS = {_VIEWS: 4, _EXACT: 6, _REDUCTIONS: 3, _SMOOTH: 4, _JUMPING: 3, _MUTATIONS: 2, _BODIES: 1}
_GLOBALS = (
    {"torch": torch, "F": F, "add_one": add_one}
    | {f.__name__: f for f in (branch, each, running, twice)}
    | {"region": region}
)


def _templates(kind):
    return [template.strip() for line in kind.strip().splitlines() for template in line.split(" ; ")]


def _storage(tensor):
    return tensor.untyped_storage().data_ptr()


class Program:
    def __init__(self, seed):
        self.seed, self.rng = seed, random.Random(seed)
        rng = self.rng
        self.dynamic, self.trains, self.small_budget = rng.random() < 0.25, rng.random() < 0.3, rng.random() < 0.6
        rank = rng.choice([2, 2, 3, 3, 4])
        long = rng.randrange(rank)
        sizes = [rng.choice(_LONG if dim == long else _SHORT[: 22 // rank]) for dim in range(rank)]
        self.size_sets = [sizes, [size + rng.choice([2, 4, size]) for size in sizes]][: 1 + self.dynamic]
        # For each input: which of the sizes it has, the order of its dimensions in memory, and its offset.
        kept = [[True] * rank, *([rng.random() < 0.75 for _ in sizes] for _ in range(rng.randint(1, 3)))]
        orders = [rng.sample(range(rank), rank) if rng.random() < 0.3 else list(range(rank)) for _ in kept]
        self.layouts = [(has, order, rng.choice([0, 0, 1, 8])) for has, order in zip(kept, orders, strict=True)]
        self.parameters = [f"v{number}" for number in range(len(kept))]
        self.names, self.lines, self.inexact = list(self.parameters), [], set()
        self._replay()
        wanted = rng.randint(4, 14)
        with warnings.catch_warnings(action="ignore"):
            is_stateful = self.trains and rng.random() < 0.6  # v1 has no gradient, and is read and then updated
            self._insist(is_stateful, _EXACT, x="v1", y="v1", z="v1")
            self._insist(is_stateful, "{x} * {y}", x=self.names[-1], y="v0")
            while len(self.lines) < wanted:
                self._try_statement()
            self._insist(is_stateful, _MUTATIONS, x="v1")
        made = self.names[len(self.parameters) :]
        used = {name for name in made if sum(line.count(name) for line in self.lines) > 1}
        self.outputs = [name for name in made if name not in used or rng.random() < 0.15]
        if self.trains:  # the gradient of a plain sum is expanded
            self.outputs = [f"{name}.sum()" if rng.random() < 0.4 else name for name in self.outputs]
        self.gets_gradient = [place == 0 or rng.random() < 0.8 for place in range(len(self.outputs))]

    def _insist(self, wanted, kind, **operands):
        before = len(self.lines)
        for _ in range(10 * wanted):
            if len(self.lines) == before:
                self._try_statement(kind, **operands)

    def inputs(self, sizes, real, device="cpu"):
        generator = torch.Generator().manual_seed(self.seed)
        tensors = []
        for number, (has, order, offset) in enumerate(self.layouts):
            shape = [sizes[dim] if has[dim] else 1 for dim in order]
            flat = torch.randint(-8, 9, (offset + torch.Size(shape).numel(),), generator=generator) / 4
            tensor = flat.to(device, real)[offset:].view(shape).permute([order.index(d) for d in range(len(order))])
            # Left as a view, an input shows a write outside it.
            tensors.append(tensor.detach().requires_grad_() if self.trains and number != 1 else tensor)
        return [torch.randint(0, 100, (9,), generator=generator).to(device), *tensors]

    def _replay(self):
        self.runs = []
        for sizes in self.size_sets:
            for real in (torch.float32, torch.float64):
                names = dict(zip(["ids", *self.parameters], self.inputs(sizes, real), strict=True))
                self.runs.append({**_GLOBALS, "real": real, **names})
                exec("\n".join(self.lines), self.runs[-1])

    def _try_statement(self, kind=None, **chosen):
        rng, values = self.rng, self.runs[0]
        kind = kind or rng.choices(list(_KINDS), list(_KINDS.values()))[0]
        x, y, z = (
            chosen.get(key) or rng.choice(self.names[-2:] if rng.random() < 0.5 else self.names) for key in "xyz"
        )
        dims = list(range(max(1, values[x].dim())))
        some, order = tuple(rng.sample(dims, rng.randint(1, len(dims)))), rng.sample(dims, len(dims))
        template = rng.choice(_templates(kind))
        code = template.format(x=x, y=y, z=z, d=rng.choice(dims), e=rng.choice(dims), s=some, p=order)
        operands = {key: name for key, name in (("x", x), ("y", y), ("z", z)) if f"{{{key}}}" in template}
        inexact = {key for key, name in operands.items() if name in self.inexact}
        narrow = any(values[name].dtype in (torch.float16, torch.bfloat16) for name in operands.values())
        jumps = kind is _JUMPING or ("z" in inexact and "bool" in code) or (kind is _MUTATIONS and "y" in inexact)
        if (inexact and (jumps or narrow)) or (narrow and kind is _SMOOTH):
            return
        if kind is _BODIES and (values[x].dtype != torch.float32 or len(values[x].shape) < 2 or len(values[x]) > 40):
            return
        if kind is _MUTATIONS and (self._overlaps_itself(values[x]) or self._was_unfolded(values[x])):
            return
        if "add_one" in code and (values[x].requires_grad or not values[x].is_floating_point()):
            return
        name = f"v{len(self.names)}_"
        line = code if kind is _MUTATIONS else f"{name} = {code}"
        if not self._works(line, x if kind is _MUTATIONS else name):
            self._replay()
            return
        self.lines.append(line)
        self.names += [name] * (kind is not _MUTATIONS)
        changed = self.names[-1] if kind is not _MUTATIONS else x
        if inexact or kind is _SMOOTH or not self._is_on_grid(changed):
            self.inexact.update(n for n in self.names if _storage(values[n]) == _storage(values[changed]))

    def _overlaps_itself(self, tensor):
        places = torch.arange(tensor.untyped_storage().nbytes()).as_strided(tensor.shape, tensor.stride())
        return places.unique().numel() < tensor.numel()

    def _was_unfolded(self, tensor):
        """PyTorch cannot trace a write through overlapping windows, even to a part of them that does not overlap."""
        windows = (line.split(" = ")[0] for line in self.lines if ".unfold(" in line)
        return any(_storage(self.runs[0][name]) == _storage(tensor) for name in windows)

    def _works(self, line, name):
        try:
            for run in self.runs:
                exec(line, run)
                result = run[name]
                if not 0 < result.numel() <= _MOST_ELEMENTS or not result.double().abs().max() < _LARGEST:
                    return False
                if roots := [run[n].sum() for n in {*self.names, name} if run[n].requires_grad]:
                    torch.autograd.backward(roots, retain_graph=True)
        except (RuntimeError, IndexError, ValueError, TypeError):
            return False
        return True

    def _is_on_grid(self, name):
        """Multiples of 1/64 below the limit add up exactly in float32, in any order."""
        return all(bool((run[name].double() * 64 % 1 == 0).all()) for run in self.runs)

    @property
    def source(self):
        body = [*self.lines, f"return [{', '.join(self.outputs)}]"]
        return "\n    ".join([f"def program({', '.join(['ids', *self.parameters])}):", *body])

    def function(self, real):
        names = {**_GLOBALS, "real": real}
        exec(self.source, names)
        return names["program"]

    def with_unused_outputs(self, function):
        return lambda *inputs: [
            x if is_used else x.detach() for x, is_used in zip(function(*inputs), self.gets_gradient, strict=True)
        ]

    def __str__(self):
        flags = {name: getattr(self, name) for name in ("seed", "dynamic", "trains", "small_budget", "size_sets")}
        return f"{flags}\n{self.layouts}\n{self.source}"


@contextlib.contextmanager
def _small_chip():
    """Makes tensors of a few thousand elements take the plans of large ones: looped, split, clustered, aligned."""
    sizes = {"tile": 128, "resident": 256, "cluster_share": 256, "least_work": 128, "cores": 4, "programs": 8}
    sizes |= {"beside_totals": 640, "shortest_aligned_row": 16}
    with mock.patch.object(tiler, "thresholds_of", lambda target: dataclasses.replace(thresholds_of(target), **sizes)):
        yield


def check_program(program, device):
    function = compiled(program.function(torch.float32), dynamic=program.dynamic, options={"round_every_op": True})
    narrow = "half" in program.source or "bfloat16" in program.source
    with _small_chip() if program.small_budget else contextlib.nullcontext():
        for sizes in program.size_sets:
            got = observe(program.with_unused_outputs(function), program.inputs(sizes, torch.float32, device))
            eager, exact = (
                observe(program.with_unused_outputs(program.function(real)), program.inputs(sizes, real, device))
                for real in (torch.float32, torch.float64)
            )
            for label in _mispredicted_layouts(program, sizes, device, eager):
                got[label], eager[label] = got[label].contiguous(), eager[label].contiguous()
            slack = {
                label: _slack(value, exact[label], narrow and label.startswith("gradient"))
                for label, value in eager.items()
                if isinstance(value, torch.Tensor) and value.is_floating_point()
            }
            assert_same(got, eager, slack)


def _mispredicted_layouts(program, sizes, device, eager):
    """Where sizes of one leave the strides open, PyTorch's tracing may choose other ones than its kernels do."""
    inputs = program.inputs(sizes, torch.float32, device)
    with FakeTensorMode(shape_env=ShapeEnv() if program.dynamic else None) as mode:
        outputs = program.function(torch.float32)(*map(mode.from_tensor, inputs))
    strides = {f"output {i}": tuple(map(traced_size, traced.stride())) for i, traced in enumerate(outputs)}
    return [label for label, predicted in strides.items() if predicted != eager[label].stride()]


def _slack(eager, exact, passed_through_16_bits):
    """How far rounding may move any element of a result."""
    share = 2e-2 if passed_through_16_bits else 2e-5
    return (20 * (eager - exact).abs().max() + share * exact.abs().max()).item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("last", type=int)
    parser.add_argument("--target", choices=["cpu", "emulator", "cuda"], default="cpu")
    options, failed = parser.parse_args(), []
    for seed in range(options.first, options.last + 1):
        program = Program(seed)
        torch._dynamo.reset()
        try:
            with tt.emulate() if options.target == "emulator" else contextlib.nullcontext():
                check_program(program, "cuda" if options.target == "cuda" else "cpu")
        except Exception:
            failed.append(seed)
            print(program, traceback.format_exc(limit=-3), sep="\n", flush=True)
    print(f"{options.last + 1 - options.first} programs, failed: {failed}")
    return int(bool(failed))


if __name__ == "__main__":
    raise SystemExit(main())
