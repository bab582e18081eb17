"""Small programs that must behave under torch.compile as they do in eager mode.

A case takes a device and returns a function and a list of argument tuples:
successive calls of one compiled function.
"""

import torch

NAN, INF = float("nan"), float("inf")
CASES = {}


def case(make):
    CASES[make.__name__] = make
    return make


def tiled(values, device, dtype=torch.float32, n=67):
    """Repeat values to length n, so that they land in full blocks and in the tail."""
    return torch.tensor(values, dtype=dtype, device=device).repeat(n)[:n].clone()


def pairs(left, right, device, dtype=torch.float32):
    """Two flat tensors that hold every combination of a left and a right value."""
    a, b = (torch.tensor(v, dtype=dtype, device=device) for v in (left, right))
    return a.repeat_interleave(len(right)), b.repeat(len(left))


def cpu_only(device, *calls):
    """Calls that make eager raise on the CPU; on a GPU it asserts fatally or returns junk."""
    return list(calls) if torch.device(device).type == "cpu" else []
