"""What each libdevice function computes, in Python integers and mpmath, and where it is tested."""

import operator
import re
import struct

import mpmath
import numpy
from mpmath import mpf

PRECISION = 400  # enough for sums and products of the tested values to be exact
_ROUNDINGS = {"rn": "n", "rz": "d", "rd": "f", "ru": "c"}
_TO_INTEGER = {"rn": mpmath.nint, "rz": int, "rd": mpmath.floor, "ru": mpmath.ceil}


def _repack(source, target):
    return lambda x: struct.unpack(target, struct.pack(source, float(x) if source in "fd" else x))[0]


def _low_24(x, signed):
    return (x + 2**23) % 2**24 - 2**23 if signed else x % 2**24


def _byte_perm(x, y, selector):
    source = struct.pack("<ii", x, y)
    return int.from_bytes(bytes(source[selector >> 4 * i & 7] for i in range(4)), "little")


def _round_away(x):
    return mpmath.sign(x) * mpmath.floor(abs(x) + 0.5)


def _norm(*values):
    return mpmath.norm(values)


def _exponent(x):
    return mpmath.frexp(x)[1] - 1


def _exact_functions(dtype):
    """Those that have one right answer, for a first argument of this type."""
    bits, real = dtype.bits, numpy.float32 if dtype.bits == 32 else numpy.float64
    return {
        "clz": lambda x: bits - (x % 2**bits).bit_length(),
        "popc": lambda x: (x % 2**bits).bit_count(),
        "ffs": lambda x: (x & -x).bit_length(),
        "brev": lambda x: int(f"{x % 2**bits:0{bits}b}"[::-1], 2),
        "byte_perm": _byte_perm,
        "mulhi": lambda x, y: x * y >> bits,
        "mul24": lambda x, y: _low_24(x, dtype.is_int_signed()) * _low_24(y, dtype.is_int_signed()),
        "sad": lambda x, y, z: abs(x - y) + z,
        "hadd": lambda x, y: x + y >> 1,
        "rhadd": lambda x, y: x + y + 1 >> 1,
        "min": min,
        "max": max,
        "abs": abs,
        "floor": mpmath.floor,
        "ceil": mpmath.ceil,
        "trunc": int,
        **dict.fromkeys(("rint", "llrint", "nearbyint"), mpmath.nint),
        **dict.fromkeys(("round", "llround"), _round_away),
        "saturatef": lambda x: min(max(x, 0), 1),
        "fma": lambda x, y, z: x * y + z,
        "fdim": lambda x, y: max(x - y, 0),
        "fmod": lambda x, y: x - y * int(x / y),
        "remainder": lambda x, y: x - y * mpmath.nint(x / y),
        **dict.fromkeys(("ldexp", "scalbn"), mpmath.ldexp),
        **dict.fromkeys(("ilogb", "logb"), _exponent),
        "copysign": lambda x, y: abs(x) * mpmath.sign(y),
        "nextafter": lambda x, y: float(numpy.nextafter(real(float(x)), real(float(y)))),
        "signbit": lambda x: x < 0,
        "isnan": mpmath.isnan,
        "isinf": mpmath.isinf,
        **dict.fromkeys(("finitef", "isfinited"), mpmath.isfinite),
        "int_as_float": _repack("i", "f"),
        "uint_as_float": _repack("I", "f"),
        **dict.fromkeys(("float_as_int", "float_as_uint"), _repack("f", "i")),
        "longlong_as_double": _repack("q", "d"),
        "double_as_longlong": _repack("d", "q"),
        "double2loint": _repack("d", "q"),
        "double2hiint": lambda x: _repack("d", "q")(x) >> 32,
        "hiloint2double": lambda high, low: _repack("q", "d")(high << 32 | low % 2**32),
    }


_ROUNDED = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "fma": lambda x, y, z: x * y + z,
    "rcp": lambda x: 1 / x,
    "sqrt": mpmath.sqrt,
    "rsqrt": lambda x: 1 / mpmath.sqrt(x),
}
_SAME_NAME = "sin cos tan sinpi cospi sinh cosh tanh asin acos atan atan2 asinh acosh atanh exp expm1 log log10 log1p"
_APPROXIMATE = {
    **{name: getattr(mpmath, name) for name in [*_SAME_NAME.split(), "sqrt", "erf", "erfc", "erfinv", "j0", "j1"]},
    **dict.fromkeys(("hypot", "norm3d", "norm4d"), _norm),
    **dict.fromkeys(("rhypot", "rnorm3d", "rnorm4d"), lambda *values: 1 / _norm(*values)),
    "rsqrt": _ROUNDED["rsqrt"],
    "rcp64h": _ROUNDED["rcp"],
    "divide": operator.truediv,
    "exp2": lambda x: 2**x,
    "exp10": lambda x: 10**x,
    "log2": lambda x: mpmath.log(x, 2),
    "pow": operator.pow,
    "cbrt": lambda x: mpmath.sign(x) * mpmath.cbrt(abs(x)),
    "rcbrt": lambda x: mpmath.sign(x) / mpmath.cbrt(abs(x)),
    "y0": lambda x: mpmath.bessely(0, x),
    "y1": lambda x: mpmath.bessely(1, x),
    "yn": mpmath.bessely,
    "jn": mpmath.besselj,
    "cyl_bessel_i0": lambda x: mpmath.besseli(0, x),
    "cyl_bessel_i1": lambda x: mpmath.besseli(1, x),
    "erfcx": lambda x: mpmath.exp(x * x) * mpmath.erfc(x),
    "erfcinv": lambda x: mpmath.erfinv(1 - x),
    "normcdf": mpmath.ncdf,
    "normcdfinv": lambda x: mpmath.sqrt(2) * mpmath.erfinv(2 * x - 1),
    "lgamma": mpmath.loggamma,
    "tgamma": mpmath.gamma,
}


def reference(name, dtype, result):
    """A function of mpf and int arguments whose value, rounded to nearest, is the right one."""
    stem, _, mode = name.rpartition("_")
    if mode in _ROUNDINGS and result.is_int():
        return _TO_INTEGER[mode]
    if mode in _ROUNDINGS:
        exact, digits = _ROUNDED.get(stem, mpf), result.fp_mantissa_width + 1
        return lambda *args: mpmath.fadd(exact(*args), 0, prec=digits, rounding=_ROUNDINGS[mode])
    if name in _exact_functions(dtype):
        return _exact_functions(dtype)[name]
    return mpmath.workprec(80)(_APPROXIMATE[name.removeprefix("fast_")[:-1] if name.startswith("fast_") else name])


def tolerance(name, result):
    """Relative and absolute bounds, after the tables of maximum errors in NVIDIA's CUDA programming guide."""
    if name.startswith("fast_") or name == "rcp64h":
        return 1e-5, 1e-6
    if name not in _APPROXIMATE:
        return 0, 0
    ten_ulps = 10 * 2.0**-result.fp_mantissa_width
    near_zeros = 2.2e-6 if result.bits == 32 else 5e-12
    return ten_ulps, near_zeros if re.fullmatch(r"[jy][01n]", name) else 0


def domain(name):
    """Which of the test's inputs the function's float arguments take."""
    if name in ("asin", "acos", "atanh", "erfinv", "fast_tanf", "fast_sinf", "fast_cosf", "fast_exp10f"):
        return "unit"
    if name in ("erfcinv", "normcdfinv"):
        return "probability"
    if name == "acosh":
        return "above_one"
    if name in ("isnan", "isinf", "finitef", "isfinited"):
        return "special"
    return "positive" if re.search(r"sqrt|log(?!b)|pow|gamma|^y[01n]$|2u", name) else "real"
