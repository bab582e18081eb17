"""One captured run of a program, for given sizes and addresses."""

import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_tiles.fx_lowering.execution.cuda_graphs.boundary import Boundary, extent
from torch_tiles.fx_lowering.execution.cuda_graphs.graph_sequence import GraphSequence, Segment
from torch_tiles.torch_internals import capturing
from torch_tiles.torch_internals.hosting import reinterpret_tensor as reinterpret
from torch_tiles.torch_internals.hosting import versioned_view

Layout = tuple[torch.Size, tuple[int, ...], int]


def _layout(tensor: torch.Tensor, start: Any = 0) -> Layout:
    return tensor.shape, tensor.stride(), tensor.storage_offset() - start


def _by_dtype(tensors: Sequence[torch.Tensor]) -> list[list[int]]:
    """Tensors of one dtype are copied by one kernel."""
    groups: dict[torch.dtype, list[int]] = defaultdict(list)
    for number, tensor in enumerate(tensors):
        groups[tensor.dtype].append(number)
    return list(groups.values())


def _copy(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor], groups: list[list[int]]) -> None:
    for group in groups:
        if len(group) == 1:
            targets[group[0]].copy_(sources[group[0]])
        else:
            capturing.copy_all([targets[number] for number in group], [sources[number] for number in group])


class Recording:
    """Callers get copies of its outputs. What a forward graph saves for its backward stays in its static memory."""

    def __init__(self, tensors: Boundary, inputs: list[Any]) -> None:
        self.tensors, self.stream = tensors, None
        self.graphs: GraphSequence | None = None
        self.reserved_bytes = 0
        self.rehearsed_by: weakref.WeakSet[threading.Thread] = weakref.WeakSet()  # libraries start in each anew
        with torch.inference_mode(False):  # later calls may come from outside it
            self._staged = [
                torch.empty(extent(x.shape, x.stride()), dtype=x.dtype, device=x.device)
                for x in (inputs[place] for place in tensors.copied_in)
            ]
        self._staged_groups = _by_dtype(self._staged)

    def rehearse(self, run: Callable[[list[Any]], Any], inputs: list[Any]) -> list[Any]:
        """Run as the capture will, so that no kernel is loaded and no library starts during it."""
        self._copy_in(inputs)
        staged = self._with_staged(inputs)
        outputs = list(run(list(staged)))
        self.rehearsed_by.add(threading.current_thread())
        self._views_of_inputs = [
            (place, source, None if out is given else _layout(out, given.storage_offset()))
            for place, source in self.tensors.passed_through.items()
            for out, given in [(outputs[place], staged[source])]
        ]
        return self._with_callers_inputs(outputs, inputs)

    def capture(self, gpu: capturing.Gpu, segments: Sequence[Segment], inputs: list[Any], sharing: Any) -> None:
        graphs = self.graphs = GraphSequence(gpu, segments, self._with_staged(inputs), sharing)
        outputs, graphs.outputs = graphs.outputs, None  # some are the caller's inputs
        self.reserved_bytes = graphs.reserved_bytes + sum(tensor.nbytes for tensor in self._staged)
        self._outputs = [None if place in self.tensors.passed_through else x for place, x in enumerate(outputs)]
        self._static = [(place, outputs[place], _layout(outputs[place])[:2]) for place in self.tensors.static_outputs]
        self.static_addresses = {tensor.data_ptr() for _, tensor, _ in self._static}

        # Outputs that share memory go on sharing it.
        numbers: dict[int, int] = {}
        self._wholes: list[torch.Tensor] = []
        self._copied: list[tuple[int, int, Layout]] = []
        for place in self.tensors.copied_out:
            tensor, storage = outputs[place], outputs[place].untyped_storage()
            if numbers.setdefault(capturing.identity_of(storage), len(numbers)) == len(self._wholes):
                size = storage.nbytes() // tensor.itemsize
                self._wholes.append(reinterpret(tensor, (size,), (1,), -tensor.storage_offset()))
            self._copied.append((place, numbers[capturing.identity_of(storage)], _layout(tensor)))
        uses = Counter(number for _, number, _ in self._copied)
        self._views = [versioned_view if uses[number] > 1 else reinterpret for number in range(len(self._wholes))]
        self._whole_groups = _by_dtype(self._wholes)

        self._static_storages = [tensor.untyped_storage() for _, tensor, _ in self._static]
        self._static_storages += [tensor.untyped_storage() for tensor in graphs.exposed]
        self._static_identities = list(map(capturing.identity_of, self._static_storages))
        self._own_holders = list(map(capturing.count_holders, self._static_identities))

    def is_busy(self) -> bool:
        """Whether a backward pass, or an op that kept its argument, may yet need what a replay would overwrite."""
        return list(map(capturing.count_holders, self._static_identities)) != self._own_holders

    def replay(self, inputs: list[Any]) -> list[Any]:
        assert self.graphs is not None
        self._copy_in(inputs)
        self.graphs.replay(inputs)
        copies = list(map(torch.empty_like, self._wholes))
        _copy(copies, self._wholes, self._whole_groups)
        outputs = self._outputs.copy()
        for place, number, layout in self._copied:
            outputs[place] = self._views[number](copies[number], *layout)
        for place, tensor, (shape, strides) in self._static:
            outputs[place] = reinterpret(tensor, shape, strides, 0)
        return self._with_callers_inputs(outputs, inputs)

    def _copy_in(self, inputs: list[Any]) -> None:
        pairs = zip(self.tensors.copied_in, self._staged, strict=True)
        _copy(self._staged, [reinterpret(inputs[p], flat.shape, (1,), 0) for p, flat in pairs], self._staged_groups)

    def _with_staged(self, inputs: list[Any]) -> list[Any]:
        staged = list(inputs)
        for place, flat in zip(self.tensors.copied_in, self._staged, strict=True):
            staged[place] = reinterpret(flat, inputs[place].shape, inputs[place].stride(), 0)
        return staged

    def _with_callers_inputs(self, outputs: list[Any], inputs: list[Any]) -> list[Any]:
        for place, source, layout in self._views_of_inputs:
            outputs[place] = inputs[source] if layout is None else versioned_view(inputs[source], *layout)
        return outputs
