"""Compares a compiled function with eager in all that a caller can see."""

import contextlib
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_tiles as tt
from torch_tiles.fx_lowering.backend import compile_graph
from torch_tiles.fx_lowering.execution.module import CompiledGraph

TOLERANCES = {  # (rtol, atol); every other dtype must match exactly
    torch.float64: (1e-10, 1e-12),
    torch.complex128: (1e-10, 1e-12),
    torch.float32: (1e-4, 1e-5),
    torch.complex64: (1e-4, 1e-5),
    torch.float16: (2e-3, 1e-3),
    torch.bfloat16: (1.6e-2, 1e-2),
}


def compiled(function, **keywords):
    return torch.compile(function, **{"backend": compile_graph, "fullgraph": True, **keywords})


def compiled_for_threads(function, **keywords):
    """On PyTorch 2.11, concurrent calls under `fullgraph` can stop Dynamo from tracing past a break in later tests."""
    return compiled(function, fullgraph=False, **keywords)


@contextlib.contextmanager
def programs_of():
    """Collects the program of each graph that is compiled, or loaded from the cache."""
    programs, start = [], CompiledGraph._start

    def recording(graph, program, *rest):
        if program is not None:  # else its first call makes another graph
            programs.append(program)
        start(graph, program, *rest)

    with mock.patch.object(CompiledGraph, "_start", recording):
        yield programs


def observe(function, args):
    """The outputs, gradients, inputs after the call, and which of them share memory."""
    inputs = [a for a in tree_leaves(args) if isinstance(a, torch.Tensor)]
    outputs = tree_leaves(function(*args))
    tensors = [o for o in outputs if isinstance(o, torch.Tensor)]
    roots, leaves = ([t for t in group if t.requires_grad] for group in (tensors, inputs))
    seeds = [torch.arange(r.numel()).cos().reshape(r.shape).to(r) for r in roots]
    grads = torch.autograd.grad(roots, leaves, seeds, materialize_grads=True) if roots else ()
    record = {"output count": len(outputs), "differentiable outputs": len(roots)}
    record |= {f"output {i}": o for i, o in enumerate(outputs)}
    record |= {f"gradient {i}": g.contiguous() for i, g in enumerate(grads)}
    # For a view take its base, so that a write outside the view shows too.
    record |= {f"input {i}": t if t._base is None else t._base for i, t in enumerate(inputs)}
    memory = [t.untyped_storage().data_ptr() for t in inputs + tensors if t.numel()]
    record["memory shared by inputs and outputs"] = [memory.index(m) for m in memory]
    return record


def _strides(tensor):
    return [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1 and tensor.numel()]


def assert_same(got, want, slack=None):
    """Compare two records of `observe`. `slack` adds to the absolute tolerance of the values that it names."""
    assert got.keys() == want.keys()
    for label, value in want.items():
        if not isinstance(value, torch.Tensor):
            assert type(got[label]) is type(value) and got[label] == value, f"{label}: {got[label]}, eager {value}"
            continue
        rtol, atol = TOLERANCES.get(value.dtype, (0, 0))
        atol += (slack or {}).get(label, 0)
        torch.testing.assert_close(
            got[label], value, rtol=rtol, atol=atol, equal_nan=True, msg=lambda text, label=label: f"{label}: {text}"
        )
        assert _strides(got[label]) == _strides(value), f"{label}: {got[label].stride()}, eager {value.stride()}"


def copies(args):
    return tree_map_only(torch.Tensor, lambda t: t.detach().clone().requires_grad_(t.requires_grad), args)


def check(function, *args, **keywords):
    """Assert that the compiled function behaves as eager does."""
    assert_same(observe(compiled(function, **keywords), copies(args)), observe(function, copies(args)))


def check_lowered(function, *args):
    """As `check`, and PyTorch runs nothing but matrix libraries. Returns the report."""
    reports = []

    def explained(*arguments):
        results = []
        reports.append(tt.explain(lambda *values: results.append(function(*values)), *arguments))
        return results

    assert_same(observe(explained, copies(args)), observe(function, copies(args)))
    assert reports[0].kernels
    assert list(map(str, reports[0].fallbacks)) == []
    return reports[0]
