"""Loading machine code onto a GPU through the CUDA driver."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from torch_tiles.errors import LaunchError

_DEFAULT_SHARED_BYTES = 48 << 10
_PORTABLE_CLUSTER_BLOCKS = 8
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


def load_function(image: bytes, name: str, device_index: int, shared_bytes: int, num_ctas: int) -> LoadedFunction:
    """Load a kernel into the context that PyTorch uses for the device, whichever is current on this thread."""
    context, attributes = _primary_context(device_index), api().CUfunction_attribute
    _call("cuCtxPushCurrent", context)
    try:
        function = _call("cuModuleGetFunction", _call("cuModuleLoadData", image), name.encode())
        if shared_bytes > _DEFAULT_SHARED_BYTES:
            attribute = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _call("cuFuncSetAttribute", function, attribute, shared_bytes)
        if num_ctas > _PORTABLE_CLUSTER_BLOCKS:
            _call("cuFuncSetAttribute", function, attributes.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)
    finally:
        _call("cuCtxPopCurrent")
    return LoadedFunction(int(context), int(function))
