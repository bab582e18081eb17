"""A first kernel: programs, tiles and masks, and a look at the code that a GPU would run."""

import torch

import torch_tiles as tt
import torch_tiles.language as tl


@tt.jit
def add(x_ptr, y_ptr, out_ptr, count, BLOCK: tl.constexpr):
    # A launch runs this function once for each point of a grid. Each such program takes one tile of BLOCK elements.
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    # The last tile may reach past the end, so a mask turns those elements off.
    inside = at < count
    tl.store(out_ptr + at, tl.load(x_ptr + at, mask=inside) + tl.load(y_ptr + at, mask=inside), mask=inside)


device = "cuda" if torch.cuda.is_available() else "cpu"
x, y = torch.randn(10_000, device=device), torch.randn(10_000, device=device)
out = torch.empty_like(x)

# A tensor arrives as a pointer to its first element. The same kernel runs on a GPU and, as vector code, on the CPU.
add[(tt.cdiv(len(x), 1024),)](x, y, out, len(x), BLOCK=1024)
torch.testing.assert_close(out, x + y)

# Compiling for a GPU needs none.
compiled = add.compile(x, y, out, len(x), BLOCK=1024, target="sm_90")
print(f"{compiled.registers} registers, {compiled.spills} bytes spilled. The loads and stores:")
print(*(line.strip() for line in compiled.ptx.splitlines() if "ld.global" in line or "st.global" in line), sep="\n")
