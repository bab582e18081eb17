"""`runtime.driver.active`: what libraries ask about the device that kernels will run on."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from torch_tiles import devices
from torch_tiles.runtime.bench import do_bench
from torch_tiles.runtime.target import GPUTarget, Target, default_device
from torch_tiles.runtime.tuning import TIMED_MS, WARMUP_MS


class DeviceUtils:
    def get_device_properties(self, device: int | torch.device | None = None) -> dict[str, int]:
        """Under emulation, the emulated card's. The clocks, in kHz, and the bus are known only for a real one."""
        chosen = default_device()
        if chosen.type == "cuda" and device is not None:
            chosen = torch.device(device)
        target = Target.for_device(chosen)
        properties = {
            "max_shared_mem": target.shared_bytes or target.l2_bytes,  # a CPU keeps its tiles in a core's cache
            "max_num_regs": devices.MULTIPROCESSOR_REGISTERS,
            "multiprocessor_count": target.multiprocessors,
            "warpSize": devices.WARP_SIZE,
        }
        if chosen.type == "cuda":
            card: Any = torch.cuda.get_device_properties(chosen)
            clocks = {"sm_clock_rate": card.clock_rate, "mem_clock_rate": card.memory_clock_rate}
            properties |= {**clocks, "mem_bus_width": card.memory_bus_width}
        return properties


class Driver:
    """Answers for the current GPU; or for the CPU, where there is none or the emulator is on."""

    utils = DeviceUtils()

    @staticmethod
    def is_active() -> bool:
        """Always, since it serves CPUs too."""
        return True

    def get_current_target(self) -> GPUTarget:
        """Libraries take the backend for the name of PyTorch's device, so the emulator's is "cpu"."""
        device = default_device()
        return GPUTarget(device.type, Target.for_device(device).arch)

    def get_active_torch_device(self) -> torch.device:
        device = default_device()
        return torch.device("cuda", torch.cuda.current_device()) if device.type == "cuda" else device

    def get_device_interface(self) -> Any:
        return torch.get_device_module(default_device())

    def get_current_device(self) -> int:
        return self.get_active_torch_device().index or 0

    def set_current_device(self, device: int) -> None:
        self.get_device_interface().set_device(device)

    def get_current_stream(self, device: int | None = None) -> int:
        return torch.cuda.current_stream(device).cuda_stream if default_device().type == "cuda" else 0

    def get_device_capability(self, device: int | None = None) -> tuple[int, int]:
        if default_device().type == "cuda":
            return torch.cuda.get_device_capability(device)
        return divmod(self.get_current_target().arch, 10)

    def get_benchmarker(self) -> Callable[..., Any]:
        return partial(do_bench, warmup=WARMUP_MS, rep=TIMED_MS, device=default_device())


def max_shared_mem(device: int) -> int:
    return Driver.utils.get_device_properties(device)["max_shared_mem"]


@dataclass(frozen=True)
class Drivers:
    """Triton chooses among several."""

    active: Driver
    default: Driver


@dataclass(frozen=True)
class Backend:
    driver: type[Driver]


backends = {"nvidia": Backend(Driver)}  # libraries turn their kernels off unless just one is active
driver = Drivers(_only := Driver(), _only)
