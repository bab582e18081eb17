"""Tools for measuring kernels."""

from typing import TYPE_CHECKING, Any

from torch_tiles.language.missing import no_attribute
from torch_tiles.runtime.bench import do_bench, do_bench_cudagraph
from torch_tiles.testing.reports import Benchmark, Mark, perf_report

__all__ = ["Benchmark", "Mark", "do_bench", "do_bench_cudagraph", "perf_report"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        raise no_attribute(__name__, name)
