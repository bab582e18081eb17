"""For each target, the function `launch(grid_x, grid_y, grid_z, *run_time_arguments)`. None checks its arguments."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from torch_tiles.errors import LaunchError
from torch_tiles.ir import ElementType, Parameter, types
from torch_tiles.runtime import cuda_driver
from torch_tiles.runtime.launch import tensor_maps
from torch_tiles.runtime.launch.builtin import define
from torch_tiles.runtime.launch.pointer_tables import listed_storages
from torch_tiles.runtime.launch.stub import COOPERATIVE, DEPENDENT_LAUNCH, PACKET_HEADER, launch_stub
from torch_tiles.runtime.launch.threads import thread_counter
from torch_tiles.runtime.target import emulation
from torch_tiles.torch_internals import launching

if TYPE_CHECKING:
    from torch_tiles.codegen.cpu import CpuKernel
    from torch_tiles.codegen.nvptx import PtxKernel

Launcher = Callable[..., None]


class Launchers(NamedTuple):
    for_tensors: Launcher
    make_for_addresses: Callable[[], Launcher] | None = None  # the emulator needs the tensors, to know their storages
    make_packer: Callable[[], Callable[..., bytes | None]] | None = None  # on a GPU


_MOST_COOPERATIVE_THREADS = 256  # more than a GPU has multiprocessors, and few enough for a process to start
_HALF_TYPES: dict[ElementType, torch.dtype] = {types.float16: torch.float16, types.bfloat16: torch.bfloat16}


def _half_bits(number: float, dtype: torch.dtype) -> int:
    return int(torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype).view(torch.uint16))


def _slot_format(element: ElementType) -> str:
    """How `struct` packs an argument into 8 bytes, of which the kernel reads the first."""
    if element in (types.float32, types.float64):
        return "f4x" if element == types.float32 else "d"
    # The codes for size_t convert faster than those for long long.
    return "n" if isinstance(element, types.DType) and element.is_int_signed() else "N"


def _define_launch(parameters: Sequence[Parameter], statement: str, packed: bool, **names: Any) -> Launchers:
    """Launch functions around one statement, in which {arguments} stands for the addresses and numbers."""
    formals = [f"a{i}" for i in range(len(parameters))]
    numbers = list(formals)
    for i, parameter in enumerate(parameters):
        if packed and parameter.type in _HALF_TYPES:
            names[f"bits{i}"] = functools.partial(_half_bits, dtype=_HALF_TYPES[parameter.type])
            numbers[i] = f"bits{i}(a{i})"

    def launcher(address: str) -> Launcher:
        values = [value + address if p.type.is_ptr() else value for p, value in zip(parameters, numbers, strict=True)]
        body = ["if x and y and z:", "    " + statement.format(arguments=", ".join(values))]
        return define("launch", ["x", "y", "z", *formals], body, names)

    return Launchers(launcher(".data_ptr()"), functools.cache(lambda: launcher("")))


def cuda_launcher(
    kernel: PtxKernel, image: bytes, parameters: Sequence[Parameter], device_index: int, cooperative: bool
) -> Launchers:
    loaded = cuda_driver.load_function(image, kernel.name, device_index, kernel.shared_bytes, kernel.num_ctas)
    blocks = "x" if kernel.num_ctas == 1 else f"x * {kernel.num_ctas}"
    flags = (COOPERATIVE if cooperative else 0) | (DEPENDENT_LAUNCH if kernel.starts_early else 0)
    pointers = tuple(position for position, parameter in enumerate(parameters) if parameter.type.is_ptr())
    header = (
        f"{loaded.context}, {loaded.function}, current_stream({device_index}), {blocks}, y, z, "
        f"{kernel.threads}, {kernel.shared_bytes}, {len(parameters)}, {flags}, "
        f"{tensor_maps.encoder_address(kernel.tensor_maps, pointers)}"
    )
    packet = f"pack({header}, {{arguments}})"
    pack = struct.Struct(PACKET_HEADER + "".join(_slot_format(parameter.type) for parameter in parameters)).pack

    def failure(status: int, grid: tuple[int, ...], *arguments: Any) -> Exception:
        for tensor_map in kernel.tensor_maps:  # the driver would not say which rule is broken
            tensor_maps.checked_fields(tensor_map, arguments)
        return cuda_driver.failure(status, f"launching {kernel.name} on cuda:{device_index} with grid {grid}")

    launchers = _define_launch(
        parameters,
        f"if status := stub({packet}): raise failure(status, (x, y, z), {{arguments}})",
        packed=True,
        stub=launch_stub(),
        pack=pack,
        current_stream=launching.current_stream_getter(),
        failure=failure,
    )

    @functools.cache
    def make_packer() -> Any:
        packers = _define_launch(parameters, f"return {packet}", packed=True, pack=pack, current_stream=lambda _: 0)
        return packers.make_for_addresses and packers.make_for_addresses()

    return launchers._replace(make_packer=make_packer)


def cpu_launcher(kernel: CpuKernel, parameters: Sequence[Parameter], cooperative: bool) -> Launchers:
    def thread_for_each(programs: int) -> int:
        if programs > _MOST_COOPERATIVE_THREADS:
            limit = f"on a CPU each is a thread, and the limit is {_MOST_COOPERATIVE_THREADS}"
            raise LaunchError(f"{kernel.name}: a cooperative launch has {programs} programs; {limit}")
        return max(programs, torch.get_num_threads())

    statement = f"run(x, y, z, threads({'x * y * z' if cooperative else ''}), {{arguments}})"
    threads = thread_for_each if cooperative else thread_counter()
    return _define_launch(parameters, statement, packed=False, run=kernel.load(), threads=threads)


def emulator_launcher(kernel: PtxKernel, parameters: Sequence[Parameter], forges_pointers: bool) -> Launchers:
    from torch_tiles import emulator

    program = emulator.Program(kernel.ptx)

    def encode(element: ElementType, value: Any) -> bytes:
        if element.is_ptr():
            value = value.data_ptr()
        elif element in _HALF_TYPES:
            value = _half_bits(value, _HALF_TYPES[element])
        return struct.pack(_slot_format(element), value)[: element.itemsize]

    def launch(x: int, y: int, z: int, *arguments: Any) -> None:
        if not (x and y and z):
            return
        pairs = list(zip(parameters, arguments, strict=True))
        storages = [(parameter.name, value.untyped_storage()) for parameter, value in pairs if parameter.type.is_ptr()]
        if forges_pointers:
            storages += listed_storages(pairs)
        current = emulation.current
        numbers = [value.data_ptr() if parameter.type.is_ptr() else value for parameter, value in pairs]
        maps = [tensor_maps.emulated_map(tensor_map, numbers) for tensor_map in kernel.tensor_maps]
        program.launch(
            (x * kernel.num_ctas, y, z),
            [encode(parameter.type, value) for parameter, value in pairs] + maps,
            [emulator.Buffer(name, storage.data_ptr(), storage.nbytes(), storage) for name, storage in storages],
            shared_bytes=kernel.shared_bytes,
            step_limit=(current and current.step_limit) or emulator.DEFAULT_STEP_LIMIT,
            unfinished=emulation.unfinished,
            starts_early=kernel.starts_early,
        )

    return Launchers(launch)
