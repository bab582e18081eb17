"""Kernels of hand-written PTX that run `wgmma` in every form, with every kind of descriptor."""

import itertools

import numpy as np

from tests.emulator.harness import kernel
from torch_tiles.emulator.floats import FORMATS

TYPES = {
    "f16": 16,
    "bf16": 16,
    "tf32": 8,
    "e4m3": 32,
    "e5m2": 32,
    "s8": 32,
    "u8": 32,
}  # with the depth of one instruction
THREADS = 128
BYTES = 32 * 1024
COLUMNS = range(16, 257, 16)
FENCE, BARRIER = "fence.proxy.async.shared::cta;", "bar.sync 0;"
FINISH = "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"


def with_tile(body):
    """Shared memory at `%tile` is first filled from `x`. The accumulators are `%f0`.., and `%a0`.. hold more of `x`."""
    fill = "".join(
        f"ld.global.v4.b32 {{%a0, %a1, %a2, %a3}}, [%d0+{at}]; st.shared.v4.b32 [%r0+{at}], {{%a0, %a1, %a2, %a3}};"
        for at in range(0, BYTES, 16 * THREADS)
    )
    prologue = f""".shared .align 1024 .b8 tile[{BYTES}]; .reg .b32 %tile, %a<4>; .reg .b32 %f<128>; .reg .b64 %start;
        mov.u32 %tile, tile; mad.lo.u32 %r0, %t, 16, %tile; mad.wide.u32 %d0, %t, 16, %x; {fill} {FENCE} {BARRIER}
        shr.u32 %r1, %tile, 4; cvt.u64.u32 %start, %r1;"""
    return kernel(prologue + body, "x y", THREADS).replace("sm_90", "sm_90a")


def descriptor(register, start, width):
    bits = start >> 4 | 1024 >> 4 << 16 | (8 * width >> 4) << 32 | {128: 1, 64: 2, 32: 3}[width] << 62
    return f"add.u64 {register}, %start, {bits:#x};"


def multiply(name, columns, in_registers=False, adds=0, signs=(1, 1), transposed=(0, 0)):
    sums = ", ".join(f"%f{index}" for index in range(columns // 2))
    flips = "".join(f", {flip}" for flip in transposed[in_registers:]) if TYPES[name] == 16 else ""
    result, scales = ("f32", f", {signs[0]}, {signs[1]}") if name in FORMATS else ("s32", "")
    return (
        f"wgmma.mma_async.sync.aligned.m64n{columns}k{TYPES[name]}.{result}.{name}.{name} {{{sums}}}, "
        f"{'{%a0, %a1, %a2, %a3}' if in_registers else '%d1'}, %d2, {adds}{scales}{flips};"
    )


def all_shapes(name):
    """Each shape makes a product and adds another to it. The other choices cycle, so that all of them occur."""
    body, row = "", itertools.count()
    for index, columns in enumerate(COLUMNS):
        widths, transposed = [(128, 64, 32)[(index + i) % 3] for i in (0, index // 3)], (index // 2 % 2, index % 2)
        # An operand that is not transposed may start further along its row.
        starts = [0 if transposed[i] and TYPES[name] == 16 else 32 * index % widths[i] for i in (0, 1)]
        body += f"""{descriptor("%d1", 4096 + starts[0], widths[0])} {descriptor("%d2", starts[1], widths[1])}
            wgmma.fence.sync.aligned; {multiply(name, columns, False, 0, (1, 1), transposed)}
            {multiply(name, columns, True, 1, (1 - index // 4 % 2 * 2, 1 - index // 8 * 2), transposed)} {FINISH}"""
        body += "".join(f"st.global.f32 [%y_i+{4 * THREADS * next(row)}], %f{at};" for at in range(columns // 2))
    return with_tile(body)


def arrays(name):
    """Small integers, whose products and sums are exact in every format."""
    values = np.random.default_rng(0).integers(-3, 4, BYTES * TYPES[name] // 32).astype(np.float64)
    plain = {"tf32": np.float32, "s8": np.int8, "u8": np.int8}
    stored = values.astype(plain[name]) if name in plain else FORMATS[name].encode(values)
    return {"x": stored.view(np.uint32), "y": np.zeros(sum(COLUMNS) // 2 * THREADS, np.float32)}
