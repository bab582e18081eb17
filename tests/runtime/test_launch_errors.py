import dataclasses

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import torch_tiles as tt
import torch_tiles.language as tl
from tests.runtime.samples import axpy, put
from torch_tiles.errors import ResourceError
from torch_tiles.runtime import Target


@pytest.fixture
def good():
    """Arguments that have been launched once, so that each bad launch has a cached one to be mistaken for."""
    arguments = {"x": torch.zeros(4), "y": torch.zeros(4), "out": torch.zeros(4), "a": 1.0, "n": 4}
    axpy[(1,)](**arguments)
    return arguments


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": torch.zeros(4, device="meta")}, "'y' is on meta"),
        ({"y": torch.zeros(4, dtype=torch.complex64)}, "'y' has dtype torch.complex64"),
        ({"y": torch.zeros(4).to_sparse()}, "'y' is a tensor with no memory"),
        ({"y": np.zeros(4)}, "'y' is a ndarray"),
        ({"y": (torch.zeros(4), np.zeros(4))}, r"'y\[1\]' is a ndarray"),
        ({"n": 2**64}, "'n' is 18446744073709551616, which does not fit"),
        ({"BLOCK": torch.tensor(4)}, "'BLOCK' is annotated as tl.constexpr but was given a tensor"),
        ({"BLOK": 4}, "no argument 'BLOK'; accepted are x, y"),
        ({"ir_override": "axpy.ptx"}, "ir_override='axpy.ptx' is a Triton option"),
        ({"num_warps": 33}, "num_warps is 33; it must be from 1 to 32"),
        ({"num_ctas": 3}, r"num_ctas is 3; it must be one of \(1, 2, 4"),
        ({"maxnreg": 999}, "maxnreg is 999; it must be from 16 to 255"),
    ],
)
def test_a_wrong_argument_is_named(good, change, message):
    with pytest.raises(tt.LaunchError, match=f"axpy: .*{message}"):
        axpy[(1,)](**good | change)


def test_tritons_switches_that_change_nothing_are_accepted(good):
    plain = axpy[(1,)](**good)
    for _ in range(2):
        assert axpy[(1,)](**good, debug=True, launch_pdl=False, launch_cooperative_grid=False) is plain


def test_a_wrong_number_of_arguments(good):
    with pytest.raises(tt.LaunchError, match="'n' is missing"):
        axpy[(1,)](*list(good.values())[:-1])
    with pytest.raises(tt.LaunchError, match=r"takes 6 arguments .* given 7"):
        axpy[(1,)](*good.values(), 128, 0)


@pytest.mark.filterwarnings("ignore:Accessing the data pointer")
def test_a_fake_tensor_is_not_taken_for_a_null_pointer():
    with pytest.raises(tt.LaunchError, match=r"'out' is .* with no memory"):
        put[(1,)](FakeTensorMode().from_tensor(torch.zeros(1)), 1.0)


def test_tensors_on_two_devices(gpu, good):
    with pytest.raises(tt.LaunchError, match="'y' is on cpu, but 'x' is on cuda:0"):
        axpy[(1,)](**good | {"x": good["x"].to(gpu)})


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        (4, "tuple of one to three integers"),
        (None, "tuple of one to three integers"),
        ((), "tuple of one to three integers"),
        ((1, 1, 1, 1), "tuple of one to three integers"),
        (lambda meta: None, "tuple of one to three integers"),
        ((2.0,), "axis 0 of the grid must be an integer, not 2.0"),
        ((-1,), "axis 0 of the grid is -1"),
        ((2**31,), "axis 0 of the grid is 2147483648"),
        ((1, 65536), "axis 1 of the grid is 65536"),
    ],
)
def test_a_wrong_grid(good, grid, message):
    with pytest.raises(tt.LaunchError, match=message):
        axpy[grid](**good)


def test_a_value_must_fit_its_annotation():
    @tt.jit
    def narrow(out, value: tl.int8):
        tl.store(out, value)

    narrow[(1,)](torch.zeros(1), 3)
    for kind in (tt.LaunchError, OverflowError):
        with pytest.raises(kind, match="'value' is 131, which does not fit in int8"):
            narrow[(1,)](torch.zeros(1), 131)
    with pytest.raises(tt.LaunchError, match="'value' is annotated as int8 but was given"):
        narrow[(1,)](torch.zeros(1), 0.5)


def test_unknown_names_list_the_known_ones(good):
    with pytest.raises(ValueError, match="the targets are cpu, sm_80"):
        axpy.compile(**good, target="sm_70")
    with pytest.warns(UserWarning, match="no parameter 'm'"):
        tt.jit(do_not_specialize=["m"])(axpy.fn)


def test_cpu_code_has_no_ptx(good):
    with pytest.raises(ValueError, match='target="sm_90"'):
        _ = axpy.compile(**good, target="cpu").ptx


def test_inline_assembly_that_does_not_assemble_is_pointed_at(ptx_device):
    @tt.jit
    def broken(x):
        value = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tl.load(x)], tl.int32, True, 1)
        value = tl.inline_asm_elementwise("frobnicate.b32 $0, $1;", "=r,r", [value], tl.int32, True, 1)
        tl.store(x, value)

    with pytest.raises(tt.CompilationError, match=r"(?s)does not assemble.*inline_asm_elementwise\(\"frobnicate"):
        broken[(1,)](torch.zeros(1, dtype=torch.int32, device=ptx_device))


def test_too_much_shared_memory():
    @tt.jit
    def total(x):
        tl.store(x, tl.sum(tl.load(x + tl.arange(0, 1024)), 0))

    with pytest.raises(ResourceError, match="bytes of shared memory, and sm_90 has 4"):
        total.compile(torch.zeros(1024), target=dataclasses.replace(Target.parse("sm_90"), shared_bytes=4))


def test_a_launched_kernel_names_all_its_arguments():
    @tt.jit
    def variadic(out, *rest):
        tl.store(out, rest[0])

    for start in (lambda *arguments: variadic[(1,)](*arguments), variadic.compile):
        with pytest.raises(tt.LaunchError, match=r"cannot take \*rest"):
            start(torch.zeros(1), 2)
