"""Giving a kernel a gradient, and using it inside a compiled model."""

import torch

import torch_tiles as tt
import torch_tiles.language as tl

BLOCK = 1024


@tt.jit
def squared_relu(x_ptr, dy_ptr, out_ptr, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    positive = tl.maximum(tl.load(x_ptr + at, mask=at < count), 0.0)
    # None is a compile-time constant, so this branch costs nothing: the forward and the backward compile apart.
    factor = positive if dy_ptr is None else 2 * tl.load(dy_ptr + at, mask=at < count)
    tl.store(out_ptr + at, positive * factor, mask=at < count)


def launch(x, dy):
    x = x.contiguous()
    out = torch.empty_like(x)
    squared_relu[(tt.cdiv(x.numel(), BLOCK),)](x, dy, out, x.numel(), BLOCK)
    return out


class SquaredReLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return launch(x, None)

    @staticmethod
    def backward(ctx, dy):
        (x,) = ctx.saved_tensors
        return launch(x, dy.contiguous())


def loss(x, weight, activation):
    return activation(x @ weight).mean()


device = "cuda" if torch.cuda.is_available() else "cpu"
x, weight = torch.randn(32, 64, device=device), torch.randn(64, 48, device=device, requires_grad=True)
(expected,) = torch.autograd.grad(loss(x, weight, lambda h: h.relu() ** 2), weight)

# The launches become part of the graph, under any backend. The compiler works out which tensors they write.
compiled = torch.compile(loss, backend="tiles", fullgraph=True)
for fn in (loss, compiled):
    (gradient,) = torch.autograd.grad(fn(x, weight, SquaredReLU.apply), weight)
    torch.testing.assert_close(gradient, expected)
print("The gradients match PyTorch's, eager and compiled")
