"""Every change that we make to PyTorch. Each acts only in a thread that is compiling for us, and only for that long.

A replacement is called with PyTorch's own function, then the context given to `applied`, then the call's arguments.
"""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal, NamedTuple

import torch
from torch._functorch import config, partitioners
from torch._functorch._aot_autograd import autograd_cache
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
from torch._functorch._aot_autograd.runtime_wrappers import RuntimeWrapper
from torch._functorch._aot_autograd.schemas import MemoryFormatMeta
from torch._higher_order_ops import auto_functionalize
from torch._higher_order_ops.invoke_subgraph import InvokeSubgraphHOP
from torch._subclasses.fake_impls import op_implementations_dict as fake_ops
from torch._subclasses.functional_tensor import FunctionalTensorMode

from torch_tiles.torch_internals import caching, fakes, gradients, higher_order, in_place

aten = torch.ops.aten
NEVER_RECOMPUTED = "torch_tiles_never_recomputed"  # a key of `node.meta`
Stage = Literal["tracing", "caching", "partitioning", "settings"]


class Patch(NamedTuple):
    stage: Stage
    owner: Any  # a module, a class or a dict
    names: list[Any]
    replacement: Callable[..., Any]
    reason: str
    fixed_in: str | None = None  # the first PyTorch without the fault; None if every version up to 2.14 has it
    since: str = "2.11"  # the first supported PyTorch with it


def _our_op_list(pytorchs: Callable[[], Any], extend: Callable[[Any], Any]) -> Any:
    return extend(pytorchs())


def _our_setting(pytorchs: Callable[..., Any], settings: dict[str, Any], module: Any, name: str) -> Any:
    return settings[name] if name in settings else pytorchs(module, name)


def _with_pinned_values(pytorchs: Any, extend: Any, joint: Any, *args: Any, **kwargs: Any) -> Any:
    """Those that the backward pass turns out not to read are dropped afterwards."""
    pinned = (node for node in joint.nodes if NEVER_RECOMPUTED in node.meta)
    return list(dict.fromkeys([*pytorchs(joint, *args, **kwargs), *pinned]))


_UNIQUES = [aten._unique2.default, aten.unique_dim.default, aten.unique_consecutive.default]
# fmt: off
PATCHES = [
    Patch("tracing", fake_ops, _UNIQUES, fakes.unique,
          "the inverse and the counts are predicted to have the values' dtype", "2.12"),
    Patch("tracing", fake_ops, [aten.bincount.default], fakes.bincount,
          "the counts are predicted to have the indices' dtype", "2.13"),
    Patch("tracing", MemoryFormatMeta, ["from_tensor"], fakes.tangent_layout,
          "a gradient is copied into its output's layout, which loses values if that overlaps itself", since="2.12"),
    Patch("tracing", FunctionalTensorMode, ["__torch_dispatch__"], in_place.keep_strides,
          "an update in place loses its tensor's strides"),
    Patch("tracing", auto_functionalize, ["write_view_information_to_args"], in_place.place_written_views,
          "a view that a custom op writes is misplaced if its base starts inside its storage"),
    Patch("tracing", RuntimeWrapper, ["post_compile"], gradients.leave_absent_gradients,
          "an output that gets no gradient is given zeros"),
    Patch("tracing", InvokeSubgraphHOP, ["gen_schema"], higher_order.remembered_schema,
          "a region is traced again for each of its calls, to learn its schema"),
    Patch("partitioning", partitioners, ["get_default_op_list"], _our_op_list,
          "the ops that fuse, and that may be recomputed, are taken to be Inductor's"),
    Patch("partitioning", partitioners, ["choose_saved_values_set"], _with_pinned_values,
          "under a memory budget, random numbers are drawn again for the backward pass"),
    Patch("settings", type(config), ["__getattr__"], _our_setting,
          "config.patch reaches every thread", "2.12"),
    Patch("caching", autograd_cache, ["autograd_cache_key"], caching.key_of,
          "the key takes seconds, and leaves out our settings and those that choose an attention kernel"),
    Patch("caching", AOTAutogradCache, ["generate_guards_expression"], caching.guards_of,
          "one `or` voids the guards before it, and a guard is dropped if it names a size that was later fixed"),
    Patch("caching", AOTAutogradCache, ["_write_to_local_cache"], caching.write_entry,
          "entries go to a folder that has no limit"),
    Patch("caching", AOTAutogradCache, ["iterate_over_candidates"], caching.read_entries,
          "entries are read from that folder, and with no checksum"),
    Patch("caching", AOTAutogradCache, ["save", "_lookup"], caching.with_real_tensors,
          "the constants of an entry's backward graph are copied between devices under fake mode"),
]
# fmt: on

_contexts = threading.local()  # an attribute for each stage that this thread is in
_lock = threading.Lock()
_installed, _users = ExitStack(), 0


@contextmanager
def applied(stage: Stage, *context: Any) -> Iterator[None]:
    global _users
    outer = getattr(_contexts, stage, None)
    with _lock:
        if not _users:
            for patch in PATCHES:
                for name in patch.names:
                    _install(patch, name)
        _users += 1
    setattr(_contexts, stage, context)
    try:
        yield
    finally:
        setattr(_contexts, stage, outer)
        with _lock:
            _users -= 1
            if not _users:
                _installed.close()


def _install(patch: Patch, name: Any) -> None:
    owner = patch.owner
    pytorchs = owner[name] if isinstance(owner, dict) else getattr(owner, name)

    def either(*args: Any, **kwargs: Any) -> Any:
        if (context := getattr(_contexts, patch.stage, None)) is None:
            return pytorchs(*args, **kwargs)
        return patch.replacement(pytorchs, *context, *args, **kwargs)

    if isinstance(owner, dict):
        _installed.callback(owner.__setitem__, name, pytorchs)
        owner[name] = either
        return
    stored = inspect.getattr_static(owner, name)
    if name in vars(owner):
        _installed.callback(setattr, owner, name, stored)
    else:
        _installed.callback(delattr, owner, name)
    setattr(owner, name, staticmethod(either) if isinstance(stored, staticmethod | classmethod) else either)
