"""Builds small PTX kernels, and runs them on NumPy arrays in the emulator or on a GPU."""

import re

import numpy as np
from cuda.bindings import nvjitlink

from torch_tiles.emulator import Buffer, Program

HEADER = ".version 8.4\n.target sm_90\n.address_size 64\n"


def kernel(body, parameters="x", threads=64, cluster=1, declarations=""):
    """Wrap a body. Each parameter is a pointer in the register of its name, and `%x_i` points at element `%i` of `x`.

    `%t` is the thread, `%b` the block and `%i` the thread's index in the grid. `%s` points at a shared array of words,
    and `%s_t` at the thread's. `%r0`.., `%d0`.. and `%p0`.. are free.
    """
    names = parameters.split()
    pointers = "".join(
        f".reg .b64 %{name}, %{name}_i; ld.param.b64 %{name}, [{name}]; mad.wide.u32 %{name}_i, %i, 4, %{name};\n"
        for name in names
    )
    return f"""{HEADER}{declarations}
.visible .entry example({", ".join(f".param .u64 .ptr .global .align 1 {name}" for name in names)})
.reqntid {threads}
{f".reqnctapercluster {cluster}, 1, 1" if cluster > 1 else ""}
{{
.reg .b32 %t, %b, %i, %s, %s_t, %r<16>; .reg .b64 %d<8>; .reg .pred %p<4>;
.shared .align 16 .b8 words[{16 * threads}];
mov.u32 %t, %tid.x; mov.u32 %b, %ctaid.x; mad.lo.u32 %i, %b, {threads}, %t;
mov.u32 %s, words; mad.lo.u32 %s_t, %t, 4, %s;
{pointers}{body}
ret;
}}
"""


def aligned(values, dtype=None):
    """Copy values to an array that is aligned as PyTorch's are."""
    values = np.asarray(values, dtype)
    backing = np.empty(values.nbytes + 128, np.uint8)
    array = backing[-backing.ctypes.data % 64 :][: values.nbytes].view(values.dtype).reshape(values.shape)
    array[...] = values
    return array


def _arguments(arguments, addresses):
    return [
        value if name not in addresses else addresses[name].to_bytes(8, "little") for name, value in arguments.items()
    ]


def emulate(ptx, blocks, *, options=None, **arguments):
    """Run on copies of the arrays, and give the copies. Bytes are passed by value."""
    arrays = {name: aligned(value) for name, value in arguments.items() if not isinstance(value, bytes)}
    Program(ptx).launch(
        (blocks, 1, 1),
        _arguments(arguments, {name: array.ctypes.data for name, array in arrays.items()}),
        [Buffer(name, array.ctypes.data, array.nbytes) for name, array in arrays.items()],
        **options or {},
    )
    return arrays


def assemble(ptx):
    handle = nvjitlink.create(1, ["-arch=" + re.search(r"\.target (\w+)", ptx)[1]])
    try:
        nvjitlink.add_data(handle, nvjitlink.InputType.PTX, ptx.encode(), len(ptx.encode()), "example.ptx")
        nvjitlink.complete(handle)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(handle))
        nvjitlink.get_linked_cubin(handle, cubin)
        return bytes(cubin)
    except nvjitlink.nvJitLinkError:
        log = bytearray(nvjitlink.get_error_log_size(handle))
        nvjitlink.get_error_log(handle, log)
        raise AssertionError(log.decode()) from None
    finally:
        nvjitlink.destroy(handle)


def run_on_gpu(ptx, blocks, threads, **arguments):
    import torch
    from cuda.bindings import driver

    def checked(result):
        assert result[0] == driver.CUresult.CUDA_SUCCESS, result[0]
        return result[-1]

    arrays = {name: value for name, value in arguments.items() if not isinstance(value, bytes)}
    tensors = {name: torch.from_numpy(array.copy().view(np.uint8)).cuda() for name, array in arrays.items()}
    torch.cuda.synchronize()
    module = checked(driver.cuModuleLoadData(assemble(ptx)))
    function = checked(driver.cuModuleGetFunction(module, b"example"))
    addresses = {name: tensor.data_ptr() for name, tensor in tensors.items()}
    values = [np.frombuffer(value, np.uint8) for value in _arguments(arguments, addresses)]
    pointers = np.array([value.ctypes.data for value in values], np.uint64)
    checked(driver.cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, 0, pointers.ctypes.data, 0))
    checked(driver.cuCtxSynchronize())
    checked(driver.cuModuleUnload(module))
    return {name: tensor.cpu().numpy().view(arrays[name].dtype) for name, tensor in tensors.items()}
