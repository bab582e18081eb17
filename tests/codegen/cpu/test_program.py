"""Control flow, atomics, asserts and printing."""

import pytest
import torch

from torch_tiles.errors import CompilationError, KernelFault, Location
from torch_tiles.ir import types

TOP = 2**31 - 1


@pytest.mark.parametrize(
    "bounds", [(0, 10, 3), (5, 5, 1), (9, -4, -4), (3, 9, -1), (TOP - 5, TOP, 4), (-TOP, TOP, TOP)]
)
def test_for_counts_as_python_does(kernel, bounds):
    out = torch.zeros(6, dtype=torch.int32)
    k = kernel(out, *bounds)

    def body(counter, place):
        k.store(place, counter)
        return [k.offset(place, 1)]

    k.loop(k.parameters[1:], body, k.parameters[0])
    k.run()
    assert out.tolist() == [*range(*bounds), *[0] * 6][:6]


def test_an_accumulator_is_updated_in_place(kernel):
    x, out = torch.randint(9, (7, 4, 64)).float(), torch.empty(64)
    k = kernel(x, out)

    def body(i, total):
        return [k.add(total, k.load(k.offset(k.parameters[0], k.add(k.mul(i, 256), k.iota(4, 64)))))]

    (total,) = k.loop((0, 7, 1), body, k.constant(0, types.float32, (4, 64)))
    k.write(1, k.fold("reduce", "add", total, axis=0))
    k.run()
    assert torch.equal(out, x.sum((0, 1)))
    assert k.compiled.scratch_bytes == 4 * (256 + 64)


def test_carried_tiles_change_all_at_once(kernel):
    a, b, row = (torch.randint(9, shape, dtype=torch.int32) for shape in ((20, 20), (20, 20), (20,)))
    expected = a.clone(), b.clone(), row.clone()
    k = kernel(a, b, row)

    def body(i, a, b, row):
        return [k.add(k.permute(b, order=(1, 0)), row), a, k.add(row, k.fold("reduce", "add", a, axis=1))]

    for position, tile in enumerate(k.loop((0, 5, 1), body, k.read(0), k.read(1), k.read(2))):
        k.write(position, tile)
    k.run()
    for _ in range(5):
        expected = expected[1].t() + expected[2], expected[0], expected[2] + expected[0].sum(1).int()
    assert all(map(torch.equal, (a, b, row), expected))


def test_a_tile_from_before_a_loop_outlives_the_loops_own_tiles(kernel):
    x = torch.randint(9, (64,), dtype=torch.int32)
    out = torch.empty(3, 64, dtype=torch.int32)
    k = kernel(x, out)
    sums = k.fold("scan", "add", k.read(0), axis=0)

    def body(i):
        tile = sums
        for _ in range(3):
            tile = k.fold("scan", "add", k.add(tile, i), axis=0)
        k.store(k.offset(k.parameters[1], k.add(k.mul(i, 64), k.iota(64))), tile)
        return []

    k.loop((0, 3, 1), body)
    k.run()
    expected = x.cumsum(0)
    for _ in range(3):
        expected = (expected + torch.arange(3)[:, None]).cumsum(-1)
    assert torch.equal(out, expected.int())
    assert k.compiled.scratch_bytes == 3 * 256


@pytest.mark.parametrize("flag", [0, 1])
def test_branches_yield_tiles_and_scalars(kernel, flag):
    x, out = torch.randint(9, (50,)).float(), torch.empty(50)
    k = kernel(x, out, flag)
    tile = k.read(0)
    with k.region() as then:
        k.op("yield", k.neg(tile), k.fold("reduce", "add", tile, axis=0))
    with k.region() as otherwise:
        k.op("yield", tile, k.constant(2, types.float32))
    k.write(1, k.mul(*k.if_(k.ne(k.parameters[2], 0), regions=[then, otherwise])))
    k.run()
    assert torch.equal(out, -x * x.sum() if flag else x * 2)


def take_lock(k, lock):
    with k.region() as test:
        k.op("yield", k.ne(k.atomic_cas(lock, 0, 1, sem="acquire", scope="gpu"), 0))
    with k.region() as body:
        k.op("yield")
    k.op("while", regions=[test, body])


def test_a_spin_lock_guards_a_tile(kernel):
    total, lock = torch.zeros(100), torch.zeros(1, dtype=torch.int32)
    k = kernel(total, lock)
    take_lock(k, k.parameters[1])
    k.write(0, k.add(k.read(0), 1))
    k.atomic(k.parameters[1], 0, kind="xchg", sem="release", scope="gpu")
    k.run((5000, 1, 1), threads=2)
    assert (total == 5000).all()


def test_a_fault_frees_the_programs_that_wait_for_its_lock(kernel):
    k = kernel(torch.zeros(1, dtype=torch.int32))
    take_lock(k, k.parameters[0])
    k.assert_(k.lt(k.program_id(axis=0), 0), message="held")
    with pytest.raises(KernelFault, match="held"):
        k.run((64, 1, 1), threads=2)


@pytest.mark.parametrize(("kind", "reduction"), [("add", "sum"), ("min", "amin"), ("max", "amax")])
@pytest.mark.parametrize("dtype", [torch.int32, torch.uint8, torch.bfloat16, torch.float32, torch.float64])
def test_atomics_with_colliding_and_masked_lanes(kernel, kind, reduction, dtype):
    x, bins, old = torch.randint(9, (40,)).to(dtype), torch.full((3,), 4).to(dtype), torch.ones(40, dtype=dtype)
    expected = bins.scatter_reduce(0, torch.arange(33) % 3, x[:33], reduction)
    k = kernel(x, bins, old)
    pointers = k.offset(k.parameters[1], k.rem(k.iota(40), 3))
    k.write(2, k.atomic(pointers, k.read(0), k.lt(k.iota(40), 33), kind=kind, sem="relaxed", scope="gpu"))
    k.run()
    assert torch.equal(bins, expected)
    assert (old[:3] == 4).all() and (old[33:] == 0).all()


def test_a_failed_assert_stops_the_program_before_the_bad_access(kernel):
    index, out = torch.arange(50), torch.zeros(50)
    k = kernel(index, out)
    at = k.read(0)
    k.location = Location(__file__, 1, "probe")
    k.assert_(k.lt(at, 50), message="index out of range")
    k.store(k.offset(k.parameters[1], at), 1)
    index[49] = 1 << 45
    with pytest.raises(KernelFault, match=r"kernel probe: index out of range\n  test_program.py:1, in probe"):
        k.run()
    assert not out.any()
    index[49] = 49
    k.run()
    assert out.all()


def test_print_keeps_the_prefix_as_text(kernel, capfd):
    k = kernel(torch.tensor([[0.5, -2.0]], dtype=torch.bfloat16), -3)
    k.print(k.read(0), prefix="%s%n é ", hex=False)
    k.print(k.parameters[1], prefix="n: ", hex=True)
    k.run()
    assert capfd.readouterr().out.splitlines() == [
        "pid (0, 0, 0) idx (0, 0) %s%n é 0.500000",
        "pid (0, 0, 0) idx (0, 1) %s%n é -2.000000",
        "pid (0, 0, 0) idx () n: 0xfffffffd",
    ]


@pytest.mark.parametrize(
    ("opcode", "attributes"),
    [
        ("inline_asm", {"asm": "mov.b32 $0, $1;", "constraints": "=r,r", "pack": 1, "pure": True}),
        ("extern", {"symbol": "__nv_frcp_ru"}),
        ("extern", {"symbol": "system"}),
    ],
)
def test_what_only_a_gpu_has_points_to_the_emulator(kernel, opcode, attributes):
    k = kernel(torch.ones(4))
    k.write(0, k.value(opcode, k.read(0), dtypes=(types.float32,), **attributes))
    with pytest.raises(CompilationError, match=r"tt\.emulate\(\)"):
        k.run()
