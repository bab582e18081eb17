"""A stand-in for CUDA graphs on CPU tensors. Like a real graph, it knows only addresses and keeps no input alive."""

import torch


def _at_same_address(value):
    if not isinstance(value, torch.Tensor):
        return value
    storage = value.untyped_storage()
    borrowed = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), value.device, storage.nbytes())
    return torch.empty(0, dtype=value.dtype).set_(borrowed, value.storage_offset(), value.shape, value.stride())


def _bytes_of(tensor):
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


class FakeGraph:
    def __init__(self, run, inputs):
        self.run, self.inputs = run, list(map(_at_same_address, inputs))

    def capture(self):
        """Leaves the inputs and the generator as they were, and the outputs full of rubbish."""
        memories = [_bytes_of(x) for x in self.inputs if isinstance(x, torch.Tensor)]
        before = [memory.clone() for memory in memories]
        with torch.random.fork_rng(devices=[]):
            outputs = self.run(list(self.inputs))
        self.pool = [x.untyped_storage() for x in outputs if isinstance(x, torch.Tensor) and self._is_new(x)]
        self.outputs = list(map(_at_same_address, outputs))
        for output in self.outputs:
            if isinstance(output, torch.Tensor) and output.data_ptr() not in self._constants():
                _bytes_of(output).fill_(255)
        for memory, content in zip(memories, before, strict=True):
            memory.copy_(content)
        return outputs

    def _is_new(self, tensor):
        addresses = [x.untyped_storage().data_ptr() for x in self.inputs if isinstance(x, torch.Tensor)]
        return tensor.untyped_storage().data_ptr() not in addresses

    def _constants(self):
        return [value.data_ptr() for value in self.run.__globals__.values() if isinstance(value, torch.Tensor)]

    def replay(self):
        for place, result in zip(self.outputs, self.run(list(self.inputs)), strict=True):
            if isinstance(place, torch.Tensor) and place.data_ptr() != result.data_ptr():
                _bytes_of(place).copy_(_bytes_of(result))


class FakeGpu:
    total_bytes = 1 << 30

    def __init__(self, device):
        self.stream = object()

    def is_capturing(self):
        return False

    def current_stream(self):
        return self.stream

    def capture(self, run, inputs, sharing):
        graph = FakeGraph(run, inputs)
        with torch.inference_mode(False), torch.no_grad():
            return graph, graph.capture(), 1 << 20
