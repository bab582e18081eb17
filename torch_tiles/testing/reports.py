"""`perf_report`: measures a function over a range of sizes, and shows the results as a table and a plot."""

from __future__ import annotations

import csv
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass
class Benchmark:
    """A row for each of `x_vals`, and a column (a line of the plot) for each value of the argument `line_arg`."""

    x_names: Sequence[str]
    x_vals: Sequence[Any]  # each is one value for all of x_names, or a tuple with one for each
    line_arg: str
    line_vals: Sequence[Any]
    line_names: Sequence[str]
    plot_name: str
    args: Mapping[str, Any]
    xlabel: str = ""
    ylabel: str = ""
    x_log: bool = False
    y_log: bool = False
    styles: Sequence[tuple[str, str]] | None = None  # a colour and a line style for each line


class _Results:
    """A function's result is a number, or a number with its low and high bounds."""

    def __init__(self, benchmark: Benchmark, fn: Callable[..., Any], keywords: Mapping[str, Any]) -> None:
        self.benchmark, names = benchmark, benchmark.x_names
        self.points = [tuple(x) if isinstance(x, tuple | list) else (x,) * len(names) for x in benchmark.x_vals]
        self.rows = []
        for point in self.points:
            if len(point) != len(names):
                raise ValueError(f"x_vals holds {point}, but x_names has {len(names)} names")
            arguments = {**dict(zip(names, point, strict=True)), **benchmark.args, **keywords}
            results = [fn(**arguments, **{benchmark.line_arg: line}) for line in benchmark.line_vals]
            self.rows.append([result if isinstance(result, Sequence) else (result,) * 3 for result in results])
        unit = f" ({benchmark.ylabel})" if benchmark.ylabel else ""
        self.header = [*names, *(name + unit for name in benchmark.line_names)]
        self.table = [[*x, *(result[0] for result in row)] for x, row in zip(self.points, self.rows, strict=True)]

    def add_difference(self) -> None:
        self.header.append("Diff")
        for row in self.table:
            row.append(row[-1] - row[-2])

    def cells(self, precision: int) -> list[list[str]]:
        def text(value: Any) -> str:
            is_fraction = isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral)
            return f"{value:.{precision}f}" if is_fraction else str(value)

        return [self.header, *([text(value) for value in row] for row in self.table)]

    def show_table(self, precision: int) -> None:
        cells = self.cells(precision)
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        print(f"{self.benchmark.plot_name}:")
        for row in cells:
            print("  ".join(map(str.rjust, row, widths)))

    def plot(self, show: bool, file: Path | None) -> None:
        from matplotlib import pyplot

        benchmark, x = self.benchmark, [point[0] for point in self.points]
        figure, axes = pyplot.subplots()
        for line, name in enumerate(benchmark.line_names):
            middle, low, high = zip(*(row[line] for row in self.rows), strict=True)
            colour, style = benchmark.styles[line] if benchmark.styles else (None, None)
            (drawn,) = axes.plot(x, middle, label=name, color=colour, linestyle=style)
            axes.fill_between(x, low, high, color=drawn.get_color(), alpha=0.2, linewidth=0)
        axes.set(xlabel=benchmark.xlabel or benchmark.x_names[0], ylabel=benchmark.ylabel)
        axes.set(xscale="log" if benchmark.x_log else "linear", yscale="log" if benchmark.y_log else "linear")
        axes.legend()
        if file:
            figure.savefig(file)
        if show:
            pyplot.show()
        pyplot.close(figure)

    def save(self, folder: Path, precision: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        with open(folder / f"{self.benchmark.plot_name}.csv", "w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(self.cells(precision))

    def data_frame(self) -> Any:
        import pandas

        return pandas.DataFrame(self.table, columns=self.header)


@dataclass
class Mark:
    fn: Callable[..., Any]
    benchmarks: Benchmark | Sequence[Benchmark]

    def run(
        self,
        show_plots: bool = False,
        print_data: bool = False,
        save_path: str | Path = "",
        return_df: bool = False,
        diff_col: bool = False,
        save_precision: int = 6,
        **keywords: Any,
    ) -> Any:
        """`save_path` gets a CSV file and a plot for each benchmark. Plots need matplotlib, and `return_df` pandas."""
        frames = []
        for benchmark in [self.benchmarks] if isinstance(self.benchmarks, Benchmark) else self.benchmarks:
            results = _Results(benchmark, self.fn, keywords)
            if diff_col and len(benchmark.line_vals) == 2:
                results.add_difference()
            if print_data:
                results.show_table(save_precision)
            if save_path:
                results.save(Path(save_path), save_precision)
            if benchmark.plot_name and (show_plots or save_path):
                results.plot(show_plots, Path(save_path, f"{benchmark.plot_name}.png") if save_path else None)
            frames.append(results.data_frame() if return_df else None)
        if not return_df:
            return None
        return frames[0] if isinstance(self.benchmarks, Benchmark) else frames


def perf_report(benchmarks: Benchmark | Sequence[Benchmark]) -> Callable[[Callable[..., Any]], Mark]:
    """Decorate a function that measures one case; `.run()` then measures them all."""
    return lambda fn: Mark(fn, benchmarks)
