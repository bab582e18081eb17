"""Kernels of hand-written PTX that use the copy engine in every form. They make their own tensor maps."""

import math

import numpy as np

from tests.emulator.harness import kernel
from torch_tiles.emulator.tensor_maps import ELEMENT_TYPES, SWIZZLE_BYTES

THREADS, WORDS = 256, 4096
WAIT = """{ again: mbarrier.try_wait.parity.shared.b64 %p1, [%full], %parity; @!%p1 bra again; }
    xor.b32 %parity, %parity, 1;"""
FINISH = "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"
RELEASE = "fence.proxy.tensormap::generic.release.gpu;"
ACQUIRE = "fence.proxy.tensormap::generic.acquire.gpu [%map], 128;"
LOADS = ("shared::cta.global.{}", "shared::cluster.global.{}", "shared::cluster.global.{}.multicast::cluster")
UPDATES = ("add", "min", "max", "and", "or", "xor")


def by_one_thread(body):
    """It has `%tile` and the mbarrier `%full`. The second warpgroup only trades its registers."""
    start = """.shared .align 1024 .b8 tile[8192]; .shared .align 128 .b8 draft[128]; .shared .align 8 .b64 full;
        .reg .b32 %tile, %draft, %full, %parity; .reg .b64 %map; .reg .b16 %own;
        mov.u32 %tile, tile; mov.u32 %draft, draft; mov.u32 %full, full; mov.u32 %parity, 0; mov.u16 %own, 1;
        add.u64 %map, %maps, 127; and.b64 %map, %map, -128; mov.b64 %d0, x; cvta.param.u64 %d0, %d0;
        setp.ge.u32 %p0, %t, 128; @%p0 bra giving; setmaxnreg.inc.sync.aligned.u32 88;
        elect.sync _|%p0, -1; setp.lt.and.u32 %p0, %t, 32, %p0; @!%p0 bra done;
        mbarrier.init.shared.b64 [%full], 3; fence.mbarrier_init.release.cluster;"""
    end = "bra done; giving: setmaxnreg.dec.sync.aligned.u32 40; done:"
    ptx = kernel(start + body + end, "x y z maps", THREADS).replace(".reqntid", ".maxnreg 64\n.reqntid")
    return ptx.replace("sm_90", "sm_90a").replace(".version 8.4", ".version 8.6")


def make_map(array, sizes, box, element="u32", swizzle=0, fill=0, offset=0):
    """A new one, at `%map`, for a dense array whose rows are padded to 16 bytes."""
    row = -(-sizes[0] * itemsize(element) // 16) * 16
    fields = [
        f"add.u64 %d1, %{array}, {offset}; tensormap.replace.tile.global_address.shared::cta.b1024.b64 [%draft], %d1;"
    ]
    numbers = {"rank": len(sizes) - 1, "elemtype": ELEMENT_TYPES.index(element), "interleave_layout": 0}
    numbers |= {"swizzle_mode": SWIZZLE_BYTES.index(swizzle), "fill_mode": fill}
    fields += [f"tensormap.replace.tile.{name}.shared::cta.b1024.b32 [%draft], {n};" for name, n in numbers.items()]
    for dim, (size, extent) in enumerate(zip(sizes, box, strict=True)):
        for name, number in (("global_dim", size), ("box_dim", extent), ("element_stride", 1)):
            fields.append(f"tensormap.replace.tile.{name}.shared::cta.b1024.b32 [%draft], {dim}, {number};")
        if dim:
            stride = row * math.prod(sizes[1:dim])
            fields.append(f"tensormap.replace.tile.global_stride.shared::cta.b1024.b64 [%draft], {dim - 1}, {stride};")
    clear = "".join(f"st.shared.v4.b32 [%draft+{at}], {{0, 0, 0, 0}};" for at in range(0, 128, 16))
    moved = copy_out("%draft", "%map", 0, 128)
    return f"add.u64 %map, %map, 128; {clear} {''.join(fields)} {moved} {RELEASE} {ACQUIRE} prefetch.tensormap [%map];"


def itemsize(element):
    return int(element[-2:]) // 8


def copy_out(source, target, offset, size):
    words = "{%r0, %r1, %r2, %r3}"
    pieces = range(0, size, 16)
    return "".join(
        f"ld.shared.v4.b32 {words}, [{source}+{at}]; st.global.v4.b32 [{target}+{offset + at}], {words};"
        for at in pieces
    )


def place(corner):
    return f"[%map, {{{', '.join(map(str, corner))}}}]"


def load(corner, size, form=LOADS[1]):
    name = f"cp.async.bulk.tensor.{len(corner)}d.{form.format('mbarrier::complete_tx::bytes')}"
    return f"""mbarrier.arrive.shared.b64 _, [%full]; mbarrier.arrive.shared::cluster.b64 _, [%full];
        mbarrier.arrive.expect_tx.shared.b64 _, [%full], {size};
        {name} [%tile], {place(corner)}, [%full]{", %own" * ("multicast" in form)};"""


def store(corner, kind=None):
    name = f"cp{'.reduce' * bool(kind)}.async.bulk.tensor.{len(corner)}d.global.shared::cta{f'.{kind}' * bool(kind)}"
    return f"{name}.bulk_group {place(corner)}, [%tile];"


def _all_copies():
    """Each box hangs over its array's ends. What arrives in shared memory goes to `z` as it lies there."""
    body, dumped, stored = "", 0, 0
    cases = [(rank, "u32", (0, 128, 64, 32, 0)[rank - 1], UPDATES) for rank in range(1, 6)]
    cases += [
        (2, element, 0, ("add", "min", "max")[: 1 + 2 * (element != "f32")]) for element in ("f16", "bf16", "f32")
    ]
    for rank, element, swizzle, kinds in cases:
        sizes, box = (
            (21, 5, 2, 2, 2)[:rank],
            ((swizzle or 32) // itemsize(element), 8 if swizzle else 3, 2, 1, 2)[:rank],
        )
        size, corner = math.prod(box) * itemsize(element), (16, 3, 1, 1, 0)[:rank]
        body += make_map("x", sizes, box, element, swizzle, fill=int(element != "u32"))
        for form, start in zip(LOADS, (corner, (-8, *[-1] * (rank - 1)), (0,) * rank), strict=True):
            body += load(start, size, form) + WAIT + copy_out("%tile", "%z", dumped, min(size, 512))
            dumped += min(size, 512)
        for kind in (None, *kinds):
            body += make_map("y", sizes, box, element, swizzle, offset=stored) + store(corner, kind) + FINISH
            stored += 4 * WORDS // 4
    return by_one_thread(body + "cp.async.bulk.wait_group.read 0;")


ALL_COPIES = _all_copies()


def arrays():
    """The halves of every word are small whole numbers in both 16-bit float types, and so sum exactly."""
    halves = np.random.default_rng(0).choice(np.array([0x4000, 0x4400, 0xC000, 0x4200], np.uint16), 2 * 48 * WORDS // 4)
    words = halves.view(np.uint32)
    return {"x": words[-WORDS:], "y": words, "z": np.zeros(WORDS, np.uint32), "maps": np.zeros(WORDS, np.uint32)}
