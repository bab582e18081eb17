"""What the language offers beyond its portable core."""

from torch_tiles.language.extra import cuda, libdevice

__all__ = ["cuda", "libdevice"]
