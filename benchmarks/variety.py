"""Time many other programs, and other spellings of the usual ones, against the memory floor.

The floor counts each input and result once, so a program that must read its input twice cannot reach it.
"""

import argparse
import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from benchmarks.timing import DEVICE
from benchmarks.turns import Row, compare, run_all


class Input(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.bfloat16
    layout: torch.memory_format = torch.contiguous_format


class Program(NamedTuple):
    function: Callable[..., Any]
    inputs: list[Input | tuple[int, ...]]  # a bare shape is bf16
    trains: bool = False
    bound: int = 2  # of its integers


def fp32(*shape: int) -> Input:
    return Input(shape, torch.float32)


def int64(*shape: int) -> Input:
    return Input(shape, torch.int64)


def flags(*shape: int) -> Input:
    return Input(shape, torch.bool)


def nhwc(*shape: int) -> Input:
    return Input(shape, layout=torch.channels_last)


def spelt_softmax(x):
    powers = (x - x.max(-1, keepdim=True).values).exp()
    return powers / powers.sum(-1, keepdim=True)


def spelt_layer_norm(x, weight, bias, dim=-1):
    mean = x.mean(dim, keepdim=True)
    return (x - mean) / torch.sqrt((x - mean).pow(2).mean(dim, keepdim=True) + 1e-5) * weight + bias


def modulated_layer_norm(x, scale, shift):
    return F.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift


def spelt_rms_norm(x, weight):
    wide = x.float() if x.itemsize < 4 else x
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def spelt_cross_entropy(x, labels):
    return (x.logsumexp(-1) - x.gather(-1, labels[:, None])[:, 0]).mean()


def interleaved_rope(x, cos, sin):
    even, odd = x[..., ::2], x[..., 1::2]
    return torch.stack((even * cos - odd * sin, even * sin + odd * cos), -1).flatten(-2)


def causal_softmax(x):
    future = torch.ones(x.shape[-2:], dtype=torch.bool, device=x.device).triu(1)
    return (x * 0.125).masked_fill(future, -torch.inf).softmax(-1)


def gated(x):
    gate, value = x.chunk(2, -1)
    return F.silu(gate) * value


def row_scaled(x):
    scale = x.abs().amax(-1, keepdim=True) / 127
    return x / scale, scale


def divergence(x, y):
    return F.kl_div(x.log_softmax(-1), y.softmax(-1), reduction="batchmean")


def batch_norm(x, weight, bias):
    return F.batch_norm(x, None, None, weight, bias, True).relu()


def group_norm(x, weight, bias):
    return F.silu(F.group_norm(x, 32, weight, bias))


def shifted_windows(x):
    return x.roll((-3, -3), (1, 2)).view(-1, 8, 7, 8, 7, 128).transpose(2, 3).reshape(-1, 49, 128)


def unpacked(weights, scales):
    halves = torch.stack((weights & 15, weights >> 4), -1).flatten(1)
    return (halves.to(scales.dtype) - 8).unflatten(1, (-1, 128)) * scales


def rope(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


_ROWS, _IMAGES, _LOGITS = (32768, 4096), (64, 320, 64, 64), (4096, 32000)
PROGRAMS = {
    "spelt_softmax": Program(spelt_softmax, [_ROWS]),
    "spelt_softmax_wide": Program(spelt_softmax, [(1024, 131072)]),
    "softmax_train": Program(lambda x: x.softmax(-1), [_ROWS], True),
    "log_softmax_train": Program(lambda x: x.log_softmax(-1), [_LOGITS], True),
    "causal_softmax_train": Program(causal_softmax, [(8, 16, 1024, 1024)], True),
    "softmax_197": Program(lambda x: x.softmax(-1), [(256, 12, 197, 197)]),
    "softmax_middle": Program(lambda x: x.softmax(1), [(64, 512, 4096)]),
    "softmax_classes": Program(lambda x: x.softmax(1), [(24, 21, 512, 512)]),
    "softmax_columns": Program(lambda x: x.softmax(0), [(16384, 8192)]),
    "softmax_few_rows": Program(lambda x: x.softmax(-1), [fp32(8, 4_000_000)]),
    "logsumexp": Program(lambda x: x.logsumexp(-1), [_LOGITS]),
    "spelt_cross_entropy_train": Program(spelt_cross_entropy, [_LOGITS, int64(4096)], True, 32000),
    "smoothed_cross_entropy_train": Program(
        lambda x, y: F.cross_entropy(x, y, label_smoothing=0.1), [_LOGITS, int64(4096)], True, 32000
    ),
    "pixel_cross_entropy_train": Program(F.cross_entropy, [fp32(12, 21, 512, 512), int64(12, 512, 512)], True, 21),
    "divergence": Program(divergence, [_LOGITS, _LOGITS]),
    "binary_cross_entropy_train": Program(F.binary_cross_entropy_with_logits, [_ROWS, _ROWS], True),
    "spelt_layer_norm_train": Program(spelt_layer_norm, [(65536, 2048), (2048,), (2048,)], True),
    "layer_norm_channels": Program(
        lambda x, w, b: spelt_layer_norm(x, w, b, 1), [(128, 192, 56, 56), (192, 1, 1), (192, 1, 1)]
    ),
    "modulated_layer_norm_train": Program(modulated_layer_norm, [(128, 1024, 1152), *[(128, 1, 1152)] * 2], True),
    "rms_norm_train_128": Program(spelt_rms_norm, [(1 << 20, 128), (128,)], True),
    "rms_norm_train_16384": Program(spelt_rms_norm, [(8192, 16384), (16384,)], True),
    "add_rms_norm": Program(lambda x, y, w: (spelt_rms_norm(x + y, w), x + y), [(16384, 7168), (16384, 7168), (7168,)]),
    "normalize_train": Program(lambda x: F.normalize(x, dim=-1), [(131072, 1024)], True),
    "cosine_similarity": Program(F.cosine_similarity, [(131072, 768), (131072, 768)]),
    "row_scaled": Program(row_scaled, [_ROWS]),
    "block_scaled": Program(lambda x: row_scaled(x.unflatten(1, (-1, 32))), [_ROWS]),
    "batch_norm_train": Program(batch_norm, [(128, 256, 56, 56), (256,), (256,)], True),
    "batch_norm_7x7": Program(batch_norm, [(1024, 2048, 7, 7), (2048,), (2048,)]),
    "group_norm_nhwc": Program(group_norm, [nhwc(*_IMAGES), (320,), (320,)]),
    "group_norm_train": Program(group_norm, [_IMAGES, (320,), (320,)], True),
    "instance_norm_train": Program(F.instance_norm, [_IMAGES], True),
    "centred": Program(lambda x: x - x.mean(), [_ROWS]),
    "standardised_columns": Program(lambda x: (x - x.mean(0)) / x.std(0), [fp32(262144, 256)]),
    "variance": Program(lambda x: x.var(-1), [(8192, 16384)]),
    "mean_7x7": Program(lambda x: x.mean((2, 3)), [(1024, 2048, 7, 7)]),
    "mean_nhwc": Program(lambda x: x.mean((2, 3)), [nhwc(*_IMAGES)]),
    "sum_middle": Program(lambda x: x.sum(1), [(512, 512, 512)]),
    "sum_outer_and_inner": Program(lambda x: x.sum((0, 2)), [(512, 512, 512)]),
    "sum_of_three": Program(lambda x: x.sum(1), [fp32(20_000_000, 3)]),
    "weighted_experts": Program(lambda x, w: (x * w).sum(1), [(8192, 8, 2048), (8192, 8, 1)]),
    "masked_mean": Program(lambda x, m: (x * m).sum(1) / m.sum(1), [(256, 512, 1024), flags(256, 512, 1)]),
    "argmax_columns": Program(lambda x: x.argmax(0), [_ROWS]),
    "extremes": Program(torch.aminmax, [_ROWS]),
    "cumsum_one_row": Program(lambda x: x.cumsum(0), [fp32(64_000_000)]),
    "cumsum_flags": Program(lambda x: x.cumsum(0), [flags(50_000_000)]),
    "cumsum_few_rows": Program(lambda x: x.cumsum(1), [fp32(64, 1_000_001)]),
    "cumsum_columns": Program(lambda x: x.cumsum(0), [(8192, 16384)]),
    "cumsum_middle": Program(lambda x: x.cumsum(1), [fp32(16, 4096, 1024)]),
    "cumsum_short": Program(lambda x: x.cumsum(1), [fp32(1 << 20, 64)]),
    "gated_train": Program(gated, [(8192, 22016)], True),
    "bias_gelu_train": Program(lambda x, b: F.gelu(x + b), [(16384, 8192), (8192,)], True),
    "bias_gelu_odd": Program(lambda x, b: F.gelu(x + b, approximate="tanh"), [(32768, 4099), (4099,)]),
    "soft_cap_train": Program(lambda x: (x / 30).tanh() * 30, [_ROWS], True),
    "mish": Program(F.mish, [_ROWS]),
    "sines": Program(lambda x: x.sin() * x.cos(), [fp32(16384, 4096)]),
    "outer_difference": Program(lambda x, y: (x - y).abs(), [(16384, 1), (8192,)]),
    "channel_scale_train": Program(lambda x, s: x * s.sigmoid(), [_IMAGES, (64, 320, 1, 1)], True),
    "interleaved_rope_train": Program(interleaved_rope, [(16, 32, 2048, 128), (2048, 64), (2048, 64)], True),
    "interleaved_gate_train": Program(lambda x: F.silu(x[:, ::2]) * x[:, 1::2], [(32768, 5760)], True),
    "rope_80": Program(rope, [(16, 2048, 32, 80), *[(2048, 1, 80)] * 2]),
    "unpack_int4": Program(unpacked, [Input((14336, 4096), torch.uint8), (14336, 64, 1)], False, 256),
    "widen": Program(torch.mul, [_ROWS, fp32(4096)]),
    "stack_3": Program(lambda x, y: torch.stack((x, y, x * y), -1), [fp32(20_000_000)] * 2),
    "stack_4": Program(lambda x, y: torch.stack((x, y, x * y, x + y), -1), [(32_000_000,)] * 2),
    "stack_9": Program(lambda x, y: torch.stack([x * k + y for k in range(9)], -1), [fp32(8_000_000)] * 2),
    "sum_of_seven": Program(lambda x: x.sum(1), [(16_000_000, 7)]),
    "to_nhwc": Program(lambda x: x.contiguous(memory_format=torch.channels_last), [(128, 256, 56, 56)]),
    "rgb_to_nhwc": Program(lambda x: x.permute(0, 2, 3, 1).contiguous(), [(512, 3, 224, 224)]),
    "merge_heads": Program(lambda x: x.transpose(1, 2).contiguous(), [(32, 2048, 32, 64)]),
    "transpose_odd": Program(lambda x: x.T.contiguous(), [(10001, 12003)]),
    "shifted_windows": Program(shifted_windows, [(256, 56, 56, 128)]),
    "pixel_shuffle": Program(lambda x: F.pixel_shuffle(x, 2), [_IMAGES]),
    "cat_channels": Program(lambda x, y: torch.cat((x, y.relu()), 1), [nhwc(*_IMAGES), nhwc(64, 96, 64, 64)]),
    "pad": Program(lambda x: F.pad(x, (1, 1, 1, 1)), [_IMAGES]),
    "flip": Program(lambda x: x.flip(-1), [_ROWS]),
    "difference": Program(lambda x: x.diff(), [fp32(16384, 4096)]),
    "embedding_norm": Program(
        lambda table, ids: F.layer_norm(F.embedding(ids, table), (1024,)), [(32000, 1024), int64(131072)], False, 32000
    ),
    "max_pool_train": Program(lambda x: F.max_pool2d(x, 3, 2, 1), [nhwc(128, 64, 112, 112)], True),
    "average_pool_train": Program(lambda x: F.avg_pool2d(x, 2), [_IMAGES], True),
    "nearest_upsample_train": Program(lambda x: F.interpolate(x, scale_factor=2), [(16, 320, 64, 64)], True),
    "bilinear_upsample": Program(lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), [(16, 320, 64, 64)]),
}


def inputs_of(program: Program, device: str) -> tuple[torch.Tensor, ...]:
    specified = [each if isinstance(each, Input) else Input(each) for each in program.inputs]
    tensors = [torch.empty(x.shape, dtype=x.dtype, device=device, memory_format=x.layout) for x in specified]
    return tuple(x.requires_grad_(program.trains and x.is_floating_point()) for x in tensors)


def measure(name: str, backends: list[str]) -> Row:
    program = PROGRAMS[name]
    return compare(program.function, inputs_of(program, DEVICE), backends, program.bound)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backends", nargs="+", choices=["eager", "inductor", "tiles"], default=["inductor", "tiles"])
    parser.add_argument("--only", default="", help="a regular expression for the names of programs")
    parser.add_argument("--jobs", type=int, default=8 if DEVICE == "cuda" else 1)
    args = parser.parse_args()
    cases = [(name,) for name in PROGRAMS if re.search(args.only, name)]
    _, _, failed = run_all(measure, cases, args.backends, args.jobs)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
