"""Look for cliffs: time softmax, layer norm and sums over widths from 16 to 262,144, against the memory floor.

Every input holds 256 MB or more (8 MB on a CPU).
"""

import argparse
import itertools
import json
import sys
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.timing import DEVICE
from benchmarks.turns import Row, compare, run_all

WIDTHS = (16, 33, 64, 200, 768, 1001, 2048, 5120, 8191, 16384, 32768, 50257, 65536, 131072, 262144)
DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
INPUT_BYTES = 256_000_000 if DEVICE == "cuda" else 8_000_000


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias)


# name: (function, the number of vectors it takes besides x, whether gradients are timed too)
PROGRAMS: dict[str, tuple[Callable[..., Tensor], int, bool]] = {
    "softmax": (lambda x: x.softmax(-1), 0, False),
    "layer_norm": (layer_norm, 2, False),
    "layer_norm_train": (layer_norm, 2, True),
    "row_sum": (lambda x: x.sum(1), 0, False),
    "column_sum": (lambda x: x.sum(0), 0, False),
}


def measure(program: str, dtype: str, width: int, backends: list[str]) -> Row:
    function, vectors, trains = PROGRAMS[program]
    rows = -(-INPUT_BYTES // (width * DTYPES[dtype].itemsize))
    shapes = [(rows, width), *[(width,)] * vectors]
    inputs = tuple(torch.empty(shape, dtype=DTYPES[dtype], device=DEVICE, requires_grad=trains) for shape in shapes)
    return compare(function, inputs, backends)


def plot(rows: list[Row], backends: list[str], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    programs = list(dict.fromkeys(row["program"] for row in rows))
    figure = Figure(figsize=(3.2 * len(programs), 3.4), layout="constrained")
    for panel, program in zip(figure.subplots(1, len(programs), sharey=True, squeeze=False)[0], programs, strict=True):
        for (color, backend), (dashes, dtype) in itertools.product(
            enumerate(backends), zip(("-", "--"), DTYPES, strict=True)
        ):
            points = [
                (r["width"], 100 * r["share"][backend]) for r in rows if (r["program"], r["dtype"]) == (program, dtype)
            ]
            panel.semilogx(*zip(*points, strict=True), f"C{color}.{dashes}", label=f"{backend}, {dtype}")
        panel.set(title=program, xlabel="width", ylim=(0, 110))
    figure.axes[0].set_ylabel("% of the memory floor's speed")
    figure.axes[0].legend(fontsize="small")
    figure.suptitle(title)
    figure.savefig(path, dpi=90)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backends", nargs="+", choices=["inductor", "tiles"], default=["inductor", "tiles"])
    parser.add_argument("--programs", nargs="+", choices=PROGRAMS, default=list(PROGRAMS))
    parser.add_argument("--widths", nargs="+", type=int, default=WIDTHS)
    parser.add_argument("--jobs", type=int, default=8 if DEVICE == "cuda" else 1)
    parser.add_argument("--output", type=Path, default=Path("benchmark-results"), help="for sweep.json and .png")
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    cases = itertools.product(args.programs, DTYPES, args.widths)
    title, measured, failed = run_all(measure, cases, args.backends, args.jobs)
    rows = [dict(zip(("program", "dtype", "width"), case, strict=True)) | row for case, row in measured.items()]
    (args.output / "sweep.json").write_text(json.dumps({"title": title, "rows": rows}, indent=1))
    plot(rows, args.backends, title, args.output / "sweep.png")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
