"""The target's interface, on IR built by hand so that no front-end check gets there first."""

import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import torch_tiles as tt
import torch_tiles.language as tl
from torch_tiles import ir
from torch_tiles.codegen import nvptx
from torch_tiles.codegen.nvptx import compiler, libdevice
from torch_tiles.errors import CompilationError, Location, ResourceError
from torch_tiles.ir.types import float32, float64, int32
from torch_tiles.runtime.assembler import assemble_later


def kernel(transform=lambda builder, x: x, name="kernel", size=128, file="kernels.py", **options):
    """Stores `transform` of a tile back in its place."""
    builder = ir.Builder(name, [ir.Parameter("x", ir.PointerType(float32), 16)], ir.Options(**options))
    builder.location = Location(file, 7, name)
    base = builder.value("broadcast", builder.block.arguments[0], shape=(size,))
    pointers = builder.value("offset", base, builder.value("arange", start=0, size=size))
    loaded = builder.value("load", pointers)
    builder.location = Location(file, 8, name)
    builder.op("store", pointers, transform(builder, loaded))
    return builder.function


def logarithm(builder, x):
    return builder.value("math", x, function="log")


def assembles(compiled):
    return assemble_later(compiled.ptx, compiled.name).result().registers > 0


def test_the_result_pickles_and_the_function_is_left_alone():
    function = kernel(num_warps=2, num_ctas=4, maxnreg=32)
    before = ir.print_function(function)
    compiled = nvptx.compile_function(function, 90)
    assert pickle.loads(pickle.dumps(compiled)) == compiled
    assert ir.print_function(function) == before
    assert (compiled.threads, compiled.num_ctas) == (64, 4)
    assert {".reqntid 64", ".reqnctapercluster 4, 1, 1", ".maxnreg 32"} <= set(compiled.ptx.splitlines())


@pytest.mark.parametrize("arch", [80, 86, 89, 90, 100, 120, 121])
def test_every_architecture_assembles(arch):
    compiled = nvptx.compile_function(kernel(logarithm), arch)
    assert f".target sm_{arch}\n" in compiled.ptx
    assert assembles(compiled)


def test_threads_compile_the_same_code():
    with ThreadPoolExecutor(4) as pool:
        results = set(pool.map(lambda _: nvptx.compile_function(kernel(logarithm), 90), range(8)))
    assert len(results) == 1


@pytest.mark.parametrize("name", ["<lambda>", "größe", "_", "vprintf", "WARP_SZ", "sqrt", "1st"])
def test_any_name_and_file_assemble(name):
    compiled = nvptx.compile_function(kernel(name=name, file=f'/a "b"\\\n/{name}.py'), 90)
    assert f".entry {compiled.name}(" in compiled.ptx
    assert assembles(compiled)


def test_instructions_carry_their_source_line():
    ptx = nvptx.compile_function(kernel(), 90).ptx
    lines = [re.findall(r"\.loc\s+1 (\d+)", ptx[: ptx.index(name)])[-1] for name in ("ld.global", "st.global")]
    assert lines == ["7", "8"]
    assert re.search(r'\.file\s+1 "kernels.py"', ptx)


def gather(builder, x):
    return builder.value("gather", x, builder.value("cast", x, to=int32), axis=0)


@pytest.mark.parametrize(
    ("function", "arch", "message"),
    [
        (kernel(num_warps=64), 90, "2048 threads, and a block has 1024"),
        (kernel(num_ctas=2), 89, "num_ctas=2 .* sm_89"),
        (kernel(num_ctas=32), 90, "num_ctas=32 .* the 16"),
        (kernel(size=1 << 20), 90, "8192 elements, and the limit is 2048"),
        (kernel(gather, size=1 << 15, num_warps=32), 86, "131072 bytes of shared memory, and sm_86 has 101376"),
    ],
)
def test_what_does_not_fit_is_refused_with_both_amounts(function, arch, message):
    with pytest.raises(ResourceError, match=message):
        nvptx.compile_function(function, arch)


def test_an_old_architecture_is_refused():
    with pytest.raises(CompilationError, match="sm_75 is too old"):
        nvptx.compile_function(kernel(), 75)


def with_assembly(text, constraints, dtype=float32):
    def transform(builder, x):
        attributes = {"asm": text, "constraints": constraints, "dtypes": (dtype,), "pack": 1, "pure": True}
        return builder.value("cast", builder.value("inline_asm", x, **attributes), to=float32)

    return kernel(transform)


@pytest.mark.parametrize(
    ("text", "constraints", "dtype", "message"),
    [
        ("mov.b32 $0, $1;", "=r", float32, "1 constraints for 2 registers"),
        ("mov.b32 $0, $1;", "=r,m", float32, "'m' cannot stand"),
        ("mov.b32 $0, $1;", "r,=r", float32, "'r' cannot stand"),
        ("mov.b32 $0, $1;", "=r,1", float32, "'1' cannot stand"),
        ("mov.b32 $0, $1;", "=r,h", float32, "too narrow"),
        ("mov.b32 $0, $1;", "=b,r", float32, "too narrow"),
        ("mov.b32 $0, $1;", "=r,r", float64, "too narrow"),
        ("mov.b32 $0, $2;", "=r,r", float32, "names no operand"),
        ("mov.b32 $0, ${1:q};", "=r,r", float32, "names no operand"),
        ("mov.b32 $0, $x; $(", "=r,r", float32, "names no operand"),
        ("mov.b32 $0, $1;\0", "=r,r", float32, "ASCII"),
    ],
)
def test_assembly_that_would_end_llvm_is_refused(text, constraints, dtype, message):
    with pytest.raises(CompilationError, match=f"(?s){message}.*kernels.py:8"):
        nvptx.compile_function(with_assembly(text, constraints, dtype), 90)


@pytest.mark.parametrize("constraints", ["=r,r", "=f,f", "=&r,f,~{memory}", "=f,0"])
def test_assembly_takes_any_register_that_is_wide_enough(constraints):
    assert assembles(nvptx.compile_function(with_assembly("mov.b32 $0, ${1};", constraints), 90))


@pytest.mark.parametrize(
    ("symbol", "message"),
    [
        ("__nv_nothing", "no function"),
        ("llvm.exp.f32", "no function"),
        ("__nv_sin", r"is double \(double\), not float"),
    ],
)
def test_a_call_that_libdevice_cannot_serve_is_refused(symbol, message):
    function = kernel(lambda builder, x: builder.value("extern", x, symbol=symbol, dtypes=(float32,)))
    with pytest.raises(CompilationError, match=message):
        nvptx.compile_function(function, 90)


@pytest.mark.parametrize(("content", "message"), [(None, "is not at"), (b"text", "is no LLVM bitcode")])
def test_libdevice_is_needed_only_by_kernels_that_call_it(monkeypatch, tmp_path, content, message):
    path = tmp_path / "libdevice.bc"
    if content:
        path.write_bytes(content)
    monkeypatch.setenv(libdevice.PATH_VARIABLE, str(path))
    assert nvptx.libdevice_path() == path
    assert assembles(nvptx.compile_function(kernel(), 90))
    with pytest.raises(CompilationError, match=f"(?s){message}.*pip install nvidia-nvvm"):
        nvptx.compile_function(kernel(logarithm), 90)


def test_invalid_llvm_ir_raises_and_leaves_the_process_alive(monkeypatch):
    emit_kernel = compiler.emit_kernel

    def out_of_order(*args):
        context = emit_kernel(*args)
        instructions = context.builder.block.instructions
        instructions[:-1] = instructions[-2::-1]
        return context

    @tt.jit
    def kernel(p):
        tl.store(p, tl.load(p) * 3 + 5)

    monkeypatch.setattr(compiler, "emit_kernel", out_of_order)
    with pytest.raises(RuntimeError, match="does not dominate"):
        kernel.compile(torch.zeros(1), target="sm_90")


def summed(builder, x):
    with builder.region([ir.TileType(float32)] * 2) as combiner:
        builder.op("yield", builder.value("add", *combiner.arguments))
    return builder.value("broadcast", builder.op("reduce", x, regions=[combiner], axis=0).result, shape=x.shape)


def test_a_dump_has_every_stage_and_says_why_a_barrier_stands(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_TILES_DUMP", str(tmp_path))
    compiled = nvptx.compile_function(kernel(summed), 90)
    stages = {path.stem[3:]: path.read_text() for path in sorted(tmp_path.glob("*/*"))}
    assert list(stages) == ["tile_ir", *(each.__name__ for each in compiler.PASSES), "emitted", "optimized", "ptx"]
    assert "layout 0: [128]; registers ; lanes 2 along 0 by 1" in stages["assign_layouts"]
    reason = "place_barriers: a shared read by reduce on line 8 follows a shared write by reduce on line 8"
    assert (reason in stages["allocate_shared"], reason in stages["place_barriers"]) == (False, True)
    assert f"bar.sync 0; // {reason}" in stages["ptx"] == compiled.ptx


def test_the_verifier_names_the_pass_that_broke_a_layout(monkeypatch):
    def lose_a_layout(kernel):
        del kernel.layouts[kernel.body.ops[0].result]

    monkeypatch.setattr(compiler, "PASSES", (*compiler.PASSES, lose_a_layout))
    with pytest.raises(CompilationError, match="has no layout") as error:
        nvptx.compile_function(kernel(), 90)
    assert error.value.__notes__[0].startswith("after the pass lose_a_layout")
