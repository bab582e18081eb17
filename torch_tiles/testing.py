"""Tools for measuring kernels."""

from typing import TYPE_CHECKING, Any

from torch_tiles.language.missing import no_attribute
from torch_tiles.runtime.bench import do_bench

__all__ = ["do_bench"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        raise no_attribute(__name__, name)
