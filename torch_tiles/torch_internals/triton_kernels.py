"""Launches a user's own Triton kernel, which Dynamo has put in a graph by its number in a table."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch._higher_order_ops import triton_kernel_wrap
from torch._prims_common import clone_preserve_strides

# As a function: it returns changed copies of the arguments that are named in `tensors_to_clone`.
FUNCTIONAL_LAUNCH = triton_kernel_wrap.triton_kernel_wrapper_functional


class TritonLaunch:
    """Called with a grid for each configuration of an autotuned kernel, or with the one grid that all share."""

    def __init__(self, traced: Mapping[str, Any]) -> None:
        table = triton_kernel_wrap.kernel_side_table
        self._traced = {name: traced[name] for name in ("kernel_idx", "constant_args_idx")}
        self._kernel: Any = table.get_kernel(traced["kernel_idx"])
        self._constants = table.get_constant_args(traced["constant_args_idx"])

    def __call__(self, grids: list[Any], descriptors: dict[str, Any], arguments: dict[str, Any]) -> None:
        if descriptors:  # PyTorch knows how each version of Triton makes them
            triton_kernel_wrap.triton_kernel_wrapper_mutation_dense(
                **self._traced, grid=grids, tma_descriptor_metadata=descriptors, kwargs=arguments
            )
            return
        given = {**self._constants, **arguments}
        # An autotuner finds its keys, and the tensors that it resets, among the positional arguments.
        positional = []
        for name in self._kernel.arg_names:
            if name not in given:
                break
            positional.append(given.pop(name))
        grid = grids[0] if len(grids) == 1 else lambda chosen: grids[self._place_of(chosen)]
        self._kernel[grid](*positional, **given)

    def _place_of(self, chosen: Mapping[str, Any]) -> int:
        """Of the configurations that agree with the autotuner's choice, the one that says the most."""
        settings = [config.kwargs for config in self._kernel.configs]
        agreeing = [own for own in settings if all(chosen.get(name, value) == value for name, value in own.items())]
        return settings.index(max(agreeing, key=len))

    def __reduce__(self) -> Any:
        raise TypeError("a Triton kernel is known only to the process that traced it")


def copy_with_strides(tensor: torch.Tensor) -> torch.Tensor:
    return clone_preserve_strides(tensor)
