"""Higher-order ops for the random programs. Outside the compiler each is the plain Python that it stands for.

PyTorch lets a body neither return a view of its operand nor choose its own strides, hence the copies.
"""

import torch
from torch._higher_order_ops import map as map_op
from torch._higher_order_ops import scan, while_loop


def _fresh(x):
    return x.clone(memory_format=torch.contiguous_format)


@torch.compiler.nested_compile_region
def region(x, y):
    return (x * 2 + y).flip(-1) - x


def branch(holds, if_true, if_false, x):
    if not torch.compiler.is_compiling():
        return _fresh(torch.where(holds, if_true(x), if_false(x)))
    return _fresh(
        torch.cond(holds, lambda x: _fresh(if_true(_fresh(x))), lambda x: _fresh(if_false(_fresh(x))), (_fresh(x),))
    )


def twice(body, x):
    if not torch.compiler.is_compiling():
        return _fresh(body(body(x)))
    first = x.new_zeros((), dtype=torch.int64), _fresh(x)
    return _fresh(while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, _fresh(body(_fresh(x)))), first)[1])


def each(body, x):
    if not torch.compiler.is_compiling():
        return _fresh(torch.stack([body(item) for item in x]))
    return map_op(lambda item: _fresh(body(item)), x)


def running(body, x):
    """`body` takes the state and an item, and gives the next state."""
    if torch.compiler.is_compiling():
        return scan(lambda state, item: (_fresh(body(state, item)), _fresh(state)), _fresh(x[0]), x)[1]
    states = [x[0]]
    for item in x[:-1]:
        states.append(body(states[-1], item))
    return _fresh(torch.stack(states))
