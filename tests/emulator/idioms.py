"""Correct kernels that synchronise in the usual ways, with what each leaves in `x`."""

from typing import NamedTuple

import numpy as np

from tests.emulator.harness import kernel

THREADS = 64


class Idiom(NamedTuple):
    ptx: str
    blocks: int
    threads: int
    arrays: dict
    expected: np.ndarray


def idiom(body, blocks, expected, cluster=1, declarations=""):
    expected = np.asarray(expected, np.int32)
    arrays = {
        "x": np.zeros_like(expected),
        "y": np.zeros(blocks * THREADS, np.int32),
        "flag": np.zeros(blocks, np.int32),
    }
    return Idiom(kernel(body, "x y flag", THREADS, cluster, declarations), blocks, THREADS, arrays, expected)


T = np.arange(THREADS)
MIRROR = "sub.u32 %r1, 63, %t; mad.lo.u32 %r1, %r1, 4, %s;"
LOCK = """
    setp.ne.u32 %p0, %t, 0;
    @%p0 bra held;
    spin: {take} setp.ne.u32 %p1, %r0, 0; @%p1 bra spin;
    {after_taking}
    held: bar.sync 0;
    mad.wide.u32 %d0, %t, 4, %x; ld.global.b32 %r1, [%d0]; add.u32 %r1, %r1, %b; st.global.b32 [%d0], %r1;
    barrier.sync 0;
    @%p0 bra done;
    {release}
    done:
"""
PEER = """
    mov.u32 %r0, %cluster_ctarank; add.u32 %r0, %r0, 1; and.b32 %r0, %r0, 3; mapa.shared::cluster.u32 %r1, %s_t, %r0;
"""

IDIOMS = {
    "shared exchange": idiom(
        f"st.shared.b32 [%s_t], %i; bar.sync 0; {MIRROR} ld.shared.b32 %r2, [%r1]; st.global.b32 [%x_i], %r2;",
        3,
        np.arange(3 * THREADS) ^ 63,
    ),
    "shared reuse": idiom(
        f"""st.shared.b32 [%s_t], %i; bar.sync 0; {MIRROR} ld.shared.b32 %r2, [%r1]; barrier.sync 0;
        st.shared.b32 [%s_t], %r2; bar.cta.sync 0; ld.shared.b32 %r2, [%r1]; st.global.b32 [%x_i], %r2;""",
        3,
        np.arange(3 * THREADS),
    ),
    "global exchange": idiom(
        """st.global.b32 [%y_i], %i; bar.sync 0; xor.b32 %r1, %i, 63; mad.wide.u32 %d0, %r1, 4, %y;
        ld.global.b32 %r2, [%d0]; st.global.b32 [%x_i], %r2;""",
        3,
        np.arange(3 * THREADS) ^ 63,
    ),
    "warp exchange": idiom(
        """st.shared.b32 [%s_t], %t; bar.warp.sync -1; xor.b32 %r1, %s_t, 4; ld.shared.b32 %r2, [%r1];
        st.global.b32 [%x_i], %r2;""",
        1,
        T ^ 1,
    ),
    "half-warp exchange": idiom(
        """and.b32 %r0, %t, 16; shl.b32 %r0, 0xffff, %r0; st.shared.b32 [%s_t], %t; bar.warp.sync %r0;
        xor.b32 %r1, %s_t, 4; ld.shared.b32 %r2, [%r1]; st.global.b32 [%x_i], %r2;""",
        1,
        T ^ 1,
    ),
    "equal writes": idiom(
        "st.global.b32 [%y], 7; st.shared.b32 [%s], 2; ld.volatile.shared.b32 %r0, [%s]; ld.global.b32 %r1, [%y];"
        "add.u32 %r0, %r0, %r1; st.global.b32 [%x], %r0;",
        200,
        [9],
    ),
    "lock": idiom(
        LOCK.format(
            take="atom.acquire.gpu.global.cas.b32 %r0, [%flag], 0, 1;",
            after_taking="",
            release="atom.release.gpu.global.exch.b32 %r0, [%flag], 0;",
        ),
        140,
        np.full(THREADS, 139 * 70),
    ),
    "lock with fences": idiom(
        LOCK.format(
            take="atom.global.cas.b32 %r0, [%flag], 0, 1;",
            after_taking="fence.acq_rel.gpu;",
            release="membar.gl; atom.global.exch.b32 %r0, [%flag], 0;",
        ),
        10,
        np.full(THREADS, 45),
    ),
    "lock for each thread": idiom(
        """spin: atom.acquire.gpu.global.cas.b32 %r0, [%flag], 0, 1; setp.ne.u32 %p1, %r0, 0; @%p1 bra spin;
        ld.global.b32 %r1, [%x]; add.u32 %r1, %r1, 1; st.global.b32 [%x], %r1; st.release.gpu.global.b32 [%flag], 0;""",
        2,
        [2 * THREADS],
    ),
    "last block done": idiom(
        """st.global.b32 [%y_i], %b; bar.sync 0;
        setp.eq.u32 %p0, %t, 0;
        @%p0 atom.acq_rel.gpu.global.add.u32 %r0, [%flag], 1; @%p0 st.shared.b32 [%s], %r0;
        barrier.sync 0; ld.shared.b32 %r0, [%s]; setp.ne.u32 %p1, %r0, 149; @%p1 ret;
        mov.b32 %r1, %t; mov.b32 %r3, 0;
        next: mad.wide.u32 %d0, %r1, 4, %y; ld.global.b32 %r2, [%d0]; add.u32 %r3, %r3, %r2;
        add.u32 %r1, %r1, 64; setp.lt.u32 %p1, %r1, 9600; @%p1 bra next;
        mad.wide.u32 %d0, %t, 4, %x; st.global.b32 [%d0], %r3; @%p0 st.global.b32 [%flag], 0;""",
        150,
        np.full(THREADS, 149 * 75),
    ),
    "flag from the last block": idiom(
        """setp.ne.u32 %p0, %i, 19199; @%p0 bra spin;
        st.global.b32 [%y], 5; st.release.gpu.global.b32 [%flag], 1; ret;
        spin: setp.ne.u32 %p0, %t, 0; @%p0 ret;
        again: ld.acquire.gpu.global.b32 %r0, [%flag]; setp.eq.u32 %p1, %r0, 0; @%p1 bra again;
        ld.global.b32 %r1, [%y]; mad.wide.u32 %d0, %b, 4, %x; st.global.b32 [%d0], %r1;""",
        300,
        np.full(300, 5),
    ),
    "contended atomics": idiom(
        "and.b32 %r0, %i, 3; mad.wide.u32 %d0, %r0, 4, %x; atom.acq_rel.gpu.global.add.u32 %r1, [%d0], %i;",
        5,
        np.arange(5 * THREADS).reshape(-1, 4).sum(axis=0),
    ),
    "compare-and-swap loop": idiom(
        """ld.global.b32 %r0, [%x];
        retry: add.u32 %r1, %r0, 2; atom.global.cas.b32 %r2, [%x], %r0, %r1; setp.ne.u32 %p0, %r2, %r0;
        mov.b32 %r0, %r2; @%p0 bra retry;""",
        2,
        [4 * THREADS],
    ),
    "cluster read": idiom(
        f"""st.shared.b32 [%s_t], %b; barrier.cluster.arrive; barrier.cluster.wait; {PEER}
        ld.shared::cluster.b32 %r2, [%r1]; barrier.cluster.arrive.release; st.global.b32 [%x_i], %r2;
        barrier.cluster.wait.acquire;""",
        8,
        np.repeat([1, 2, 3, 0, 5, 6, 7, 4], THREADS),
        cluster=4,
    ),
    "cluster write": idiom(
        f"""barrier.cluster.arrive.relaxed; barrier.cluster.wait; {PEER} st.shared::cluster.b32 [%r1], %b;
        barrier.cluster.arrive.release; barrier.cluster.wait.acquire;
        ld.shared.b32 %r2, [%s_t]; st.global.b32 [%x_i], %r2;""",
        8,
        np.repeat([3, 0, 1, 2, 7, 4, 5, 6], THREADS),
        cluster=4,
    ),
    "asynchronous copies": idiom(
        f"""st.global.b32 [%y_i], %t; membar.gl;
        cp.async.ca.shared.global [%s_t], [%y_i], 4; cp.async.commit_group;
        cp.async.ca.shared.global [%s_t+256], [%y_i], 4; cp.async.commit_group;
        {MIRROR} cp.async.wait_group 1; bar.sync 0; ld.shared.b32 %r2, [%r1];
        cp.async.wait_group 0; barrier.sync 0; ld.shared.b32 %r3, [%r1+256];
        add.u32 %r2, %r2, %r3; st.global.b32 [%x_i], %r2;""",
        1,
        2 * (63 - T),
    ),
    "divergent loop, then a shuffle": idiom(
        """mov.b32 %r0, 0; mov.b32 %r1, 0; bra test;
        after: shfl.sync.bfly.b32 %r2, %r1, 1, 31, -1; st.global.b32 [%x_i], %r2; ret;
        body: add.u32 %r0, %r0, 1; and.b32 %r3, %r0, 1; setp.eq.u32 %p1, %r3, 0; @!%p1 add.u32 %r1, %r1, %r0;
        test: setp.lt.u32 %p0, %r0, %t; @%p0 bra body; bra after;""",
        1,
        (((T ^ 1) + 1) // 2) ** 2,
    ),
    "branch table and call": idiom(
        """rem.u32 %r0, %t, 3; choices: .branchtargets zero, one, two; brx.idx %r0, choices;
        zero: mov.b32 %r1, 100; bra done;
        one: { .param .b32 a; .param .b32 z; st.param.b32 [a], %t; call (z), halve, (a); ld.param.b32 %r1, [z]; }
        bra done;
        two: { .reg .pred p; setp.lt.u32 p, %t, 9; mov.b32 %r1, 1; @p bra done; mov.b32 %r1, 2; done: }
        add.u32 %r1, %r1, 10;
        done: st.global.b32 [%x_i], %r1;""",
        1,
        np.choose(T % 3, [100, np.where(T % 2, T, T // 2), np.where(T < 9, 11, 12)]),
        declarations=""".func (.param .b32 result) halve(.param .b32 value) {
            .reg .b32 %r<2>; .reg .pred %p; ld.param.b32 %r0, [value]; st.param.b32 [result], %r0;
            and.b32 %r1, %r0, 1; setp.eq.u32 %p, %r1, 1; @%p bra end;
            shr.u32 %r0, %r0, 1; st.param.b32 [result], %r0; end: ret; }""",
    ),
}
