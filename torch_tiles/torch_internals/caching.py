"""Keeps compiled graphs as entries of AOTAutograd's cache, so that a later process skips its tracing too."""

from __future__ import annotations

import hashlib
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._dynamo.source import LocalSource
from torch._functorch import config
from torch._functorch._aot_autograd import autograd_cache
from torch._inductor.output_code import OutputCode
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from torch_tiles.torch_internals.compilation import outside_tracing, storage_identity


@dataclass(frozen=True)
class GraphCache:
    # All that the compiler's results depend on, beyond the graph and PyTorch's own state. With None, an entry is made
    # of any graph and is never looked up.
    key: str | None
    dump: Callable[[Any], bytes]
    load: Callable[[bytes], Any]
    read: Callable[[str], list[bytes] | None]  # the entries under a key, which differ in their guards
    write: Callable[[str, list[bytes]], None]


# An entry is saved whole, so its backward graph cannot wait for the first backward pass.
# Dynamo puts both passes of an autograd function into its graph, where the key sees them.
SETTINGS = {
    "bundled_autograd_cache": True,
    "force_non_lazy_backward_lowering": True,
    "autograd_cache_allow_custom_autograd_functions": True,
}
# A launch's key names all that a graph needs of its kernel: its arguments, and which of them it writes.
_KNOWN_OPS = ("aten.", "prims.", "torch_tiles.launch", "torch_tiles.sdpa")
loader: ContextVar[Callable[[bytes], Any]] = ContextVar("loader")  # of the entry that was read last


class Cacheable(OutputCode):
    """A compiled graph in the form that AOTAutograd stores."""

    def __init__(self, compiled: Any, dump: Callable[[Any], bytes]) -> None:
        super().__init__()
        self._compiled, self._dump, self._boxed_call = compiled, dump, True

    def __call__(self, inputs: Sequence[Any]) -> Any:
        return self._compiled(inputs)

    def prepare_for_serialization(self) -> None:
        try:
            self._data = self._dump(self._compiled)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise autograd_cache.BypassAOTAutogradCache(f"the graph calls what cannot be saved: {error}") from error
        del self._compiled, self._dump

    def post_compile(self, *unused: Any, **also_unused: Any) -> None:
        self._compiled = loader.get()(self._data)


def is_cacheable(graph: fx.GraphModule, inputs: Sequence[Any]) -> bool:
    """A key cannot see the Python behind a custom op, a tensor subclass or a hook, nor which inputs overlap."""
    if not autograd_cache.should_use_local_autograd_cache() or hasattr(graph, "saved_tensors_hooks_pack_0"):
        return False
    for module in graph.modules():
        if not isinstance(module, fx.GraphModule) or "_checkpoint_context_fn" in module.meta:
            return False
        if not all(_is_described_by_its_code(module, node) for node in module.graph.nodes):
            return False
    if not all(isinstance(value, torch.Tensor | torch.SymInt | int) for value in inputs):
        return False
    memories = [storage_identity(value) for value in inputs if isinstance(value, torch.Tensor)]
    return len(set(memories)) == len(memories)


def _is_described_by_its_code(module: fx.GraphModule, node: fx.Node) -> bool:
    if node.op == "get_attr":
        return isinstance(getattr(module, str(node.target), None), fx.GraphModule)
    is_op = isinstance(node.target, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
    if is_op and not str(node.target).startswith(_KNOWN_OPS):
        return False
    value = node.meta.get("example_value")
    if isinstance(value, torch.Tensor) and (type(value) is not FakeTensor or value.layout != torch.strided):
        return False
    # Guards on floats, and on inputs whose size comes from data, are not saved with an entry.
    return not isinstance(value, torch.SymFloat) and not (node.op == "placeholder" and free_unbacked_symbols(value))


def _tracing_state() -> tuple[Any, ...]:
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    return (
        (torch.__version__, torch.version.git_version),
        (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype()),
        [(torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")],
        (torch.is_autocast_cache_enabled(), torch.are_deterministic_algorithms_enabled()),
        (torch.is_deterministic_algorithms_warn_only_enabled(), torch.get_default_device()),
        (cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled(), cuda.math_sdp_enabled()),
        (cuda.fp16_bf16_reduction_math_sdp_allowed(), torch._C._get_sdp_priority_order()),
        cuda.matmul.fp32_precision,
        (cudnn.enabled, cudnn.deterministic, torch._C._get_mkldnn_enabled()),
        config.save_config(),
    )


def _described(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    layout = (value.shape, value.stride(), value.storage_offset(), value.is_conj(), value.is_neg())
    return value.dtype, value.device, layout, value.requires_grad, value.is_leaf, value.is_inference()


def guards_of(pytorchs: Any, cache: GraphCache, info: Any) -> str | None:
    """What an entry's sizes must satisfy."""
    if (shapes := autograd_cache.AOTAutogradCache._get_shape_env()) is None:
        return None
    sizes = info.forward_symints
    symbols = {size.node.expr for size in sizes}
    guards = [guard for guard in shapes.guards if shapes.replace(guard.expr).free_symbols <= symbols]
    sources = [LocalSource(f"t{place}") for place in range(len(sizes))]
    conditions = shapes.produce_guards(sizes, sources, guards=guards, ignore_static=True)
    return " and ".join(f"({condition})" for condition in conditions) or None


def key_of(pytorchs: Any, cache: GraphCache, graph: Any, inputs: Any, aot_config: Any, *_: Any, **__: Any) -> Any:
    if cache.key is None:
        return "unkeyed", []
    for module in graph.modules():
        for node in module.graph.nodes:  # PyTorch refuses a method of a node without one, and our passes add such
            node.meta.setdefault("example_value", None)
        autograd_cache.check_cacheable(module)
    code = [(name, module.code) for name, module in graph.named_modules()]
    facts = (cache.key, code, list(map(_described, inputs)), aot_config.static_input_indices, _tracing_state())
    return hashlib.sha256(ascii(facts).encode()).hexdigest(), []


def write_entry(pytorchs: Any, cache: GraphCache, key: str, content: bytes) -> None:
    cache.write(key, [*(cache.read(key) or []), content])


def read_entries(pytorchs: Any, cache: GraphCache, local: bool, remote: Any, key: str) -> Iterator[Any]:
    loader.set(cache.load)
    return ((pickle.loads(content), content, True) for content in cache.read(key) or [])


def with_real_tensors(pytorchs: Any, cache: GraphCache, *args: Any, **kwargs: Any) -> Any:
    with outside_tracing():
        return pytorchs(*args, **kwargs)
