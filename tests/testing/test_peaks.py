"""Peak rates, against the data sheet of an A100 with 80 GB."""

from types import SimpleNamespace

import pytest
import torch

import torch_tiles.language as tl
from torch_tiles import testing


def test_an_a100s_rates_are_those_of_its_data_sheet(monkeypatch):
    card = SimpleNamespace(multi_processor_count=108, memory_clock_rate=1_593_000, memory_bus_width=5120)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    rates = [testing.get_max_tensorcore_tflops(each, 1_410_000) for each in (torch.float32, torch.bfloat16, tl.int8)]
    rates += [testing.get_max_simd_tflops(torch.float32, 1_410_000), testing.get_dram_gbps()]
    assert rates == pytest.approx([156, 312, 624, 19.5, 2039], rel=1e-3)
    with pytest.raises(ValueError, match=r"no peak rate for torch\.float64"):
        testing.get_max_simd_tflops(torch.float64, 1_410_000)


def test_the_gpu_tells_its_clock_and_bandwidth(gpu):
    assert 500 < testing.nvsmi(["clocks.max.sm"])[0] < 5000 and 50 < testing.get_dram_gbps() < 50_000
