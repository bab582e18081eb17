"""Compile a transformer block, print a generated kernel, check the result against eager, and time both."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_tiles as tt


class Block(nn.Module):
    """A Llama-style block: RMS norm, attention with rotary positions, and a SwiGLU feed-forward layer."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.gate_and_up, self.down = nn.Linear(width, 6 * width, bias=False), nn.Linear(3 * width, width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(rotate(q, cos, sin), rotate(k, cos, sin), v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        gate, up = self.gate_and_up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), -1)


@torch.no_grad()
def main() -> None:
    on_gpu = torch.cuda.is_available()
    device, dtype = ("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)
    batch, length, width, heads = (32, 1024, 1024, 16) if on_gpu else (32, 128, 128, 4)
    torch.manual_seed(0)
    block = Block(width, heads).to(device, dtype)
    angles = torch.outer(torch.arange(length), torch.logspace(0, -4, width // heads // 2))
    inputs = [x.to(device, dtype) for x in (torch.randn(batch, length, width), angles.cos(), angles.sin())]

    kernels = tt.explain(block, *inputs).kernels
    print(f"The block needs {len(kernels)} generated kernels. The first:\n\n{kernels[0].source}\n")

    compiled = torch.compile(block, backend="tiles")
    expected, result = block(*inputs).float(), compiled(*inputs).float()
    error = ((result - expected).norm() / expected.norm()).item()
    if not error <= 4 * torch.finfo(dtype).eps:
        raise SystemExit(f"The compiled block differs from eager: relative error {error:.1e}")
    print(f"It matches eager on {device}, in {dtype}: relative error {error:.1e}")

    eager_ms = tt.testing.do_bench(lambda: block(*inputs), rep=500, return_mode="median")
    tiles_ms = tt.testing.do_bench(lambda: compiled(*inputs), rep=500, return_mode="median")
    print(f"eager {eager_ms:.2f} ms, tiles {tiles_ms:.2f} ms ({eager_ms / tiles_ms:.2f}x)")


if __name__ == "__main__":
    main()
