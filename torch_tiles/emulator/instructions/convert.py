"""Conversions between types, and between the addresses of state spaces."""

from __future__ import annotations

import numpy as np

from torch_tiles.emulator.floats import FORMATS, ROUNDINGS, direct, to_odd, two_sum
from torch_tiles.emulator.instructions.arithmetic import MODE, finish, format_of, per_element
from torch_tiles.emulator.kernel import TYPES, UNSIGNED, Array
from torch_tiles.emulator.memory import PARAMETER_WINDOW, RANK_SHIFT, WINDOW_SHIFT, WINDOWS
from torch_tiles.emulator.table import Form, Function, plain, pure

INTEGERS, WHOLE = "{s,u}{8,16,32,64}", ".{rni,rzi,rmi,rpi}"
INTEGER_NAMES = [f"{sign}{bits}" for sign in "su" for bits in (8, 16, 32, 64)]
WHOLE_ROUNDINGS = {f"{mode}i": function for mode, function in ROUNDINGS.items()}
NARROWINGS = [(to, of) for to in INTEGER_NAMES for of in INTEGER_NAMES if not np.can_cast(TYPES[of], TYPES[to])]


@pure(f"cvt.{INTEGERS}.{INTEGERS}", "D = T")
def _integer_to_integer(form: Form) -> Function:
    target = TYPES[form.types[0]]
    return lambda a: a.astype(target)


@pure(" ".join(f"cvt.sat.{target}.{source}" for target, source in NARROWINGS), "D = T")
def _saturate(form: Form) -> Function:
    target, source = (np.iinfo(TYPES[name]) for name in form.types)
    return lambda a: np.clip(a, max(target.min, source.min), min(target.max, source.max)).astype(target.dtype)


@pure(f"cvt{MODE}.{{f16,f32,f64}}.{INTEGERS} cvt{MODE}.bf16.{{s,u}}{{16,32,64}}", "D = T")
def _integer_to_float(form: Form) -> Function:
    target, mode = FORMATS[form.types[0]], form.pick(ROUNDINGS)

    def run(a: Array) -> Array:
        if a.itemsize < 8:
            return target.encode(a.astype(np.float64), mode)
        nearest, lost = two_sum((a >> 32).astype(np.float64) * 2.0**32, (a & 0xFFFFFFFF).astype(np.float64))
        return direct(nearest, -lost, mode) if target.name == "f64" else target.encode(to_odd(nearest, lost), mode)

    return run


def _source_values(form: Form) -> Function:
    source = format_of(form.types[1])
    # On the way to f16 the hardware ignores .ftz, which shows when rounding up or down.
    flushes = "ftz" in form and source.name == "f32" and form.types[0] != "f16"
    return (lambda a: source.flush(source.decode(a))) if flushes else source.decode


@pure(
    f"cvt{WHOLE}.{INTEGERS}.{{f16,f32,f64}} cvt{WHOLE}.{{s,u}}{{16,32,64}}.bf16 cvt{WHOLE}{{.ftz,.sat}}.{INTEGERS}.f32",
    "D = T",
)
def _float_to_integer(form: Form) -> Function:
    target, to_whole = np.iinfo(TYPES[form.types[0]]), WHOLE_ROUNDINGS[form.pick(WHOLE_ROUNDINGS)]
    decode, largest = _source_values(form), np.array([target.max], target.dtype)
    of_nan = np.array([2 ** (target.bits - 1) if "64" in form.name else 0], np.uint64).astype(target.dtype)

    def run(a: Array) -> Array:
        whole = to_whole(decode(a))
        result = np.where(whole >= float(target.max), largest, np.maximum(whole, target.min).astype(target.dtype))
        return np.where(np.isnan(whole), of_nan, result)

    return run


@pure(
    f"cvt{WHOLE}.{{f16.f16,bf16.bf16,f64.f64}} cvt{WHOLE}{{,.ftz}}.f32.f32 cvt{{.ftz,.sat,.ftz.sat}}.f32.f32 "
    "cvt.sat.f64.f64 cvt{,.ftz}.{f32.f16,f64.f32} cvt.ftz.f32.bf16 cvt.f64.{f16,bf16} cvt{,.rn}.{f16.bf16,bf16.f16} "
    f"cvt{MODE}{{,.ftz}}{{,.sat}}.{{f32.f64,f16.f32}} cvt{MODE}.{{f16.f64,bf16.f64,bf16.f32}} "
    "cvt.{rn,rz}{.relu,.satfinite,.relu.satfinite}.{f16,bf16}.f32 cvt.{rn,rz}{,.relu}.tf32.f32 "
    "cvt.rn.satfinite{,.relu}.{e4m3x2,e5m2x2}.f16x2 cvt.rn{,.relu}.f16x2.{e4m3x2,e5m2x2}",
    "D = T",
)
def _float_to_float(form: Form) -> Function:
    target, mode, decode = format_of(form.types[0]), form.pick(ROUNDINGS, "rn"), _source_values(form)
    to_whole = WHOLE_ROUNDINGS.get(form.pick(WHOLE_ROUNDINGS), lambda values: values)
    flushes = "ftz" in form and target.name == "f32"
    return per_element(form.types[1], lambda a: finish(form, target, to_whole(decode(a)), mode, flushes))


# These two only move bits, so a NaN keeps its payload.
plain("cvt.f32.bf16", "D = T", lambda a: a.astype(np.uint32) << 16)
plain(
    "cvt.rna.tf32.f32",
    "D = T",
    lambda a: np.where(np.isfinite(a), a.view(np.uint32) + 0x1000, a.view(np.uint32)) & 0xFFFFE000,
)


@pure("cvt.{rn,rz}{,.relu}{,.satfinite}.{f16x2,bf16x2}.f32 cvt.rn.satfinite{,.relu}.{e4m3x2,e5m2x2}.f32", "D = T T")
def _pack_two(form: Form) -> Function:
    convert, packed = _float_to_float(form), TYPES[form.types[0]]
    half = UNSIGNED[packed.itemsize // 2]
    return lambda high, low: convert(high).view(half).astype(packed) << 8 * half.itemsize | convert(low).view(half)


@pure("cvta{,.to}.{global,const,shared,shared::cluster,local}.u64", "T = T")
def _change_window(form: Form) -> Function:
    window = WINDOWS[form.pick(WINDOWS)] << WINDOW_SHIFT
    return lambda address: address - window if "to" in form else address + window


plain("cvta.param.u64", "T = T", lambda address: address + (PARAMETER_WINDOW << WINDOW_SHIFT))


@pure("mapa.u64 mapa.shared::cluster.{u32,u64}", "T = T u32")
def _map_to_peer(form: Form) -> Function:
    def run(address: Array, rank: Array) -> Array:
        field = np.array([0xFF << RANK_SHIFT], address.dtype)
        return address & ~field | np.minimum(rank, 0xFE) + 1 << RANK_SHIFT

    return run
