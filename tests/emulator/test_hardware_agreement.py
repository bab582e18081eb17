"""On a GPU: the emulator gives the hardware's results for every form it knows."""

import numpy as np
import pytest
import torch

from tests.emulator.forms import BLOCKS, CHUNKS, THREADS, build
from tests.emulator.harness import emulate, run_on_gpu
from tests.emulator.idioms import IDIOMS
from tests.emulator.operands import operand
from torch_tiles.emulator.floats import FORMATS
from torch_tiles.emulator.kernel import TYPES, UNSIGNED

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0), reason="needs an sm_90 GPU"
)

# The ISA's bounds as (relative, absolute) errors, by opcode and type. The emulator's own rounding comes on top.
BOUNDS = {
    ("div", "f32"): (2**-22, 0),
    ("rcp", "f32"): (2**-23, 0),
    ("sqrt", "f32"): (2**-23, 0),
    ("rsqrt", "f32"): (2**-22.9, 0),
    ("ex2", "f32"): (2**-22, 0),
    ("lg2", "f32"): (2**-22, 2**-22),
    ("sin", "f32"): (0, 2**-20.5),
    ("cos", "f32"): (0, 2**-20.5),
    ("tanh", "f32"): (2**-11, 0),
    ("ex2", "f16"): (2**-9.9, 0),
    ("ex2", "bf16"): (2**-7, 0),
    ("tanh", "f16"): (0, 2**-10.987),
    ("tanh", "bf16"): (0, 2**-8),
    ("rcp", "f64"): (2**-19, 0),  # Only the upper word is computed.
    ("rsqrt", "f64"): (2**-19, 0),
}


def floats(words, name):
    """Decode a row of words to one column for each element."""
    element = name.removesuffix("x2")
    stored = words.astype(UNSIGNED[TYPES[name].itemsize]).view(TYPES[element])
    return FORMATS[element].decode(stored).reshape(words.size, -1)


def within_bound(case, name, ours, theirs):
    kind, opcode = FORMATS[name.removesuffix("x2")], case.name.partition(".")[0]
    relative, absolute = BOUNDS[opcode, kind.name]
    step = 2.0 ** (1 - kind.precision)
    floor = kind.smallest_normal * (1 if ".ftz" in case.name else 2 * step)
    a, b = (np.clip(floats(words, name), -kind.largest, kind.largest) for words in (ours, theirs))
    close = np.abs(a - b) <= np.maximum(
        (relative + step / 2) * np.abs(a), max(absolute + step / 4 * bool(absolute), floor)
    )
    agree = (close | np.isnan(a) & np.isnan(b)).all(axis=1)
    last = np.abs(floats(operand(name, len(case.inputs) - 1), name)[:, 0])
    if opcode in ("sin", "cos"):  # The bound is stated for one period either way.
        return agree | np.isfinite(last) & (last > 2 * np.pi)
    if case.name.startswith("div.approx"):  # And for normal divisors.
        return agree | (last > 0) & (last < kind.smallest_normal)
    return agree


def agreeing(case, name, ours, theirs):
    if ".approx" in case.name or ".full" in case.name:
        return within_bound(case, name, ours, theirs)
    opcode = case.name.partition(".")[0]
    # The ISA does not say which NaN these give.
    open_nan = opcode in ("abs", "neg") or (".f64" in case.name and opcode not in ("ld", "st", "mov", "selp"))
    if open_nan and name.removesuffix("x2") in FORMATS:
        a, b = floats(ours, name), floats(theirs, name)
        return ((a == b) & (np.signbit(a) == np.signbit(b)) | np.isnan(a) & np.isnan(b)).all(axis=1)
    return ours == theirs


def report(case, index, lanes, ours, theirs):
    lines = [f"{case.name}, result {index}: {lanes.size} lanes differ"]
    for lane in np.unique(lanes[np.linspace(0, lanes.size - 1, 5).astype(int)]):
        operands = " ".join(f"{operand(name, position)[lane]:x}" for position, name in enumerate(case.inputs))
        lines.append(f"  lane {lane}: {operands} -> emulator {ours[lane]:x}, GPU {theirs[lane]:x}")
    return "\n".join(lines)


@pytest.mark.parametrize("cases", CHUNKS, ids=lambda cases: cases[0].name)
def test_forms_agree_with_the_gpu(cases):
    ptx, arguments = build(cases)
    emulated, real = emulate(ptx, BLOCKS, **arguments), run_on_gpu(ptx, BLOCKS, THREADS, **arguments)
    outputs = [(case, index, name) for case in cases for index, name in enumerate(case.outputs)]
    reports = []
    for (case, index, name), ours, theirs in zip(outputs, emulated["outputs"], real["outputs"], strict=True):
        with np.errstate(all="ignore"):
            lanes = np.flatnonzero(~agreeing(case, name, ours, theirs))
        if lanes.size:
            reports.append(report(case, index, lanes, ours, theirs))
    if reports:
        pytest.fail("\n".join(reports), pytrace=False)


@pytest.mark.parametrize("name", IDIOMS)
def test_idioms_give_the_same_results_on_the_gpu(name):
    idiom = IDIOMS[name]
    results = run_on_gpu(idiom.ptx, idiom.blocks, idiom.threads, **idiom.arrays)
    np.testing.assert_array_equal(results["x"], idiom.expected)
