"""Answers for libraries that ask `torch.cuda` about a GPU that is only emulated."""

import contextlib
from types import SimpleNamespace

import torch


def describe_emulated_gpu() -> None:
    """For the rest of the process, unless there is a real one."""
    if not torch.cuda.is_available():
        vars(torch.cuda).update(
            device=contextlib.nullcontext,
            get_device_capability=lambda device=None: (9, 0),
            get_device_properties=lambda device=None: SimpleNamespace(name="NVIDIA H100", multi_processor_count=132),
        )
