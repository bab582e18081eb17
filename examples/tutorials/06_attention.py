"""Causal attention that never stores its scores: one dot feeds the next, with a running softmax between them."""

import torch

import torch_tiles as tt
import torch_tiles.language as tl
from torch_tiles import kernels


@tt.jit
def attend(q_ptr, k_ptr, v_ptr, out_ptr, length, scale, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    first, steps = tl.program_id(0) * BLOCK, tl.arange(0, BLOCK)
    tile = tl.program_id(1) * length * SIZE + steps[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    queries = first + steps
    q = tl.load(q_ptr + first * SIZE + tile, mask=queries[:, None] < length)
    # For each query: its highest score so far, the sum of exp(score - peak), and the values weighted by those.
    peak, mass = tl.full([BLOCK], float("-inf"), tl.float32), tl.zeros([BLOCK], tl.float32)
    total = tl.zeros([BLOCK, SIZE], tl.float32)
    for start in range(0, first + BLOCK, BLOCK):
        keys = start + steps
        k = tl.load(k_ptr + start * SIZE + tile, mask=keys[:, None] < length)
        v = tl.load(v_ptr + start * SIZE + tile, mask=keys[:, None] < length)
        scores = tl.where(keys[None, :] <= queries[:, None], tl.dot(q, tl.trans(k)) * scale, float("-inf"))
        # A row of scores lies in four neighbouring lanes, so these reductions take two shuffles each.
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        peak, mass = higher, mass * decay + tl.sum(weights, 1)
        total = tl.dot(weights.to(v.dtype), v, total * decay[:, None])  # the weights never leave their registers
    tl.store(out_ptr + first * SIZE + tile, total / mass[:, None], mask=queries[:, None] < length)


device = "cuda" if torch.cuda.is_available() else "cpu"
heads, length, size = 3, 200, 64
q, k, v = torch.randn(3, 1, heads, length, size, device=device).half()
out = torch.empty_like(q)
attend[(tt.cdiv(length, 64), heads)](q, k, v, out, length, size**-0.5, SIZE=size, BLOCK=64)
expected = torch.nn.functional.scaled_dot_product_attention(q.double(), k.double(), v.double(), is_causal=True).half()
torch.testing.assert_close(out, expected, rtol=2e-3, atol=2e-3)

# The ready-made op masks only the tiles on the diagonal, takes grouped heads and any strides, and has a backward pass.
torch.testing.assert_close(kernels.attention(q, k, v, causal=True), expected, rtol=2e-3, atol=2e-3)
print(f"The largest error is {(out - expected).abs().max():.1e}")
