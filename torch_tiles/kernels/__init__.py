"""Ready-made ops in the tile language, with autograd. They take fp16, bf16 and fp32, and compute in fp32."""

from torch_tiles.kernels.activations import swiglu
from torch_tiles.kernels.attention_op import attention
from torch_tiles.kernels.losses import cross_entropy
from torch_tiles.kernels.matmul_op import matmul
from torch_tiles.kernels.norms import layer_norm, rms_norm
from torch_tiles.kernels.seeded_dropout import dropout
from torch_tiles.kernels.softmaxes import softmax

__all__ = ["attention", "cross_entropy", "dropout", "layer_norm", "matmul", "rms_norm", "softmax", "swiglu"]
