"""A stand-in for the CUDA driver that keeps its rules about contexts, and records launches."""

import ctypes
import threading
from dataclasses import dataclass, field

from cuda.bindings import driver as bindings

STATUS = bindings.CUresult
ATTRIBUTE = bindings.CUfunction_attribute
HANDLE = ctypes.c_void_p
HANDLE_OUT = ctypes.POINTER(HANDLE)
ATTRIBUTES_OFFSET, ATTRIBUTE_BYTES = 40, 72  # in a CUlaunchConfig, and of a CUlaunchAttribute


@dataclass
class Launch:
    context: int
    grid: tuple
    block: tuple
    shared_bytes: int
    stream: int
    arguments: list
    attributes: list = field(default_factory=list)


class FakeDriver:
    CUresult, CUfunction_attribute = STATUS, ATTRIBUTE
    CUdriverProcAddress_flags, CUlaunchConfig = bindings.CUdriverProcAddress_flags, bindings.CUlaunchConfig
    largest_cluster = 16

    def __init__(self):
        self.launches, self.attributes, self.argument_sizes = [], {}, []
        self.launch_status = self.load_status = STATUS.CUDA_SUCCESS
        self._threads, self._owners = threading.local(), {}
        launch_types = (HANDLE, *[ctypes.c_uint] * 7, HANDLE, HANDLE_OUT, HANDLE)
        sizes, counts = ctypes.POINTER(ctypes.c_uint64), ctypes.POINTER(ctypes.c_uint)
        map_types = (HANDLE, ctypes.c_int, ctypes.c_uint, HANDLE, sizes, sizes, counts, counts, *[ctypes.c_int] * 4)
        self._entry_points = {
            b"cuTensorMapEncodeTiled": ctypes.CFUNCTYPE(ctypes.c_int, *map_types)(self._encode),
            b"cuCtxGetCurrent": ctypes.CFUNCTYPE(ctypes.c_int, HANDLE_OUT)(self._get_current),
            b"cuCtxPushCurrent": ctypes.CFUNCTYPE(ctypes.c_int, HANDLE)(lambda c: int(self.cuCtxPushCurrent(c)[0])),
            b"cuCtxPopCurrent": ctypes.CFUNCTYPE(ctypes.c_int, HANDLE_OUT)(lambda _: int(self.cuCtxPopCurrent()[0])),
            b"cuLaunchKernel": ctypes.CFUNCTYPE(ctypes.c_int, *launch_types)(self._launch),
            b"cuLaunchKernelEx": ctypes.CFUNCTYPE(ctypes.c_int, HANDLE, HANDLE, HANDLE_OUT, HANDLE)(self._launch_ex),
        }

    @staticmethod
    def context_of(device_index):
        return 0x7F00_0000_1000 + device_index

    @property
    def stack(self):
        return vars(self._threads).setdefault("contexts", [])

    def cuGetProcAddress(self, name, version, flags):
        return STATUS.CUDA_SUCCESS, ctypes.cast(self._entry_points[name], HANDLE).value, 0

    def cuGetErrorString(self, status):
        return STATUS.CUDA_SUCCESS, b"the driver's own words"

    def cuDeviceGet(self, index):
        return STATUS.CUDA_SUCCESS, bindings.CUdevice(index)

    def cuDevicePrimaryCtxRetain(self, device):
        return STATUS.CUDA_SUCCESS, bindings.CUcontext(self.context_of(int(device)))

    def cuCtxPushCurrent(self, context):
        self.stack.append(int(context))
        return (STATUS.CUDA_SUCCESS,)

    def cuCtxPopCurrent(self):
        return STATUS.CUDA_SUCCESS, bindings.CUcontext(self.stack.pop())

    def cuModuleLoadData(self, image):
        assert image.startswith(b"\x7fELF") or (b".entry" in image and image.endswith(b"\0"))
        self.image = image
        return self.load_status, bindings.CUmodule(1)

    def cuModuleGetFunction(self, module, name):
        assert b".text." + name + b"\0" in self.image or b".entry " + name + b"(" in self.image
        handle = 0x7F00_0000_2000 + len(self._owners)
        self._owners[handle] = self.stack[-1]
        return STATUS.CUDA_SUCCESS, bindings.CUfunction(handle)

    def cuOccupancyMaxPotentialClusterSize(self, function, config):
        assert self.stack[-1] == self._owners[function]
        return STATUS.CUDA_SUCCESS, self.largest_cluster

    def cuFuncSetAttribute(self, function, attribute, value):
        self.attributes[attribute] = value
        return (STATUS.CUDA_SUCCESS,)

    def _encode(self, target, element, rank, address, sizes, strides, box, steps, interleave, swizzle, promotion, fill):
        """A map holds its fields as text."""
        if target % 64 or address % 16 or any(stride % 16 for stride in strides[: rank - 1]):
            return int(STATUS.CUDA_ERROR_INVALID_VALUE)
        fields = repr((element, address, sizes[:rank], strides[: rank - 1], box[:rank], swizzle, fill))
        ctypes.memmove(target, fields.encode().ljust(128), 128)
        return 0

    def _get_current(self, out):
        out[0] = self.stack[-1] if self.stack else None
        return 0

    def _launch(self, function, x, y, z, block_x, block_y, block_z, shared_bytes, stream, arguments, extra):
        if self.stack[-1:] != [self._owners[function]]:
            return int(STATUS.CUDA_ERROR_INVALID_CONTEXT)
        values = [ctypes.string_at(arguments[i], size) for i, size in enumerate(self.argument_sizes)]
        self.launches.append(
            Launch(self.stack[-1], (x, y, z), (block_x, block_y, block_z), shared_bytes, stream, values)
        )
        return int(self.launch_status)

    def _launch_ex(self, address, function, arguments, extra):
        """Reads the records through NVIDIA's own definitions of them."""
        config = bindings.CUlaunchConfig(_ptr=address)
        sizes = [getattr(config, f"{kind}Dim{axis}") for kind in ("grid", "block") for axis in "XYZ"]
        status = self._launch(function, *sizes, config.sharedMemBytes, int(config.hStream), arguments, extra)
        first = ctypes.c_void_p.from_address(address + ATTRIBUTES_OFFSET).value
        for place in range(config.numAttrs):
            attribute = bindings.CUlaunchAttribute(_ptr=first + place * ATTRIBUTE_BYTES)
            self.launches[-1].attributes.append((attribute.id.name, attribute.value.cooperative))  # any int field
        return status
