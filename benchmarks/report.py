"""The progress lines, table and plot of `benchmarks.kernels`."""

import statistics
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

Row = dict[str, Any]


def share(row: Row, backend: str) -> float:
    """Speed as a share of the memory floor's."""
    return row["floor_us"] / row["backends"][backend]["us"]


def _cell(row: Row, backend: str) -> str:
    if backend not in row["backends"]:
        return "failed"
    result = row["backends"][backend]
    launches = "" if result["launches"] is None else f", {result['launches']} launched"
    return f"{share(row, backend):.0%} ({result['us']:.0f} µs{launches}, error {max(result['errors']):.0e})"


def progress_line(name: str, row: Row) -> str:
    cells = " | ".join(f"{backend} {_cell(row, backend)}" for backend in row["backends"])
    return "\n".join([f"{name:27} {cells}", *(f"  FAILED {failure}" for failure in row["failures"])])


def table(rows: dict[str, Row], backends: list[str]) -> str:
    lines = [["Workload", "Floor, µs", *backends], ["---"] * (2 + len(backends))]
    for name, row in rows.items():
        floor = f"{row['floor_us']:.0f}" if "floor_us" in row else ""
        lines.append([f"{name} (failed)" if row["failures"] else name, floor, *(_cell(row, b) for b in backends)])
    # Means compare only over the same rows.
    if whole := [row for row in rows.values() if not row["failures"]]:
        means = [statistics.geometric_mean(share(row, b) for row in whole) for b in backends]
        first_calls = [statistics.median(row["backends"][b]["first_call_s"] for row in whole) for b in backends]
        lines.append([f"**Geometric mean of {len(whole)}**", "", *(f"**{mean:.1%}**" for mean in means)])
        lines.append(["Median first call", "", *(f"{seconds:.2f} s" for seconds in first_calls)])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def plot(rows: dict[str, Row], backends: list[str], title: str, path: Path) -> None:
    figure = Figure(figsize=(9, 1.5 + 0.15 * len(rows) * (len(backends) + 1)), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(backends)
    for i, backend in enumerate(backends):
        shares = [100 * share(row, backend) if backend in row["backends"] else 0 for row in rows.values()]
        axes.barh([y - 0.4 + (i + 0.5) * height for y in range(len(rows))], shares, height, label=backend)
    axes.axvline(100, color="black", linewidth=0.8)
    axes.set_yticks(range(len(rows)), list(rows))
    axes.set(xlabel="Speed, % of the memory floor's", title=title, ylim=(len(rows) - 0.5, -0.5))
    figure.legend(loc="outside lower center", ncols=len(backends))
    figure.savefig(path, dpi=130)
