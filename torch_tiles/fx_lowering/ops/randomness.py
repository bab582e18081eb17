"""Random ops as a seed and a pure function of it, Philox, which kernels compute.

PyTorch's generator draws all the seeds of a graph in one call, so `torch.manual_seed` governs them and a CUDA graph
advances them. A checkpointed region keeps its seeds, and so draws the same numbers again in the backward pass.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_tiles.fx_lowering.loops.expr import Expr, binary, call, position
from torch_tiles.fx_lowering.loops.index import Index, coordinates, strided
from torch_tiles.fx_lowering.loops.sizes import Shape, as_shape, contiguous_strides
from torch_tiles.fx_lowering.lowering.context import Context
from torch_tiles.fx_lowering.lowering.registry import aten, lowers
from torch_tiles.fx_lowering.lowering.values import Lazy, place
from torch_tiles.fx_lowering.ops.checks import as_probabilities, require

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# Cheaper kinds of 16 bits and of uniform fp32, for dropout inside attention, where Philox would take most of the time.
HASHED = {"short": "hashed_short", "uniform": "hashed_uniform"}


def _laid_out(seed: Tensor, kind: str, size: Sequence[int], order: list[int], dtype: torch.dtype) -> Tensor:
    return torch.empty_permuted(size, order, dtype=dtype, device=seed.device)


def _drawn_by_pytorch(seed: Tensor, kind: str, size: Sequence[int], order: list[int], dtype: torch.dtype) -> Tensor:
    """For the body of a higher-order op that PyTorch runs. The numbers follow the seed, but are not Philox's."""
    generator, result = torch.Generator(seed.device).manual_seed(int(seed)), _laid_out(seed, kind, size, order, dtype)
    if kind in ("bits", "short"):
        return result.random_(2**16 if kind == "short" else 2**63 - 1, generator=generator)
    return (result.normal_ if kind == "normal" else result.uniform_)(generator=generator)


_library = torch.library.Library("torch_tiles", "FRAGMENT")
_library.define("seed(Device device) -> Tensor", tags=[torch.Tag.nondeterministic_seeded])
_library.define("philox(Tensor seed, str kind, SymInt[] size, int[] order, ScalarType dtype) -> Tensor")
_library.impl("seed", lambda device: torch.randint(2**63 - 1, (), device=device), "CompositeExplicitAutograd")
_library.impl("philox", _drawn_by_pytorch, "CompositeExplicitAutograd")
torch.library.register_fake(
    "torch_tiles::seed", lambda device: torch.empty((), dtype=torch.int64, device=device), lib=_library
)
torch.library.register_fake("torch_tiles::philox", _laid_out, lib=_library)
_ops = torch.ops.torch_tiles


@lowers(_ops.seed)
def _seed(cx: Context, device: torch.device) -> Lazy:
    return cx.next_seed()


@lowers(_ops.philox)
def _philox(cx: Context, seed: Lazy, kind: str, *_: Any) -> Expr:
    if kind in HASHED.values():
        word = hashed_word(seed.expr, coordinates(cx.shape), cx.shape)
        high = binary("shr", word, 32 - (digits := 16 if kind == HASHED["short"] else 24)) & 2**digits - 1
        return high if kind == HASHED["short"] else high.to(torch.float32) * 2.0**-digits
    # Counting in memory order lets the neighbours that a thread holds share one round of Philox.
    counter = place(strided(coordinates(cx.shape), as_shape(cx.result.stride())))
    if kind == "bits":
        return call("blocks.random_long", seed.expr, counter) & 2**63 - 1
    if kind == "short":
        return call("blocks.random_short", seed.expr, counter, dtype=torch.int32)
    if kind == "normal" and cx.dtype != torch.float64:
        return call("blocks.random_normal", seed.expr, counter, dtype=torch.float32)
    # No more bits than the type holds, so that rounding never reaches 1.
    digits = 1 - round(math.log2(torch.finfo(cx.dtype).eps))
    if cx.dtype == torch.float64:
        return (call("blocks.random_long", seed.expr, counter) & 2**digits - 1).to(cx.dtype) * 2.0**-digits
    word = call("blocks.random_word", seed.expr, counter, dtype=torch.int32)
    return binary("and", word, 2**digits - 1).to(torch.float32) * 2.0**-digits


def hashed_word(seed: Expr, index: Sequence[Index], shape: Shape) -> Expr:
    """For an element of a batch of matrices. Its high bits are the better mixed."""
    *outer, row, column = Index(), Index(), *index
    matrix = strided(outer[2:], contiguous_strides(shape[:-2]))
    places = (position(each, torch.int32) for each in (matrix, row, column))
    return call("blocks.hashed_word", seed, *places, dtype=torch.int32)


def _draw(kind: str, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """In `dtype`, or else in the type that `like` computes in."""
    dtype = dtype or (torch.float64 if like.dtype == torch.float64 else torch.float32)
    if kind == "normal" and dtype == torch.float64:
        return math.sqrt(2) * torch.erfinv(_draw("uniform", like) * 2 + (2.0**-53 - 1))
    return _ops.philox(_ops.seed(like.device), kind, like.shape, like.dim_order(), dtype)


def _dropout(x: Tensor, p: float, train: bool | None) -> Any:
    if train is False:
        return NotImplemented
    if x.dtype.itemsize == 2 and isinstance(p, float) and p > 2**-7:
        # Philox would otherwise take longer than memory. The error in p is far below what these types resolve.
        kept = _draw("short", x, torch.int32) >= round(p * 2**16)
    else:
        kept = _draw("uniform", x) >= p
    return x * kept * (0.0 if p == 1 else 1 / (1 - p)), kept


def _bernoulli(like: Tensor, p: Tensor | float | None = None) -> Tensor:
    chance = like if p is None else p
    chance = as_probabilities(chance, "bernoulli's p") if isinstance(chance, Tensor) else chance
    return (_draw("uniform", like) < chance).to(like.dtype)


def _uniform(like: Tensor, low: float = 0.0, high: float = 1.0) -> Tensor:
    if (low, high) == (0, 1):
        return _draw("uniform", like, like.dtype)
    drawn = (_draw("uniform", like) * (high - low) + low).to(like.dtype)
    return drawn.masked_fill(drawn >= high, low)


def _normal(like: Tensor, mean: Tensor | float = 0.0, std: Tensor | float = 1.0) -> Tensor:
    return (_draw("normal", like) * std + mean).to(like.dtype)


def _normal_around(mean: Any, std: Any = 1.0) -> Tensor:
    if isinstance(std, Tensor):
        std = require(std, std >= 0, "normal expects all elements of std >= 0")
    return _normal(torch.empty_like(mean + std, memory_format=torch.contiguous_format), mean, std)


def _integers(like: Tensor, *bounds: int) -> Tensor:
    low, high = (0, *bounds)[-2:]
    if isinstance(high - low, int) and not 0 < high - low < 2**48:
        return NotImplemented  # a remainder would be biased
    return (_draw("bits", like, torch.int64) % (high - low) + low).to(like.dtype)


def _exponential(like: Tensor, rate: float = 1.0) -> Tensor:
    """Never zero, since samplers divide by it."""
    drawn = torch.log1p(-_draw("uniform", like)) * (-1 / rate)
    return drawn.clamp_min(max(torch.finfo(like.dtype).tiny, 2.0**-64)).to(like.dtype)


def _cauchy(like: Tensor, median: float = 0.0, sigma: float = 1.0) -> Tensor:
    return (torch.tan((_draw("uniform", like) - 0.5) * math.pi) * sigma + median).to(like.dtype)


def _geometric(like: Tensor, p: float) -> Tensor:
    return ((torch.log1p(-_draw("uniform", like)) / math.log1p(-p)).floor() + 1).to(like.dtype)


def _log_normal(like: Tensor, mean: float = 1.0, std: float = 2.0) -> Tensor:
    return (_draw("normal", like) * std + mean).exp().to(like.dtype)


def _random_slopes(x: Tensor, noise: Tensor, low: float = 1 / 8, high: float = 1 / 3, training: bool = False) -> Any:
    if not training:
        return aten.leaky_relu(x, (low + high) / 2), noise.clone()
    slopes = torch.where(x <= 0, _uniform(x, low, high), 1)
    return x * slopes, slopes


def _fits(like: Tensor, low: float, high: float) -> bool:
    if like.dtype == torch.bool:
        return 0 <= low <= high <= 1
    limits = torch.finfo(like.dtype) if like.is_floating_point() else torch.iinfo(like.dtype)
    return limits.min <= low <= high <= limits.max


def _spread_is_valid(std: Tensor | float) -> bool:
    return isinstance(std, Tensor) or std >= 0


# The numbers that eager accepts. With any others the op is left to PyTorch, which then raises its own error.
_ACCEPTS: dict[Callable[..., Any], Callable[..., bool]] = {
    _dropout: lambda x, p, train: 0 <= p <= 1,
    _bernoulli: lambda like, p=0: isinstance(p, Tensor) or 0 <= p <= 1,
    _uniform: lambda like, low=0, high=1: _fits(like, low, high) and _fits(like, 0, high - low),
    _normal: lambda like, mean=0, std=1: _spread_is_valid(std),
    _normal_around: lambda mean, std=1: _spread_is_valid(std),
    _integers: lambda like, *bounds: _fits(like, (0, *bounds)[-2], bounds[-1] - 1),
    _exponential: lambda like, rate=1: rate > 0,
    _cauchy: lambda like, median=0, sigma=1: sigma > 0,
    _geometric: lambda like, p: 0 < p < 1,
    _log_normal: lambda like, mean=1, std=2: std > 0,
    _random_slopes: lambda x, noise, low=1 / 8, high=1 / 3, training=False: low <= high,
}


def _filling(rule: Callable[..., Any], like: Any, *args: Any, generator: Any = None) -> Any:
    """An op that fills a tensor like its first argument. A generator of the user's own is left to PyTorch."""
    tensor = like if isinstance(like, Tensor) else args[0]
    usable = tensor.dtype in _FLOATS or (rule in (_integers, _bernoulli) and not tensor.is_complex())
    if generator is not None or not usable or tensor.device.type not in ("cpu", "cuda"):
        return NotImplemented
    return rule(like, *args) if rule not in _ACCEPTS or _ACCEPTS[rule](like, *args) else NotImplemented


def _like(rule: Callable[..., Any], like: Tensor, *args: Any, **options: Any) -> Any:
    return NotImplemented if options.get("pin_memory") else _filling(rule, torch.empty_like(like, **options), *args)


def _sized(rule: Callable[..., Any], *args: Any, generator: Any = None, **options: Any) -> Any:
    if options.get("pin_memory"):
        return NotImplemented
    options["dtype"] = options.get("dtype") or (torch.int64 if rule is _integers else None)
    return _filling(rule, torch.empty(args[-1], **options), *args[:-1], generator=generator)


def _standard_normal(like: Tensor) -> Tensor:
    return _draw("normal", like, like.dtype)


_RULES: list[tuple[Callable[..., Any], Callable[..., Any], list[Any]]] = [
    (_filling, _dropout, [aten.native_dropout.default]),
    (_filling, _bernoulli, [aten.bernoulli.default, aten.bernoulli.p, aten.bernoulli.Tensor]),
    (_filling, _uniform, [aten.uniform.default]),
    (_filling, _normal, [aten.normal_functional.default]),
    (_filling, _normal_around, [aten.normal.Tensor_float, aten.normal.float_Tensor, aten.normal.Tensor_Tensor]),
    (_filling, _exponential, [aten.exponential.default]),
    (_filling, _cauchy, [aten.cauchy.default]),
    (_filling, _geometric, [aten.geometric.default]),
    (_filling, _log_normal, [aten.log_normal.default]),
    (_filling, _random_slopes, [aten.rrelu_with_noise_functional.default]),
    (_like, _uniform, [aten.rand_like.default]),
    (_like, _standard_normal, [aten.randn_like.default]),
    (_like, _integers, [aten.randint_like.default, aten.randint_like.low_dtype]),
    (_sized, _uniform, [aten.rand.default]),
    (_sized, _standard_normal, [aten.randn.default]),
    (_sized, _normal, [aten.normal.float_float]),
    (_sized, _integers, [aten.randint.default, aten.randint.low]),
]
DECOMPOSITIONS = {op: partial(form, rule) for form, rule, ops in _RULES for op in ops}
