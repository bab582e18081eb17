"""What PyTorch runs between the kernels, and the modes that a compiled function may be called in."""

import pytest
import torch
import torch.nn.functional as F

import torch_tiles as tt
from tests.fx_lowering.harness import assert_same, check, compiled, copies, observe, programs_of


@pytest.fixture
def data_dependent_sizes():
    with torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True):
        yield


def reasons(function, *args):
    return {fallback.op: fallback.reason for fallback in tt.explain(function, *args).fallbacks}


def test_complex_tensors(device):
    def function(x):
        spectrum = torch.fft.rfft(x.sin()) * 2j
        return spectrum.conj().imag + 1, torch.view_as_real(spectrum * spectrum).sum(-1), x == 1j

    check(function, x := torch.randn(4, 16, device=device, requires_grad=True))
    assert reasons(function, x)["aten.mul.Tensor"] == "kernels do not compute in torch.complex64"


def test_sparse_tensors(device):
    def function(table, ids):
        return F.embedding(ids, table * 2, sparse=False).sum(0), torch.sparse.mm(
            table.relu().to_sparse(), table.t()
        ) + 1

    check(function, torch.randn(6, 5, device=device), torch.tensor([1, 4], device=device), fullgraph=False)


def test_jagged_tensors(device):
    def function(x):
        return (x * 2).relu()

    x = torch.nested.nested_tensor([torch.randn(2, 4), torch.randn(5, 4)], layout=torch.jagged, device=device)
    torch.testing.assert_close(compiled(function)(x).values(), function(x).values())


def test_a_sparse_gradient(device):
    def function(table, ids):
        return F.embedding(ids, table, sparse=True).sin().sum()

    table, ids = torch.randn(5, 3, device=device, requires_grad=True), torch.tensor([1, 2, 1], device=device)
    ours, eagers = (torch.autograd.grad(each(table, ids), table)[0] for each in (compiled(function), function))
    assert ours.is_sparse
    torch.testing.assert_close(ours.to_dense(), eagers.to_dense())


def test_cond(device):
    def function(x):
        return torch.cond(x.sum() > 0, lambda y: y.sin() * 2, lambda y: y.cos(), (x + 1,)).exp()

    ours = compiled(function)
    for sign in (1, -1):
        args = ((torch.rand(3, 7, device=device) * sign).requires_grad_(),)
        assert_same(observe(ours, copies(args)), observe(function, copies(args)))


@pytest.mark.usefixtures("data_dependent_sizes")
def test_one_graph_serves_sizes_that_depend_on_data(device):
    def function(x, limit):
        kept = x[x[:, 0] > limit]
        return (
            (kept * 2).softmax(-1),
            kept.sum(0),
            kept.detach().cumsum(0),
            kept.log_softmax(-1),
            torch.cat([kept, x]).amax(0),
        )

    ours, x = compiled(function), torch.arange(120.0, device=device).view(40, 3).div(30).requires_grad_()
    with programs_of() as programs:
        for limit in (2.05, -1.0, 3.85, 9.0):  # some rows, all, one and none
            args = (x, torch.tensor(limit, device=device))
            assert_same(observe(ours, copies(args)), observe(function, copies(args)))
    assert len(programs) == 2


@pytest.mark.usefixtures("data_dependent_sizes")
def test_a_check_on_data_is_made_before_kernels_rely_on_it(device):
    def function(x, length):
        n = length.item()
        torch._check(n >= 0)
        torch._check(n <= x.shape[0])
        return x[:n] + torch.arange(n, device=x.device), x * x[0].item()

    ours, x = compiled(function), torch.randn(20, device=device)
    for length in (7, 0, 20):
        torch.testing.assert_close(ours(x, torch.tensor(length)), function(x, torch.tensor(length)))
    with pytest.raises(RuntimeError, match="<= 20"):
        ours(x, torch.tensor(5000))


@pytest.mark.usefixtures("data_dependent_sizes")
@pytest.mark.parametrize("target", ["cpu", "emulator"])
@pytest.mark.parametrize("use", [lambda x, ids: x[ids] + 1, lambda x, ids: x.index_fill(0, ids, 1)])
def test_indexing_a_tensor_that_turns_out_empty_raises(use, device):
    with pytest.raises(tt.KernelFault, match="index out of range"):
        compiled(lambda x, ids: use(x[x > 0], ids))(-torch.ones(9), torch.tensor([0, 0]))


def test_graphs_that_mix_devices(gpu):
    def function(x, scale, table):
        y = x * (scale + 1) + table.exp().to(x.device)
        return y[torch.tensor([2, 0])], y.sum().cpu() * scale, torch.where(y > 0, y, scale), y.to("cuda:0") + 1

    check(function, torch.randn(4, 9, device=gpu, requires_grad=True), torch.tensor(0.5), torch.randn(9))


def test_deterministic_mode_leaves_unordered_sums_to_pytorch(device):
    def function(x, ids):
        return x.new_zeros(4).index_add(0, ids, x), ids.new_zeros(4).index_add(0, ids, ids)

    args = torch.randn(500, device=device), torch.randint(4, (500,), device=device)
    torch.use_deterministic_algorithms(True)
    try:
        (fallback,) = tt.explain(function, *args).fallbacks
        torch.testing.assert_close(compiled(function)(*args), function(*args), rtol=0, atol=0)
    finally:
        torch.use_deterministic_algorithms(False)
    assert "deterministic" in fallback.reason


def test_function_transforms(device):
    def loss(w, x):
        return F.layer_norm(x @ w, (4,)).tanh().square().sum()

    def function(w, xs):
        each = torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0))(w, xs)
        return each, torch.func.jvp(torch.sin, (w,), (w * 2,)), torch.func.jacrev(lambda v: v.softmax(0))(w[0])

    check(function, torch.randn(6, 4, device=device), torch.randn(3, 6, device=device))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_gradient_modes_around_and_inside(mode, device):
    def function(x):
        with torch.no_grad():
            scale = x.abs().amax()
        return x / scale

    x = torch.randn(9, device=device, requires_grad=True)
    check(function, x)
    with mode():
        result = compiled(function)(x)
    torch.testing.assert_close(result, function(x))
    assert not result.requires_grad


def test_autocast(device):
    def function(x, w, labels):
        with torch.autocast(device, torch.bfloat16):
            return F.cross_entropy(F.gelu(x @ w), labels)

    x, w = (torch.randn(shape, device=device, requires_grad=True) for shape in [(8, 16), (16, 10)])
    args = x, w, torch.randint(10, (8,), device=device)
    in_bfloat16 = {"output 0": 2e-2, "gradient 0": 2e-2, "gradient 1": 2e-2}
    assert_same(observe(compiled(function), copies(args)), observe(function, copies(args)), in_bfloat16)


def test_double_backward_fails_with_pytorchs_error():
    x = torch.randn(5, requires_grad=True)
    with pytest.raises(RuntimeError, match="does not currently support double backward"):
        (grad,) = torch.autograd.grad(compiled(lambda x: x.sin().sum())(x), x, create_graph=True)
        grad.sum().backward()


@pytest.mark.parametrize("unique", [torch.unique, torch.unique_consecutive])
def test_the_counts_of_unique_stay_integers(unique, device, data_dependent_sizes):
    x = torch.tensor([[1.0, 2], [1, 2], [3, 4]], device=device)
    check(lambda x: unique(x, return_inverse=True, return_counts=True, dim=0), x)
    many = torch.ones(259, dtype=torch.bfloat16, device=device)  # more than bf16 can count
    check(lambda x: unique(x, return_counts=True)[1] + 2, many)


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32, torch.float64])
def test_weighted_counts_have_eagers_type(dtype, device, data_dependent_sizes):
    ids, weights = torch.tensor([0, 2, 2], device=device), torch.tensor([1.5, 2.25, 3], device=device).to(dtype)
    check(lambda ids, weights: (ids.bincount(weights) + 1, ids.int().bincount() + 1), ids, weights)


def test_the_gradient_of_a_fill_value_counts_each_index_once(device):
    x, value = torch.randn(5, 5, device=device, requires_grad=True), torch.ones((), device=device, requires_grad=True)
    check(lambda x, ids, value: x.index_fill(1, ids, value), x, torch.tensor([0, 1, 1, 3, 0], device=device), value)


def test_no_kernel_reads_a_result_of_another_size_than_was_traced(device):
    @torch.library.custom_op("tiles_test::first_two", mutates_args=())
    def first_two(x: torch.Tensor) -> torch.Tensor:
        return x[:2].clone()

    first_two.register_fake(torch.empty_like)
    with pytest.raises(tt.LaunchError, match=r"first_two.* shape \[2\], but was traced with shape \[8\]"):
        compiled(lambda x: first_two(x) + 1)(torch.ones(8, device=device))


@pytest.mark.parametrize("ends", [(4.3, -3), (0, 30), (-2.9, 2**25 + 1)])
def test_evenly_spaced_integers_are_eagers(ends, device):
    x = torch.zeros(28, dtype=torch.int64, device=device)
    check(lambda x: x + torch.linspace(*ends, 28, dtype=x.dtype, device=x.device), x)


@pytest.mark.parametrize("extreme", [torch.max, lambda x: x.min(0).values])
def test_the_extreme_of_nothing_is_refused(extreme, device, data_dependent_sizes):
    function, x = compiled(lambda x: extreme(x[x > 9])), torch.arange(4, device=device)
    assert function(x + 7) == 10
    with pytest.raises((RuntimeError, IndexError), match="reduction dim"):
        function(x)


@pytest.mark.parametrize(("dtype", "value"), [(torch.float16, -1e9), (torch.uint8, 300), (torch.int32, 2**40)], ids=str)
@pytest.mark.parametrize("fill", [torch.full_like, lambda x, value: x.masked_fill(x > 0, value)])
def test_a_fill_that_overflows_is_refused(fill, dtype, value):
    with pytest.raises(RuntimeError, match="without overflow"):
        compiled(lambda x: fill(x, value) + 1)(torch.ones(3, dtype=dtype))
