"""Launches inside torch.compile, autograd.Function and custom ops."""

import pytest
import torch
from torch._dynamo import convert_frame
from torch._dynamo.testing import CompileCounterWithBackend

import torch_tiles as tt
import torch_tiles.language as tl
from tests.runtime.samples import Matrix, axpy, blocks, increment, put, scaled_copy

BACKENDS = ["eager", "aot_eager", "tiles"]
WRITES_INPUT = False


def scaled_sum(x, y, a):
    out = torch.empty_like(x)
    axpy[blocks](x, y, out, a, x.numel(), BLOCK=64)
    return out


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_launch_is_part_of_the_graph(device, backend):
    def fn(x, y):
        return scaled_sum(x + 1, y, 2.0) - 3

    x, y = torch.randn(100, device=device), torch.randn(100, device=device)
    torch.testing.assert_close(torch.compile(fn, backend=backend, fullgraph=True)(x, y), 2 * (x + 1) + y - 3)


def test_a_launch_under_inductor(gpu):
    x, y = torch.randn(100, device=gpu), torch.randn(100, device=gpu)
    compiled = torch.compile(lambda x, y: scaled_sum(x + 1, y, 2.0) - 3, fullgraph=True)
    torch.testing.assert_close(compiled(x, y), 2 * (x + 1) + y - 3)


@pytest.mark.parametrize("backend", BACKENDS)
def test_writes_to_a_view_of_an_input_are_seen_in_order(backend):
    def fn(x):
        before = x * 1
        increment[(1,)](x[2:], 4, 4)
        return before, x * 1

    x = torch.zeros(8)
    before, after = torch.compile(fn, backend=backend, fullgraph=True)(x)
    assert before.tolist() == [0] * 8 and after.tolist() == x.tolist() == [0, 0, 1, 1, 1, 1, 0, 0]


def test_the_graph_knows_which_tensors_are_written():
    counter = CompileCounterWithBackend("eager")
    torch.compile(scaled_sum, backend=counter, fullgraph=True)(torch.zeros(4), torch.zeros(4), 1.0)
    (node,) = (node for node in counter.graphs[0].graph.nodes if "launch" in str(node.target))
    assert [tensor.name for tensor in node.args[1]] == ["out"] and len(node.args[2]) == 2


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_one_graph_serves_every_size_and_float(backend):
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(scaled_sum, backend=counter, fullgraph=True, dynamic=True)
    for n, a in [(100, 2.0), (256, 0.5), (33, -4.0), (70, 8.0)]:
        x, y = torch.randn(n), torch.randn(n)
        assert torch.equal(compiled(x, y, a), a * x + y)
    assert counter.frame_count == 1


def test_a_constant_that_follows_a_size_recompiles_only_when_it_changes():
    def fn(x):
        increment[(1,)](x, x.numel(), tt.next_power_of_2(x.numel()))

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(fn, backend=counter, fullgraph=True, dynamic=True)
    for n in (40, 50, 64, 65, 100):
        compiled(x := torch.zeros(n))
        assert x.eq(1).all()
    assert counter.frame_count == 2


def test_types_helpers_and_none_pass_through_the_graph():
    @tt.jit
    def negate(x):
        return -x

    @tt.jit
    def apply(x, out, bias, FN: tl.constexpr, TYPE: tl.constexpr, SHAPE: tl.constexpr, MODE: tl.constexpr):
        if bias is None and MODE == "on":
            tl.store(out + tl.arange(0, SHAPE[0]), FN(tl.load(x + tl.arange(0, SHAPE[0])).to(TYPE)))

    def fn(x):
        out = torch.empty_like(x)
        apply[(1,)](tt.reinterpret(x.view(torch.int32), tl.float32), out, None, negate, tl.int32, (2,), "on")
        return out

    assert torch.compile(fn, backend="aot_eager", fullgraph=True)(torch.tensor([1.5, -2.5])).tolist() == [-1, 2]


def test_autotuned_and_heuristic_kernels_get_the_grid_of_their_choice(device):
    configs = [tt.Config({}, num_warps=1), tt.Config({}, num_warps=2)]
    keep_last = {"early_config_prune": lambda configs, values: configs[1:]}
    inner = tt.heuristics({"BLOCK": lambda values: 64 // values["num_warps"]})(increment)
    kernel = tt.autotune(configs, ["n"], prune_configs_by=keep_last)(inner)
    x = torch.zeros(200, device=device)
    torch.compile(lambda x: kernel[blocks](x, x.numel()), backend="aot_eager", fullgraph=True)(x)
    assert x.eq(1).all()


def test_a_tuned_parameter_with_a_default_gets_the_grid_of_its_choice():
    configs = [tt.Config({"BLOCK": 128}), tt.Config({"BLOCK": 16})]
    kernel = tt.autotune(configs, [], prune_configs_by={"early_config_prune": lambda configs, _: configs[1:]})(axpy)
    x = torch.ones(200)
    torch.compile(lambda x: kernel[blocks](x, x, x, 1.0, 200), backend="aot_eager", fullgraph=True)(x)
    assert x.eq(2).all()


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_tuples_of_tensors_and_sizes_pass_through_one_graph(backend):
    def fn(x):
        out = torch.empty(x.shape[0], x.shape[1])
        scaled_copy[(x.shape[0],)]((x, out), Matrix(x.shape[1], x.stride()), (2.0, tl.constexpr(16)))
        return out + 1

    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(fn, backend=counter, fullgraph=True, dynamic=True)
    for shape in [(3, 7), (5, 9)]:
        assert torch.equal(compiled(x := torch.randn(shape).T), 2 * x + 1)
    assert counter.frame_count == 1


def test_a_kernel_that_starts_writing_another_tensor_is_refused(monkeypatch):
    @tt.jit
    def changing(x, out):
        tl.store(x if WRITES_INPUT else out, 1.0)

    compiled = torch.compile(lambda x, out: changing[(1,)](x, out), backend="aot_eager", fullgraph=True)
    compiled(torch.zeros(1), torch.zeros(1))
    monkeypatch.setitem(globals(), "WRITES_INPUT", True)
    with pytest.raises(tt.LaunchError, match="now also writes x"):
        compiled(torch.zeros(1), torch.zeros(1))


def test_a_wrong_launch_names_the_argument_while_tracing():
    with pytest.raises(Exception, match="argument 'value' is missing"):
        torch.compile(lambda x: put[(1,)](x), backend="eager", fullgraph=True)(torch.zeros(1))


def test_export_records_the_launch():
    class Model(torch.nn.Module):
        def forward(self, x, y):
            return scaled_sum(x, y, 2.0)

    exported = torch.export.export(Model(), (torch.zeros(100), torch.zeros(100))).module()
    x, y = torch.randn(100), torch.randn(100)
    assert torch.equal(exported(x, y), 2 * x + y)


class Triple(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return scaled_sum(x, x, 2.0)

    @staticmethod
    def backward(ctx, grad):
        return scaled_sum(grad.contiguous(), grad.contiguous(), 2.0)


@pytest.mark.parametrize("backend", [None, *BACKENDS])
def test_an_autograd_function(device, backend):
    def fn(x):
        return Triple.apply(x * x).sum()

    x = torch.randn(100, device=device, requires_grad=True)
    (torch.compile(fn, backend=backend, fullgraph=True) if backend else fn)(x).backward()
    torch.testing.assert_close(x.grad, 6 * x)


@torch.library.custom_op("torch_tiles_test::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return scaled_sum(x.contiguous(), x.contiguous(), 2.0)


triple.register_fake(lambda x: x.new_empty(x.shape))
triple.register_autograd(lambda ctx, grad: triple(grad))


def test_a_custom_op_passes_opcheck(device):
    results = torch.library.opcheck(triple, (torch.randn(100, device=device, requires_grad=True),))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("decorate", [lambda kernel: kernel, tt.heuristics({}), tt.autotune([], [])])
def test_a_launch_in_a_frame_that_dynamo_gives_up_on(decorate, monkeypatch):
    kernel, intercepted = decorate(tt.jit(increment.fn)), []
    trace_frame = convert_frame.CatchErrorsWrapper.__call__

    def watched(self, frame, *rest):
        intercepted.append(frame.f_code.co_name)
        return trace_frame(self, frame, *rest)

    monkeypatch.setattr(convert_frame.CatchErrorsWrapper, "__call__", watched)

    def fn(x):
        for _ in range(3):
            torch._dynamo.graph_break()
            kernel[blocks](x, x.numel(), BLOCK=4)
        return x * 2

    assert torch.compile(fn, backend="aot_eager")(torch.zeros(6)).eq(6).all()
    assert "fn" in intercepted and "build_ir" not in intercepted  # Dynamo must not trace our own compiler
