"""A compiled ATen graph."""

from __future__ import annotations

from typing import Any

from torch import fx

from torch_tiles.fx_lowering.fusion import fuse
from torch_tiles.fx_lowering.loops.program import Nest
from torch_tiles.fx_lowering.lowering import lower_graph
from torch_tiles.fx_lowering.options import Settings
from torch_tiles.fx_lowering.schedule import Schedule
from torch_tiles.fx_lowering.source.host import HostWriter
from torch_tiles.runtime import Target
from torch_tiles.torch_internals import compilation


class CompiledGraph:
    """Takes its inputs as one list, which it empties so that each can be freed after its last use."""

    def __init__(self, graph: fx.GraphModule, settings: Settings) -> None:
        with compilation.outside_tracing():
            self.program = lower_graph(graph, settings)
            fuse(self.program)
            self.schedules = {step: Schedule(step) for step in self.program.steps if isinstance(step, Nest)}
            self._compile_ahead()
        writer = HostWriter(self.program, self.schedules)
        self.source = writer.write()
        exec(compile(self.source, "<tiles graph>", "exec"), writer.globals)
        self._run = writer.globals["run"]
        compilation.mark_boxed(self)

    def _compile_ahead(self) -> None:
        """Start on the kernels that the first call will need, so that they assemble side by side."""
        hinted = self.program.hinted()
        for nest, schedule in self.schedules.items():
            if all(symbol in self.program.hints for symbol in schedule.symbols):
                target = Target.for_device(nest.device)
                for launch in schedule.launches(target, hinted):
                    launch.compile(target)

    def __call__(self, inputs: list[Any]) -> Any:
        return self._run(inputs)
