"""Reductions over a row, tiles of any size, and finding a missing mask without a GPU."""

import torch

import torch_tiles as tt
import torch_tiles.language as tl


@tt.jit
def softmax(x_ptr, y_ptr, COLUMNS: tl.constexpr):
    # A tile need not be a power of two, so a row of known length needs no mask.
    at = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    x = tl.load(x_ptr + at)
    # The row stays in registers between the two reductions: memory is read once and written once.
    weights = tl.exp(x - tl.max(x, 0))
    tl.store(y_ptr + at, weights / tl.sum(weights, 0))


device = "cuda" if torch.cuda.is_available() else "cpu"
x = torch.randn(64, 768, device=device)
y = torch.empty_like(x)
softmax[(len(x),)](x, y, x.shape[1])
torch.testing.assert_close(y, x.softmax(-1))

# The emulator runs the GPU's own code on CPU tensors, and checks every access. Here the rows are too long.
try:
    with tt.emulate():
        softmax[(len(x),)](x.cpu(), y.cpu(), 1024)
except tt.KernelFault as fault:
    print(f"Caught, as intended:\n{fault}")
else:
    raise SystemExit("The emulator missed a read past the end")
