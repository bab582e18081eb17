"""Time a transformer whose layers are `nested_compile_region`s against the same model without them.

Each runs in a process of its own with an empty cache. A step is the median replay of a CUDA graph (wall time on a CPU).
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.timing import DEVICE, device_name, microseconds, use_side_stream
from torch_tiles.fx_lowering.backend import compile_graph

HEAD_SIZE = 64


class Layer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.before_attention, self.before_mlp = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(self.before_attention(x)).unflatten(-1, (3, -1, HEAD_SIZE)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + F.dropout(self.down(F.gelu(self.up(self.before_mlp(x)))), 0.1, self.training)


class RegionLayer(Layer):
    forward = torch.compiler.nested_compile_region(Layer.forward)


def measure(regions: bool, trains: bool, depth: int) -> tuple[float, float]:
    """Seconds for the first call, and milliseconds for a step."""
    width, batch, dtype = (768, 8, torch.bfloat16) if DEVICE == "cuda" else (128, 1, torch.float32)
    layers = nn.ModuleList((RegionLayer if regions else Layer)(width) for _ in range(depth)).to(DEVICE, dtype)
    x = torch.randn(batch, 512, width, device=DEVICE, dtype=dtype, requires_grad=trains)
    layers.train(trains).requires_grad_(trains)

    @torch.compile(backend=compile_graph, fullgraph=True)
    def model(x: Tensor) -> Tensor:
        for layer in layers:
            x = layer(x)
        return x.float().square().mean()

    def step() -> object:
        return torch.autograd.grad(model(x), [x, *layers.parameters()]) if trains else model(x)

    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCH_TILES_CACHE_DIR"] = cache
        start = time.perf_counter()
        step()
        return time.perf_counter() - start, microseconds(step) / 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=12)
    depth = parser.parse_args().layers
    print(
        f"{device_name()}, PyTorch {torch.__version__}\n\n"
        "| Run | Regions | First call, s | Step, ms |\n|---|---|---|---|"
    )
    for trains in (False, True):
        for regions in (False, True):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=use_side_stream) as worker:
                first, step = worker.submit(measure, regions, trains, depth).result()
            print(
                f"| {'training' if trains else 'inference'} | {'yes' if regions else 'no'} | {first:.1f} | {step:.2f} |"
            )


if __name__ == "__main__":
    main()
