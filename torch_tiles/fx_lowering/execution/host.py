"""Writes the Python function that runs a program: it allocates, launches, and frees each buffer after its last use."""

import keyword
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import sympy
import torch

from torch_tiles.devices import VECTOR_BYTES
from torch_tiles.errors import CompilationError
from torch_tiles.fx_lowering.execution.layout_guards import guard_input, refuse_size, with_layout
from torch_tiles.fx_lowering.execution.native_run import NativeRun
from torch_tiles.fx_lowering.execution.pages import HUGE_PAGE_BYTES, empty_on_huge_pages
from torch_tiles.fx_lowering.execution.schedule import Schedule
from torch_tiles.fx_lowering.loops.program import Buffer, Call, Nest, Opaque, Program, View, buffers_in
from torch_tiles.fx_lowering.loops.sizes import product
from torch_tiles.runtime import Target
from torch_tiles.torch_internals import compilation, hosting

aten = torch.ops.aten
# These always return a new contiguous tensor, as tracing predicts.
_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default)


class HostCode(NamedTuple):
    source: str
    run: Callable[[list[Any]], Any]


def write_host(program: Program, schedules: Mapping[Nest, Schedule]) -> HostCode:
    writer = _Writer(program, schedules)
    writer.write_steps()
    return writer.finish()


def write_layout_guards(program: Program) -> HostCode:
    """A function that changes a list of inputs to what the program was traced with."""
    writer = _Writer(program, {})
    writer.write_layout_guards()
    return writer.finish()


class _Writer:
    def __init__(self, program: Program, schedules: Mapping[Nest, Schedule]) -> None:
        self.program, self.schedules = program, schedules
        self.lines: list[str] = []
        self._hinted = program.hinted()
        self.globals: dict[str, Any] = {
            "torch": torch,
            "math": math,
            "guard_input": guard_input,
            "with_layout": with_layout,
            "refuse_size": refuse_size,
            "empty_strided": torch.empty_strided,
            "reinterpret": hosting.reinterpret_tensor,
            "versioned_view": hosting.versioned_view,
            **{f"empty_{kind}": empty for kind, empty in hosting.EMPTY_STRIDED.items()},
            **{buffer.name: tensor for buffer, tensor in program.constants.items()},
        }
        self._global_names: dict[int, str] = {}
        self._defined: set[Buffer | sympy.Symbol] = set(program.constants)
        self._touched = {step: list(dict.fromkeys([*step.reads(), *step.writes()])) for step in program.steps}
        self._last_use = {buffer: step for step, buffers in self._touched.items() for buffer in buffers}
        launches = (step for step in program.steps if isinstance(step, Nest) or isinstance(step.target, NativeRun))
        self._in_kernels = {buffer for step in launches for buffer in self._touched[step]}
        self._versioned: set[Buffer] = set()
        self._kept = {*buffers_in(program.outputs), *program.constants, *program.reused.values()}
        written = (buffer for step in program.all_steps() for buffer in step.writes())
        gpus = (b.device for b in (*self._last_use, *written) if b.owned and b.device.type == "cuda")
        self._gpu = next(gpus, None)  # the current device while the program runs

    def finish(self) -> HostCode:
        source = "\n    ".join(["def run(inputs):", *self.lines]) + "\n"
        exec(compile(source, "<tiles graph>", "exec"), self.globals)
        return HostCode(source, self.globals["run"])

    def write_layout_guards(self) -> None:
        self._inputs()
        for place, buffer in self._unguarded_inputs():
            self._check_size(buffer, "a tensor saved for the backward pass")
            self.lines.append(f"inputs[{place}] = guard_input({buffer}, {self._layout(buffer)})")
        self.lines.append("return inputs")

    def _unguarded_inputs(self) -> Iterator[tuple[int, Buffer]]:
        for place, buffer in enumerate(self.program.inputs):
            is_read = isinstance(buffer, Buffer) and buffer.plain and buffer in self._last_use
            if is_read and sympy.Tuple(*buffer.shape, *buffer.strides).free_symbols <= self._defined:
                yield place, buffer

    def _define_body(self, body: Program) -> str:
        """A nested function, which so sees the sizes that are known here."""
        inner, name = _Writer(body, self.schedules), f"body{len(self.lines)}_{len(self.globals)}"
        self.globals.update(inner.globals)
        inner.globals, inner._global_names = self.globals, self._global_names
        inner._defined.update(known for known in self._defined if isinstance(known, sympy.Symbol))
        inner._gpu = self._gpu  # the current device
        inner._inputs()
        for _, buffer in inner._unguarded_inputs():
            inner._check_size(buffer, "an operand of a higher-order op")
            inner.lines.append(f"{buffer} = with_layout({buffer}, {inner._layout(buffer)})")
        inner._steps()
        self.lines += [f"def {name}(*inputs):", *(f"    {line}" for line in inner.lines)]
        return name

    def write_steps(self) -> None:
        if self._gpu is not None:
            self.lines += [
                f"if {self._global(hosting.current_device_getter(), 'current_device')}() != {self._gpu.index}:",
                f"    with torch.cuda.device({self._gpu.index}):",
                "        return run(inputs)",
            ]
        self._inputs()
        self.lines.append("inputs.clear()")
        self._steps()

    def _steps(self) -> None:
        self._free([each for each in self.program.inputs if isinstance(each, Buffer) and each not in self._last_use])
        if any(nest.device.type == "cpu" for nest in self.schedules):
            device = self._global(torch.device("cpu"), "cpu")
            self.lines.append(f"cpu_target = {self._global(Target.for_device, 'target_of')}({device})")
        for step, touched in self._touched.items():
            self._allocate(touched if isinstance(step, Nest) else step.reads())
            if isinstance(step, Nest):
                self._launch(step)
            else:
                self._call(step)
            self._free([buffer for buffer in touched if self._last_use[buffer] is step])
        self._allocate(list(buffers_in(self.program.outputs)))
        outputs = self.program.outputs
        # Autograd must notice when a caller writes to memory that one of these shares.
        shared = (buffer for buffer, uses in Counter(buffers_in(outputs)).items() if uses > 1 or buffer.aliases)
        self._versioned = {*buffers_in(self.program.inputs), *shared}
        self.lines.append(f"return {self._code(tuple(outputs) if isinstance(outputs, list) else outputs)}")

    def _global(self, value: Any, stem: str) -> str:
        if id(value) not in self._global_names:
            name = stem if stem not in self.globals else f"{stem}_{len(self.globals)}"
            self._global_names[id(value)], self.globals[name] = name, value
        return self._global_names[id(value)]

    def _code(self, value: Any) -> str:
        match value:
            case View(buffer, shape, strides, offset):
                if value == View.of(buffer):
                    return buffer.name
                function = "versioned_view" if buffer in self._versioned else "reinterpret"
                return f"{function}({buffer.name}, {self._code(shape)}, {self._code(strides)}, {self._code(offset)})"
            case Program():
                return self._define_body(value)
            case Buffer() | Opaque():
                return value.name
            case sympy.Basic():
                if missing := value.free_symbols - self._defined:
                    raise CompilationError(f"internal error: no input or result gives the value of {missing}")
                return compilation.python_code(value)
            case list():
                return f"[{', '.join(map(self._code, value))}]"
            case tuple():
                return f"({', '.join(map(self._code, value))}{',' * (len(value) == 1)})"
            case dict():
                return f"{{{', '.join(f'{self._code(key)}: {self._code(item)}' for key, item in value.items())}}}"
        if type(value) in (int, bool, str, type(None), torch.dtype) or (type(value) is float and math.isfinite(value)):
            return repr(value)
        return self._global(value, "device" if isinstance(value, torch.device) else "argument")

    def _inputs(self) -> None:
        inputs = self.program.inputs
        names = [
            value.name if isinstance(value, Buffer | Opaque) else f"argument{n}_" for n, value in enumerate(inputs)
        ]
        if names:
            self.lines.append(f"{', '.join(names)}, = inputs")
        self._bind(list(zip(names, inputs, strict=True)))

    def _bind(self, values: list[tuple[str, Any]]) -> None:
        """Give each new symbol its value, from a number or from a tensor's sizes and strides."""
        sources = [(name, value) for name, value in values if isinstance(value, sympy.Basic)]
        tensors = {name: value for name, value in values if isinstance(value, Buffer)}
        self._defined.update(tensors.values())
        sources += [(f"{name}.size({dim})", size) for name, x in tensors.items() for dim, size in enumerate(x.shape)]
        sources += [(f"{name}.stride({dim})", n) for name, x in tensors.items() for dim, n in enumerate(x.strides)]
        symbolic = [(code, size) for code, size in sources if isinstance(size, sympy.Basic)]
        for code, size in sorted(symbolic, key=lambda source: (not source[1].is_Symbol, len(source[1].free_symbols))):
            if len(unknown := size.free_symbols - self._defined) != 1:
                continue
            (symbol,) = unknown
            if size == sympy.Eq(symbol, 1, evaluate=False):
                code = f"int({code})"  # how tracing names a boolean that depends on data
            elif size != symbol:
                if (
                    not isinstance(size, sympy.Expr)
                    or not size.is_polynomial(symbol)
                    or sympy.degree(size, symbol) != 1
                ):
                    continue
                code = f"({code} - ({self._code(size.subs(symbol, 0))})) // ({self._code(size.coeff(symbol))})"
            self.lines.append(f"{symbol} = {code}")
            self._defined.add(symbol)

    def _allocate(self, buffers: list[Buffer]) -> None:
        for buffer in buffers:
            if buffer not in self._defined:
                self.lines.append(f"{buffer} = {self._memory_for(buffer)}")
                self._defined.add(buffer)

    def _memory_for(self, buffer: Buffer) -> str:
        layout = f"{self._code(buffer.shape)}, {self._code(buffer.strides)}"
        if (giver := self.program.reused.get(buffer)) is not None:
            same = giver.owned and (giver.shape, giver.strides) == (buffer.shape, buffer.strides)
            return f"{giver if same else f'reinterpret({giver}, {layout}, 0)'}; del {giver}"
        size = math.prod(map(self._hinted, buffer.shape)) * buffer.dtype.itemsize if buffer.device.type == "cpu" else 0
        if size >= 2 * HUGE_PAGE_BYTES:
            return f"{self._global(empty_on_huge_pages, 'empty_on_huge_pages')}({layout}, {buffer.dtype})"
        if buffer.device.type == "cpu" or buffer.device == self._gpu:
            return f"empty_{buffer.device.type}({layout}, {buffer.dtype})"
        return f"empty_strided({layout}, dtype={buffer.dtype}, device={self._code(buffer.device)})"

    def _free(self, buffers: list[Buffer]) -> None:
        if names := [buffer.name for buffer in buffers if buffer not in self._kept]:
            self.lines.append(f"del {', '.join(names)}")

    def _launch(self, nest: Nest) -> None:
        schedule = self.schedules[nest]
        # Nothing guards where an input starts, so its alignment is looked at each time.
        addresses = [f"{buffer}.data_ptr()" for buffer in nest.buffers if not buffer.aligned]
        misaligned = f"({' | '.join(addresses)}) % {VECTOR_BYTES}" if addresses else "0"
        key = ["cpu_target" if nest.device.type == "cpu" else "None", misaligned, *map(self._code, schedule.symbols)]
        arguments = map(self._code, [*nest.buffers, *(scalar.detail for scalar in nest.scalars)])
        self.lines.append(f"{self._global(schedule, nest.name)}[{', '.join(key)}]({', '.join(arguments)})")

    def _call(self, call: Call) -> None:
        arguments = list(map(self._code, call.args))
        if all(name.isidentifier() and not keyword.iskeyword(name) for name in call.kwargs):
            arguments += [f"{name}={self._code(value)}" for name, value in call.kwargs.items()]
        else:
            arguments.append(f"**{self._code(call.kwargs)}")
        named: list[tuple[str, Any]] = []

        def pattern(result: Any) -> str:
            if isinstance(result, list | tuple):
                return f"[{', '.join(map(pattern, result))}]"
            named.append((result.name if isinstance(result, Buffer | Opaque) else f"number{len(named)}_", result))
            return named[-1][0]

        stem = "op_" + "".join(c if c.isascii() and c.isalnum() else "_" for c in call.origin.op)
        function = self._global(hosting.fastest_form(call.target), stem)
        self.lines.append(f"{pattern(call.result)} = {function}({', '.join(arguments)})")
        self._bind(named)
        for _, buffer in named:
            if isinstance(buffer, Buffer) and buffer.plain and call.target not in _PRODUCTS:
                if call.target is not aten.as_strided_scatter.default:  # whose storage may go on past the traced part
                    self._check_size(buffer, f"a result of {call.op_name}")
                if buffer in self._kept or self._last_use[buffer] is not call:
                    self.lines.append(f"{buffer} = with_layout({buffer}, {self._layout(buffer)})")

    def _layout(self, buffer: Buffer) -> str:
        return f"{self._code(buffer.shape)}, {self._code(buffer.strides)}, {buffer.dtype}"

    def _check_size(self, buffer: Buffer, what: str) -> None:
        if buffer in self._in_kernels:  # libraries pass each other workspaces whose size tracing does not know
            refusal = f"refuse_size({buffer}, {self._code(buffer.shape)}, {what!r})"
            self.lines.append(f"if {buffer}.numel() != {self._code(product(buffer.shape))}: {refusal}")
