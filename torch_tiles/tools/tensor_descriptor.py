"""A tensor descriptor that the host makes, and passes to a kernel as an argument."""

from torch_tiles.runtime.descriptors import TensorDescriptor as TensorDescriptor
