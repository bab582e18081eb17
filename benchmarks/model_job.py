"""Measures one model under one backend, in a process of its own."""

import argparse
import cProfile
import gc
import io
import pstats
import statistics
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.blocks import BLOCKS
from benchmarks.model_zoo import MODELS, Workload, by_name
from benchmarks.timing import DEVICE, use_side_stream

_SECONDS_IN_TURN = 0.1
_OUTPUT_SAMPLE, _GRADIENT_SAMPLE = 1 << 20, 1 << 12


def synchronize() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


class Job:
    def __init__(self, model_name: str, backend: str, options: argparse.Namespace) -> None:
        torch.manual_seed(0)
        with torch.device(DEVICE):
            build = (MODELS | BLOCKS).get(model_name)
            self.work: Workload = (
                build() if build else by_name(model_name, options.batch, options.length, options.train)
            )
        self.work.model.train(self.work.train)
        torch.cuda.empty_cache()  # of weights that were made in fp32, since many jobs share the device
        self.options, (self.backend, _, mode) = options, backend.partition(":")
        self.model: Callable[..., Any] = self.work.model
        self.step_seconds: list[float] = []
        self.is_random = _set_dropout(self.work.model, not options.no_dropout) and self.work.train
        if self.backend == "fp32":
            torch.backends.cudnn.allow_tf32 = False
            inputs = {name: _in_fp32(x) for name, x in self.work.inputs.items()}
            self.work = self.work._replace(model=self.work.model.float(), inputs=inputs, autocast=False)
        elif backend == "inductor:gpt-fast":  # its best for decoding: one-row products become tuned reductions
            self.model = torch.compile(
                self.model, options={"triton.cudagraphs": True, "coordinate_descent_tuning": True}
            )
        elif backend == "tiles:library-products":
            self.model = torch.compile(self.model, backend=_backend_named("tiles"), options={"library_products": True})
        elif self.backend != "eager":
            self.model = torch.compile(self.model, backend=_backend_named(self.backend), mode=mode or None)

    def step(self, model: Callable[..., Any]) -> torch.Tensor:
        """Leaves the gradients in the model until the next step."""
        torch.compiler.cudagraph_mark_step_begin()
        work = self.work
        if work.train:
            work.model.zero_grad()
            for tensor in work.inputs.values():
                tensor.grad = None
        with torch.set_grad_enabled(work.train), torch.autocast(DEVICE, torch.bfloat16, work.autocast):
            first = model(**work.inputs)[0]
        if work.train:
            first.backward(first.detach() if first.dim() else None)
        return first.detach()

    def seconds(self, steps: int) -> float:
        self.work.reset()
        synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            self.step(self.model)
        synchronize()
        return (time.perf_counter() - start) / steps

    def first_call(self) -> dict[str, Any]:
        self.work.reset()
        synchronize()
        start = time.perf_counter()
        output = self.step(self.model)
        synchronize()
        result: dict[str, Any] = {"first_call_s": time.perf_counter() - start}
        if not self.is_random:
            result["samples"] = {"distance": _sample([output], _OUTPUT_SAMPLE)}
            leaves = [*self.work.model.parameters(), *self.work.inputs.values()]
            if gradients := [leaf.grad for leaf in leaves if leaf.grad is not None]:
                result["samples"]["gradient_distance"] = _sample(gradients, _GRADIENT_SAMPLE)
                gradients.clear()
        self._free_memory()
        return result

    def settle(self) -> None:
        """A model that changes its own state in its first call is compiled again in its second."""
        self.seconds(1)
        self._free_memory()

    def _free_memory(self) -> None:
        self.work.model.zero_grad()
        torch.cuda.empty_cache()

    def profile_first_call(self) -> dict[str, Any]:
        with cProfile.Profile() as profile:
            self.first_call()
        text = io.StringIO()
        stats = pstats.Stats(profile, stream=text)
        stats.sort_stats("cumulative").print_stats("torch_tiles|aot_autograd.py|convert_frame.py", 45)
        stats.sort_stats("tottime").print_stats(15)
        return {"notes": text.getvalue()}

    def take_turn(self) -> None:
        """Times a few steps. Needs the device to itself, and leaves its memory to the next job."""
        self.seconds(2)
        self.step_seconds.append(self.seconds(max(2, round(_SECONDS_IN_TURN / self.seconds(1)))))
        self._free_memory()

    def steady_state(self) -> dict[str, Any]:
        """The median of the turns taken, and the memory that steps need."""
        on_gpu = DEVICE == "cuda"
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        self.seconds(4)
        result: dict[str, Any] = {"step_ms": 1e3 * statistics.median(self.step_seconds)}
        if on_gpu:
            result["peak_gib"] = torch.cuda.max_memory_allocated() / 2**30
            result["reserved_gib"] = torch.cuda.max_memory_reserved() / 2**30
        if on_gpu and self.options.soak:
            before = torch.cuda.memory_reserved()
            for _ in range(self.options.soak):
                self.seconds(1)
            result["growth_mib"] = (torch.cuda.memory_reserved() - before) / 2**20
        if self.work.flops:
            result["tflops"] = self.work.flops / result["step_ms"] / 1e9
        if self.options.profile:
            result["notes"] = "\n".join([self._kernel_profile(), *_unfused_ops(self.backend)])
        if self.work.nbytes:
            from benchmarks.kernels import measure_bandwidth  # it imports the backend, which a first call must pay for

            use_side_stream()
            result["floor_share"] = self.work.nbytes / measure_bandwidth()[1] / (1e3 * result["step_ms"])
        self._free_memory()
        return result

    def _kernel_profile(self) -> str:
        self.work.reset()
        with torch.profiler.profile() as profile:
            self.step(self.model)
            synchronize()
        microseconds, launches = Counter[str](), Counter[str]()
        for event in profile.events():
            if event.device_type.name.lower() == DEVICE and not event.is_user_annotation:
                microseconds[event.name] += event.device_time if DEVICE == "cuda" else event.self_cpu_time_total
                launches[event.name] += 1
        total = microseconds.total() or 1
        generated = sum(time for name, time in microseconds.items() if name.startswith(("fused_", "triton_")))
        lines = [f"{launches.total()} kernels, {total / 1e3:.2f} ms, {generated / 1e3:.2f} ms in generated ones"]
        for name, spent in microseconds.most_common(self.options.profile):
            lines.append(f"{spent / total:6.1%} {spent:9.0f} µs {launches[name]:4} x {name[:110]}")
        return "\n".join(lines)


def _in_fp32(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().float().requires_grad_(tensor.requires_grad) if tensor.is_floating_point() else tensor


def _set_dropout(model: torch.nn.Module, wanted: bool) -> bool:
    """Returns whether any is left."""
    left = False
    for module in model.modules():
        for name, value in list(vars(module).items()):
            is_rate = name == "p" if isinstance(module, torch.nn.Dropout) else "drop" in name
            if is_rate and isinstance(value, float) and value:
                setattr(module, name, value * wanted)
                left = wanted
    return left


def _sample(tensors: list[torch.Tensor], count: int) -> Any:
    """Evenly spread elements, scaled so that each tensor keeps its share of the norm."""
    steps = [tensor.numel() // count | 1 for tensor in tensors]
    parts = [tensor.flatten()[::step].double() * step**0.5 for tensor, step in zip(tensors, steps, strict=True)]
    return torch.cat(parts).cpu().numpy()


def _backend_named(name: str) -> Any:
    """The benchmarks also run from a checkout that is not installed, and so has no entry point."""
    if name != "tiles":
        return name

    def tiles(*args: Any, **kwargs: Any) -> Any:
        from torch_tiles.fx_lowering.backend import compile_graph

        return compile_graph(*args, **kwargs)

    return tiles


def _unfused_ops(backend: str) -> list[str]:
    if backend != "tiles":
        return []
    from torch_tiles.fx_lowering.execution.module import CompiledGraph
    from torch_tiles.fx_lowering.inspection.report import Report

    report = Report.of([each for each in gc.get_objects() if type(each) is CompiledGraph])
    counts = Counter([*report.library_calls, *(f"FALLBACK {each}" for each in report.fallbacks), *report.uncaptured])
    return [f"{count:4} x {what}" for what, count in counts.most_common()]
