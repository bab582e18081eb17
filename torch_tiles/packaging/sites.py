"""An exported program's launches of `@tt.jit` kernels, in a form that needs neither their modules nor their tuning."""

from __future__ import annotations

import uuid
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from torch_tiles.errors import LaunchError, PackageError
from torch_tiles.runtime import graph_op, portable
from torch_tiles.runtime.graph_op import Site
from torch_tiles.torch_internals import exporting


def launches_in(module: fx.GraphModule) -> Iterator[fx.Node]:
    """Each has the arguments (key, written tensors, read tensors, integers, a grid for each configuration)."""
    for body in exporting.modules_in(module):
        yield from body.graph.find_nodes(op="call_function", target=torch.ops.torch_tiles.launch.default)


def store(program: ExportedProgram, module: fx.GraphModule) -> dict[str, Any]:
    """Each launch's kernel and constants, as JSON. In `module` each keeps one configuration."""
    try:
        sites = {key: graph_op.site_of(key) for key in (str(node.args[0]) for node in launches_in(module))}
    except LaunchError as error:
        raise PackageError(str(error)) from None
    tuned = [site.kernel.base.name for site in sites.values() if len(site.candidates) > 1]
    if tuned and not exporting.run_example(program):  # which has each kernel time its configurations
        names = ", ".join(tuned)
        warnings.warn(f"the program has no real example to tune {names} on, so the first choice is kept", stacklevel=3)
    for node in launches_in(module):
        first, grids = 3 * sites[str(node.args[0])].chosen, node.args[4]
        node.update_arg(4, grids[first : first + 3])  # type: ignore[index]
    return {key: _encoded(site) for key, site in sites.items()}


def _encoded(site: Site) -> dict[str, Any]:
    name, layout = site.kernel.base.name, site.candidates[site.chosen]
    kernel: Any = site.kernel
    while kernel is not site.kernel.base:
        if any(config.pre_hook for config in getattr(kernel, "configs", ())):
            raise PackageError(
                f"a configuration of {name} has a pre_hook, which a package cannot run; do its work in the model"
            )
        kernel = kernel.fn
    for argument, kind, _ in layout:
        if kind in ("tensor", "int", "float") and all(argument != given for given, *_ in site.layout):
            raise PackageError(
                f"a heuristic of {name} computes {argument!r} from a dynamic size; pass it at the launch"
            )
    with_functions = [
        (argument, "plain", graph_op.kernel_of(detail)) if kind == "kernel" else (argument, kind, detail)
        for argument, kind, detail in layout
    ]
    return portable.encode((kernel, with_functions, sorted(site.written)))


def restore(stored: dict[str, Any], module: fx.GraphModule) -> dict[str, Site]:
    """Make `module`'s launches runnable. Their new keys keep them apart from any other package's."""
    suffix, sites = uuid.uuid4().hex, {}
    for key, encoded in stored.items():
        kernel, layout, written = portable.decode(encoded)
        sites[f"{key}:{suffix}"] = Site(kernel, layout, (layout,), frozenset(written))
    for node in launches_in(module):
        node.update_arg(0, f"{node.args[0]}:{suffix}")
        node.graph.owning_module.recompile()  # type: ignore[union-attr]
    graph_op.sites.update(sites)
    return sites
