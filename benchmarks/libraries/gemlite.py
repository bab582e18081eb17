"""GemLite's quantised linear layers, against a product with the weights that the codes stand for.

A shape is (rows, inputs, outputs).
"""

from collections.abc import Callable
from typing import Any

import torch
from gemlite import helper
from gemlite.triton_kernels import gemv_kernels
from torch import Tensor

from benchmarks.libraries.cases import Case
from benchmarks.workloads import Inputs

_INTEGER_GROUP, _MX_GROUP = 128, 32
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
if not torch.cuda.is_available():  # GemLite keeps this table for each GPU, and finds it by the device's index
    gemv_kernels.fp4_mapping = {None: _E2M1}
Layer = tuple[Any, Tensor]  # and its weights


def _integers(bits: int) -> Callable[[Inputs, int, int], Layer]:
    def layer(make: Inputs, inputs: int, outputs: int) -> Layer:
        codes = torch.randint(2**bits, (outputs, inputs), dtype=torch.uint8, device=make.device)
        scales = make.weight(codes.numel() // _INTEGER_GROUP, 1).abs() / 2**bits
        zeros = torch.full_like(scales, 2 ** (bits - 1))
        weights = (codes.view(-1, _INTEGER_GROUP) - zeros.float()) * scales
        quantizer = helper.A16Wn_HQQ_INT(make.device, make.dtype, bits)
        return quantizer.from_weights(codes, scales, zeros), weights.view_as(codes)

    return layer


def _channels(make: Inputs, inputs: int, outputs: int) -> Layer:
    codes, scales = make.weight(outputs, inputs).to(torch.float8_e4m3fn), make.weight(outputs, 1).abs()
    return helper.A16W8_FP8(make.device, make.dtype).from_weights(codes, scales=scales), codes.float() * scales


def _microscaled(make: Inputs, inputs: int, outputs: int) -> Layer:
    codes = torch.randint(16, (outputs, inputs), dtype=torch.uint8, device=make.device)
    scales = 2.0 ** torch.randint(-4, 1, (codes.numel() // _MX_GROUP, 1), device=make.device)
    weights = _E2M1.to(make.device)[codes.long()].view(-1, _MX_GROUP) * scales
    layer = helper.A16W4_MXFP(make.device, make.dtype).from_weights(codes, scales.to(torch.float8_e8m0fnu))
    return layer, weights.view_as(codes)


def _case(layer: Callable[[Inputs, int, int], Layer], kernel: str, rows: int) -> Case:
    return Case(
        lambda x, linear, weights: linear.forward_manual(x, kernel),
        lambda make, rows, inputs, outputs: (make.weight(rows, inputs), *layer(make, inputs, outputs)),
        lambda x, linear, weights: x @ weights.T,
        small=(min(rows, 20), 2048, 128),  # with fewer inputs than its splits cover, it reads past the scales
        large=(rows, 4096, 4096),
    )


CASES = {
    "int4_gemv": _case(_integers(4), "GEMV", 1),
    "int4_gemv_reverse_split": _case(_integers(4), "GEMV_REVSPLITK", 1),
    "int2_gemv_split": _case(_integers(2), "GEMV_SPLITK", 1),
    "int4_gemm_split": _case(_integers(4), "GEMM_SPLITK", 16),
    "int4_gemm": _case(_integers(4), "GEMM", 1024),
    "fp8_gemm": _case(_channels, "GEMM", 1024),
    "mxfp4_gemm_split": _case(_microscaled, "GEMM_SPLITK", 16),
    "mxfp4_gemm": _case(_microscaled, "GEMM", 1024),
}
