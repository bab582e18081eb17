"""Run each workload's kernels once, for a profiler or for compute-sanitizer."""

import argparse

import torch
from torch.utils._pytree import tree_leaves

from benchmarks.workloads import WORKLOADS, Inputs
from torch_tiles.fx_lowering.backend import compile_graph


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--shrink", type=int, default=1, help="divides the number of rows")
    args = parser.parse_args()
    for name in args.names:
        build, sizes = WORKLOADS[name]
        function, inputs = build(Inputs("cuda" if torch.cuda.is_available() else "cpu", args.shrink), *sizes)
        torch.compiler.reset()
        outputs = tree_leaves(torch.compile(function, backend=compile_graph, dynamic=False)(*inputs))
        if leaves := [x for x in inputs if x.requires_grad]:
            torch.autograd.grad(outputs, leaves, [torch.ones_like(x) for x in outputs])
        print(name, "finite" if all(x.isfinite().all() for x in outputs) else "NOT FINITE", flush=True)


if __name__ == "__main__":
    main()
