"""Small programs to package. `python -m tests.packaging.programs` writes a sample for a new version of the format."""

from pathlib import Path

import torch
from torch import nn
from torch.export import Dim

import torch_tiles as tt
import torch_tiles.language as tl
from torch_tiles.packaging.archive import FORMAT_VERSION

SAMPLES = Path(__file__).with_name("samples")
SLOPE = tl.constexpr(0.25)


@tt.jit
def leak(x):
    return tl.where(x > 0, x, x * SLOPE)


@tt.autotune([tt.Config({"BLOCK": 64}), tt.Config({"BLOCK": 128}, num_warps=2)], key=[])
@tt.jit
def activate(x, out, n, scale, FUNCTION: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, FUNCTION(tl.load(x + i, mask=i < n)) * scale, mask=i < n)


class Model(nn.Module):
    """A little of all that the format holds: tied weights, state, a constant, a launch, and nested arguments."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(10, 8), nn.Linear(8, 10, bias=False)
        self.head.weight = self.embedding.weight
        self.log_gain = nn.Parameter(torch.empty(8))
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("offset", torch.arange(10) / 4, persistent=False)
        with torch.no_grad():  # the same on every version of PyTorch
            self.embedding.weight.copy_(torch.arange(80).sin().view(10, 8))
            self.log_gain.copy_(torch.arange(8).cos())

    def forward(self, ids, extra, *, scale=2.0):
        self.calls += 1
        x = self.embedding(ids) * self.log_gain.exp() + extra["bias"][0]
        y = torch.empty_like(x)
        activate[lambda meta: (tt.cdiv(x.numel(), meta["BLOCK"]),)](x, y, x.numel(), scale, leak)
        return {
            "scores": (self.head(y) + self.offset).softmax(1),
            "counts": (self.calls * 1, ids.shape[1]),
            "none": None,
        }


def arguments(length, device="cpu"):
    ids = torch.arange(2 * length, device=device).view(2, length) * 7 % 10
    return ids, {"bias": [torch.linspace(-1, 1, 8, device=device)]}


def export(model, device="cpu"):
    shapes = {"ids": {1: Dim("length", max=40)}, "extra": {"bias": [None]}, "scale": None}
    return torch.export.export(model, arguments(6, device), {"scale": 2.0}, dynamic_shapes=shapes)


if __name__ == "__main__":
    with (SAMPLES / f"format_{FORMAT_VERSION}.tiles").open("xb") as file:  # a sample is never written twice
        tt.package(export(Model()), file.name)
