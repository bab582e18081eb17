"""A runnable case for every form in the instruction table.

A case is a few lines of PTX from the registers `a0`, `a1`.. to `z0`, `z1`.., whose types it lists.
"""

import re
from typing import NamedTuple

import numpy as np

import torch_tiles.emulator.instructions  # noqa: F401
from tests.emulator.harness import kernel
from tests.emulator.operands import LANES, operand
from torch_tiles.emulator.instructions.access import vector_length
from torch_tiles.emulator.instructions.matrix import fragment_sizes
from torch_tiles.emulator.kernel import TYPES
from torch_tiles.emulator.table import CACHE_HINTS, ROWS, SCOPES, lookup

THREADS = 128
BLOCKS = LANES // THREADS
DECLARATIONS = f"""
.const .align 16 .b8 constants[64] = {{{", ".join(str(37 * index % 256) for index in range(1, 65))}}};
.extern .func (.param .b32 status) vprintf (.param .b64 format, .param .b64 values);
"""
# Each thread has 16 bytes of its own in each space, and `neighbour` is the shared memory of one in another warp.
PROLOGUE = f"""
.local .align 16 .b8 frame[16];
.reg .b64 %source, %target, in_global, in_local, in_generic; .reg .b32 in_shared, neighbour; .reg .pred never;
mad.wide.u32 %source, %i, 8, %inputs; mad.wide.u32 %target, %i, 8, %outputs; mad.wide.u32 in_global, %i, 16, %scratch;
mov.u64 in_local, frame; mad.lo.u32 in_shared, %t, 16, %s;
xor.b32 %r0, %t, 37; mad.lo.u32 neighbour, %r0, 16, %s; cvta.global.u64 in_generic, in_global;
setp.eq.u32 never, %b, {BLOCKS};
"""


class Case(NamedTuple):
    name: str
    code: str
    outputs: list
    inputs: list


def names(letter, count, start=0):
    return ", ".join(f"{letter}{index}" for index in range(start, start + count))


def vector(letter, count, start=0):
    return f"{{{names(letter, count, start)}}}" if count > 1 else names(letter, 1, start)


def bits_of(name):
    return 32 if name.startswith("exact_") else max(16, 8 * TYPES[name].itemsize)


def pure(form):
    outputs, inputs = form.operand_types
    if "cc" in form or form.opcode in ("addc", "subc", "madc"):
        # The carry is hidden, so it is set and read by instructions of the same family.
        subtracts, count = form.opcode.startswith("sub"), len([name for name in inputs if name != "pred"])
        before = f"selp.u32 %r0, 1, 0, a{count}; " + (
            "sub.cc.u32 %r0, 0, %r0;" if subtracts else "add.cc.u32 %r0, %r0, -1;"
        )
        after = f"{'subc' if subtracts else 'addc'}.u32 z1, 0, 0;" if "cc" in form else ""
        code = f"{before} {form.name} z0, {names('a', count)}; {after}"
        return code, [outputs[0], "u32"][: len(outputs)], [*inputs[:count], "pred"]
    if form.opcode == "setp" and form.types[0] in ("f16", "bf16"):
        outputs = outputs[:1]
    return f"{form.name} {names('z', len(outputs)).replace(', ', '|')}, {names('a', len(inputs))};", outputs, inputs


def space_of(form):
    """The suffix for the form's state space, and the register that points into it."""
    space = form.pick(("global", "shared", "shared::cluster", "local"))
    return f".{space}" * bool(space), f"in_{space.partition(':')[0] or 'generic'}"


def load(form):
    length, (space, address) = vector_length(form), space_of(form)
    outputs, instruction = [form.types[0]] * length, f"{form.name} {vector('z', length)}"
    if "param" in form:
        return f"{instruction}, [pattern+16];", outputs, []
    if "const" in form:
        return f"{instruction}, [constants+16];", outputs, []
    return f"st{space}.v2.b64 [{address}], {{a0, a1}}; {instruction}, [{address}];", outputs, ["b64"] * 2


def store(form):
    if "async" in form:  # It needs a real cluster, so the tests of cluster reductions are what run it.
        value = f"%{'r' if form.types[0] == 'b32' else 'd'}0"
        return around(f"mov.{form.types[0]} {value}, 0; @never {form.name} [in_shared], {value}, [in_shared+8]")
    length, (space, address) = vector_length(form), space_of(form)
    code = f"""st{space}.v2.b64 [{address}], {{a{length}, a{length}}}; {form.name} [{address}], {vector("a", length)};
        ld{space}.v2.b64 {{z0, z1}}, [{address}];"""
    return code, ["b64"] * 2, [form.types[0]] * length + ["b64"]


def atomic(form):
    length, (space, address), name = vector_length(form), space_of(form), form.types[0]
    shape, returned = f"{space}{f'.v{length}' * (length > 1)}.b{bits_of(name)}", length * (form.opcode == "atom")
    old = f"{vector('z', length, length)}, " if returned else ""
    values = names("a", 2, 1) if "cas" in form else vector("a", length, length)
    code = f"""st{shape} [{address}], {vector("a", length)}; {form.name} {old}[{address}], {values};
        ld{shape} {vector("z", length)}, [{address}];"""
    return code, [name] * (length + returned), [name] * (2 * length + ("cas" in form))


def move(form):
    name, code, outputs = form.types[0], f"{form.name} z0, a0;", [form.types[0]]
    if name in ("b32", "b64"):
        code += f"{form.name} {{z1, z2}}, a0; {form.name} z3, {{z2, z1}};"
        outputs += [f"b{bits_of(name) // 2}"] * 2 + [name]
    if name == "b64":
        code += "mov.b64 {z4, z5, z6, z7}, a0; mov.b64 z8, {z7, z4, z6, z5};"
        outputs += ["b16"] * 4 + [name]
    return code, outputs, [name]


def divide(form):
    name = form.types[0]
    code = f"setp.eq.{name} %p0, a1, 0; selp.{name} a1, 5, a1, %p0; {form.name} z0, a0, a1;"
    return code, [name], [name] * 2


def window(form):
    """Change an address to generic and back, with this form as one of the two, and read through both."""
    space = form.name.replace(".to", "").split(".")[1]
    address = {
        "const": "mov.u64 %d0, constants;",
        "global": "mov.u64 %d0, in_global;",
        "local": "mov.u64 %d0, in_local;",
    }
    code = address.get(space, "cvt.u64.u32 %d0, in_shared;") + f"st.{space}.b32 [%d0], a0;" * (space != "const")
    code += f"cvta.{space}.u64 %d1, %d0; ld.b32 z0, [%d1]; cvta.to.{space}.u64 %d2, %d1; ld.{space}.b32 z1, [%d2];"
    return code, ["b32"] * 2, ["b32"]


def map_address(form):
    space, register = space_of(form)[0], "%r0" if form.types[0] == "u32" else "%d0"
    code = "st.shared.b32 [in_shared], a0; mov.u32 %r0, in_shared; cvt.u64.u32 %d0, in_shared;"
    code += "cvta.shared.u64 %d0, %d0;" * (not space)
    return f"{code} {form.name} {register}, {register}, 0; ld{space}.b32 z0, [{register}];", ["b32"], ["b32"]


def exchange(synchronize, source="neighbour"):
    """Read another thread's value, after the instructions that make this safe."""
    return f"st.shared.b32 [in_shared], a0; {synchronize} ld.shared.b32 z0, [{source}]; bar.sync 0;"


def barrier(form):
    if form.name == "bar.arrive":
        code = "setp.lt.u32 %p0, %t, 64; @!%p0 bar.sync 1, 128; @%p0 bar.arrive 1, 128; bar.sync 0; mov.b32 z0, %t;"
        return code, ["b32"], []
    if "warp" in form:
        return "xor.b32 %r0, in_shared, 16;" + exchange("bar.warp.sync -1;", "%r0"), ["b32"], ["b32"]
    if "cluster" in form:
        aligned = ".aligned" * ("aligned" in form)
        pair = [form.name, f"barrier.cluster.wait{aligned}"]
        pair = pair if "arrive" in form else [f"barrier.cluster.arrive{aligned}", form.name]
        return exchange(f"fence.acq_rel.cluster; {pair[0]}; {pair[1]};"), ["b32"], ["b32"]
    if "red" in form:
        vote = "mul.lo.u32 %r0, %b, 16; setp.lt.u32 %p0, %t, %r0;"
        return vote + exchange(f"{form.name} z1, 0, %p0;"), ["b32", form.types[0]], ["b32"]
    return exchange(f"{form.name} 0;"), ["b32"], ["b32"]


def across_lanes(form):
    """Once with the whole warp, and once with each half as its own group."""
    halves = "and.b32 %r0, %t, 16; shl.b32 %r0, 0xffff, %r0;"
    source, prepare = "a0", ""
    if form.opcode == "vote":
        source, prepare = (
            "%p0",
            "shr.u32 %r1, %i, 5; rem.u32 %r1, %r1, 33; and.b32 %r2, a0, 31; setp.lt.u32 %p0, %r2, %r1;",
        )
    code = f"{prepare} {form.name} z0, {source}, -1; {halves} {form.name} z1, {source}, %r0;"
    return code, [form.types[0]] * 2, ["u32" if prepare else form.types[0]]


def shuffle(form):
    clamp = 0 if "up" in form else 31
    code = f"""mad.lo.u32 a0, %i, 65537, a0; and.b32 a2, a2, 0x1f1f; {form.name} z0|z1, a0, a1, a2, -1;
        {form.name} z2, a0, 5, {clamp}, -1; {form.name} z3, a0, a1, {0x1800 | clamp}, -1;"""
    return code, ["b32", "pred", "b32", "b32"], ["b32"] * 3


def multiply(form):
    a, b, c = fragment_sizes(form)
    types = [f"exact_{name}" if name[0] in "fbte" else "b32" for name in form.types[1:]]
    fragments = [f"{{{names(*each)}}}" for each in (("z", c), ("a", a), ("a", b, a), ("a", c, a + b))]
    return f"{form.name} {', '.join(fragments)};", ["b32"] * c, [types[0]] * a + [types[1]] * b + [types[2]] * c


def load_matrices(form):
    count = int(form.pick(("x1", "x2", "x4"))[1])
    address = "neighbour" if "shared" in form else "%d0"
    code = f"""mad.lo.u64 a0, a1, 0x123456789abcdef1, a0; xor.b64 a1, a1, a0; st.shared.v2.b64 [in_shared], {{a0, a1}};
        bar.sync 0; cvt.u64.u32 %d0, neighbour; cvta.shared.u64 %d0, %d0;
        {form.name} {{{names("z", count)}}}, [{address}]; bar.sync 0;"""
    return code, ["b32"] * count, ["b64"] * 2


def store_matrices(form):
    count = int(form.pick(("x1", "x2", "x4"))[1])
    mixes = "".join(f"mad.lo.u32 a{index}, %i, {65537 + 2 * index}, a{index};" for index in range(count))
    code = f"""st.shared.v2.b64 [in_shared], {{0, 0}}; bar.sync 0; {mixes}
        {form.name} [neighbour], {{{names("a", count)}}}; bar.sync 0;
        ld.shared.v2.b64 {{z0, z1}}, [in_shared]; bar.sync 0;"""
    return code, ["b64"] * 2, ["b32"] * count


def copy(form):
    """Copy each width whole, in part and not at all, and wait in this form's way."""
    wait = "cp.async.wait_all;" if "wait_all" in form else "cp.async.commit_group; cp.async.wait_group 0;"
    code, count = "st.global.v2.b64 [in_global], {a0, a1}; membar.gl; setp.lt.u32 %p0, %t, 50;", 0
    for cache, width in (("ca", 4), ("ca", 8), ("ca", 16), ("cg", 16)):
        for limit in ("", ", %r0", ", %p0"):
            code += f"""st.shared.v2.b64 [in_shared], {{a1, a0}}; rem.u32 %r0, %t, {width + 1};
                cp.async.{cache}.shared.global [in_shared], [in_global], {width}{limit}; {wait}
                ld.shared.v2.b64 {vector("z", 2, count)}, [in_shared];"""
            count += 2
    return code, ["b64"] * count, ["b64"] * 2


def mbarrier(form):
    """The whole life of one mbarrier for each thread."""
    label = f"poll_{form.name.split('.')[1]}"
    code = f"""mbarrier.init.shared.b64 [in_shared], 1; mbarrier.arrive.expect_tx.shared.b64 %d0, [in_shared], 0;
        {label}: mbarrier.try_wait.parity.acquire.cluster.shared.b64 %p0, [in_shared], 0; @!%p0 bra {label};
        selp.b32 z0, a0, 0, %p0; mbarrier.inval.shared.b64 [in_shared];"""
    return code, ["b32"], ["b32"]


def around(instruction):
    """For an instruction with no result: what is stored before it is still there after it."""
    return f"st.global.b32 [in_global], a0; {instruction}; ld.global.b32 z0, [in_global];", ["b32"], ["b32"]


TEMPLATES = {
    "ld": load,
    "st": store,
    "atom": atomic,
    "red": atomic,
    "mov": move,
    "cvta": window,
    "mapa": map_address,
    "bar": barrier,
    "barrier": barrier,
    "vote": across_lanes,
    "redux": across_lanes,
    "shfl": shuffle,
    "mma": multiply,
    "ldmatrix": load_matrices,
    "stmatrix": store_matrices,
    "cp": lambda form: around(f"{form.name} [in_global], 16") if "prefetch" in form.name else copy(form),
    "mbarrier": mbarrier,
    "lop3": lambda form: (
        "".join(f"lop3.b32 z{index}, a0, a1, a2, {table};" for index, table in enumerate((0, 0xEA, 0x96, 0x1B, 0xFF))),
        ["b32"] * 5,
        ["b32"] * 3,
    ),
    "activemask": lambda form: ("bar.warp.sync -1; activemask.b32 z0;", ["b32"], []),
    "griddepcontrol": lambda form: around(form.name),
    "fence": lambda form: around(form.name),
    "membar": lambda form: around(form.name),
    "prefetch": lambda form: around(f"{form.name} [in_global]"),
    "nanosleep": lambda form: around("nanosleep.u32 10"),
    "createpolicy": lambda form: around(f"{form.name} %d0, 1.0; st.global.L2::cache_hint.b32 [in_global], 7, %d0"),
    "trap": lambda form: around("@never trap"),
    "call": lambda form: around(
        "{ .param .b64 f; .param .b64 v; .param .b32 s; st.param.b64 [f], 0; st.param.b64 [v], 0;"
        "@never call (s), vprintf, (f, v); } mov.b32 %r0, 0"
    ),
}


def case_of(name):
    form = lookup(name)
    template = TEMPLATES.get(form.opcode) or (
        pure if form.row.signature else {"div": divide, "rem": divide}[form.opcode]
    )
    return Case(name, *template(form))


def qualified_cases():
    """Each qualifier of memory instructions, in each instruction that takes it."""
    scoped = {"ld": ("relaxed", "acquire"), "st": ("relaxed", "release"), "red": ("relaxed", "release")}
    scoped["atom"] = ("relaxed", "acquire", "release", "acq_rel")
    for opcode, orders in scoped.items():
        ending = "add.u32" if opcode in ("atom", "red") else "b32"
        yield from (
            case_of(f"{opcode}.{order}.{scope}.global.{ending}") for order in orders for scope in sorted(SCOPES)
        )
    yield from (case_of(f"{opcode}.volatile.{space}.b32") for opcode in ("ld", "st") for space in ("global", "shared"))
    for hint in sorted(CACHE_HINTS - {"nc", "L2::cache_hint"}):
        opcode = "st" if hint in ("wb", "wt") else "ld"
        yield case_of("ld.weak.global.b32" if hint == "weak" else f"{opcode}.global.{hint}.b32")
    yield Case("ld.global.nc.b32", "ld.global.nc.b32 z0, [%source];", ["b32"], ["b32"])


def special_register_cases():
    registers = [f"{name}.{axis}" for name in ("tid", "ntid", "ctaid", "nctaid", "cluster_nctaid") for axis in "xyz"]
    registers += ["laneid", "cluster_ctarank", "cluster_nctarank", "dynamic_smem_size"]
    registers += [f"lanemask_{name}" for name in ("eq", "lt", "le", "gt", "ge")]
    return [Case(f"%{register}", f"mov.u32 z0, %{register};", ["u32"], []) for register in registers]


HOPPER_ONLY = re.compile(
    r"wgmma|tensor|bulk.(commit|wait)|setmaxnreg|elect|cvta.param|mbarrier.(arrive.shared|try_wait.parity.shared)"
)
MIXED_PRECISION = [  # from sm_100, so they are compared with the forms that an H100 has
    name for row in ROWS for name in row.names() if re.fullmatch(r"(add|sub|fma)\..*f32\.b?f16", name)
]


def all_cases():
    """Those that need a target of their own are in `warpgroups.py` and `bulk_copies.py`."""
    plain = [name for row in ROWS for name in row.names() if not HOPPER_ONLY.search(name)]
    plain = [name for name in plain if name not in MIXED_PRECISION]
    return [*map(case_of, plain), *qualified_cases(), *special_register_cases()]


def build(cases):
    """Give one kernel for all the cases, and its arrays. Each input and each output is a row of 64-bit words."""
    rows, body, written = {}, PROLOGUE, 0
    for case in cases:
        lines = []
        for letter, types in (("a", case.inputs), ("z", case.outputs)):
            lines += [f".reg .{'pred' if t == 'pred' else f'b{bits_of(t)}'} {letter}{i};" for i, t in enumerate(types)]
        for index, name in enumerate(case.inputs):
            address = f"[%source+{8 * LANES * rows.setdefault((name, index), len(rows))}]"
            as_predicate = f"ld.global.b32 %r0, {address}; setp.ne.b32 a{index}, %r0, 0;"
            lines.append(as_predicate if name == "pred" else f"ld.global.b{bits_of(name)} a{index}, {address};")
        lines.append(case.code)
        for index, name in enumerate(case.outputs):
            address, written = f"[%target+{8 * LANES * written}]", written + 1
            as_predicate = f"selp.b32 %r0, 1, 0, z{index}; st.global.b32 {address}, %r0;"
            lines.append(as_predicate if name == "pred" else f"st.global.b{bits_of(name)} {address}, z{index};")
        body += "{ " + re.sub(r"\s+", " ", " ".join(lines)) + " }\n"
    arrays = {
        "inputs": np.array([operand(*key) for key in rows] or [operand("b32", 0)]),
        "outputs": np.zeros((written, LANES), np.uint64),
        "scratch": np.zeros((LANES, 2), np.uint64),
    }
    ptx = kernel(body, " ".join(arrays), THREADS, declarations=DECLARATIONS)
    return ptx.replace("scratch)", "scratch, .param .align 16 .b8 pattern[32])"), arrays | {
        "pattern": bytes(range(117, 149))
    }


_CASES = all_cases()
CHUNKS = [_CASES[start : start + 96] for start in range(0, len(_CASES), 96)]
