"""`tt.explain`."""

from torch_tiles.fx_lowering.inspection.report import explain

__all__ = ["explain"]
