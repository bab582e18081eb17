"""Loading machine code onto a GPU through the CUDA driver."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch_tiles.devices import WARP_SIZE
from torch_tiles.errors import LaunchError

_DEFAULT_SHARED_BYTES = 48 << 10
_PORTABLE_CLUSTER_BLOCKS = 8
_EMPTY_KERNEL = b".version 7.8\n.target sm_90\n.address_size 64\n.visible .entry empty() { ret; }\n\0"
_ENTRY_POINT_VERSION = 12000  # the launch stub calls the driver with the signatures of CUDA 12.0


class LoadedFunction(NamedTuple):
    """Driver handles. Modules stay loaded for good, since a captured CUDA graph may outlive any Python object."""

    context: int
    function: int


@functools.cache
def api() -> Any:
    try:
        from cuda.bindings import driver

        (status,) = driver.cuInit(0)
    except (ImportError, RuntimeError) as error:
        raise LaunchError(
            f"cannot load the CUDA driver: {error}\n  hint: install NVIDIA's driver, and pip install cuda-bindings"
        ) from error
    if status != driver.CUresult.CUDA_SUCCESS:
        raise LaunchError(f"the CUDA driver does not start: {status.name}\n  hint: check that nvidia-smi sees a GPU")
    return driver


def failure(status: int, action: str) -> LaunchError:
    code = api().CUresult(status)
    _, description = api().cuGetErrorString(code)
    return LaunchError(f"{action} failed with {code.name}: {(description or b'').decode()}")


def _call(name: str, *arguments: Any) -> Any:
    status, *results = getattr(api(), name)(*arguments)
    if int(status):
        raise failure(int(status), name)
    return results[0] if results else None


def entry_point(name: str) -> int:
    """The address of a driver function, in the form for which stream 0 is the legacy default stream, as in PyTorch."""
    legacy_stream = int(api().CUdriverProcAddress_flags.CU_GET_PROC_ADDRESS_LEGACY_STREAM)
    if not (address := _call("cuGetProcAddress", name.encode(), _ENTRY_POINT_VERSION, legacy_stream)):
        raise LaunchError(f"the CUDA driver has no {name}\n  hint: install a driver for CUDA 12 or newer")
    return int(address)


@functools.cache
def _primary_context(device_index: int) -> Any:
    return _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", device_index))


@contextmanager
def _in_context_of(device_index: int) -> Iterator[Any]:
    """The context that PyTorch uses for the device, whichever is current on this thread."""
    context = _primary_context(device_index)
    _call("cuCtxPushCurrent", context)
    try:
        yield context
    finally:
        _call("cuCtxPopCurrent")


def load_function(image: bytes, name: str, device_index: int, shared_bytes: int, num_ctas: int) -> LoadedFunction:
    """`image` is machine code, or PTX for the driver to compile."""
    attributes = api().CUfunction_attribute
    with _in_context_of(device_index) as context:
        function = _call("cuModuleGetFunction", _call("cuModuleLoadData", image), name.encode())
        if shared_bytes > _DEFAULT_SHARED_BYTES:
            attribute = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _call("cuFuncSetAttribute", function, attribute, shared_bytes)
        if num_ctas > _PORTABLE_CLUSTER_BLOCKS:
            _call("cuFuncSetAttribute", function, attributes.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)
    return LoadedFunction(int(context), int(function))


def largest_cluster(device_index: int, shared_bytes: int) -> int:
    """The driver answers only for a kernel. This one's blocks take all `shared_bytes`, and so a multiprocessor each."""
    probe = load_function(_EMPTY_KERNEL, "empty", device_index, shared_bytes, 2 * _PORTABLE_CLUSTER_BLOCKS)
    config = api().CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = 2 * _PORTABLE_CLUSTER_BLOCKS, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ, config.sharedMemBytes = WARP_SIZE, 1, 1, shared_bytes
    with _in_context_of(device_index):
        return max(1, _call("cuOccupancyMaxPotentialClusterSize", probe.function, config))
