"""What kinds of exported program can be packaged, and what packaging makes of them."""

import collections
import dataclasses
import functools
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import torch_tiles as tt
import torch_tiles.language as tl
from tests.conftest import GPU
from tests.fx_lowering.fake_gpu import FakeGpu
from tests.fx_lowering.harness import programs_of
from torch_tiles.fx_lowering.execution.cuda_graphs import runner, static_tensors
from torch_tiles.fx_lowering.execution.cuda_graphs.recording import Recording
from torch_tiles.packaging import structure
from torch_tiles.torch_internals import capturing


class Function(nn.Module):
    def __init__(self, function, **weights):
        super().__init__()
        self.function = function
        for name, weight in weights.items():
            self.register_buffer(name, weight)

    def forward(self, *args):
        return self.function(*args, **self._buffers)


@pytest.fixture
def load(tmp_path):
    """Packages a function and loads it. From then on, a warning that something is compiled is an error."""

    def package_and_load(function, *example, shapes=None, edit=lambda program: program, **options):
        module = function if isinstance(function, nn.Module) else Function(function)
        program = torch.export.export(module, example, dynamic_shapes=shapes and (shapes,))
        tt.package(edit(program), tmp_path / "package", **options)
        warnings.filterwarnings("error", ".*compiled (now|again)")
        return tt.load(tmp_path / "package")

    return package_and_load


def test_rows_and_columns_of_any_size(load, device):
    def function(x):
        return x.softmax(1), x.sum(0), x.cumsum(1)

    package = load(function, torch.randn(5, 24, device=device), shapes=({0: Dim("rows", max=9), 1: Dim("n", max=304)},))
    for shape in [(5, 24), (1, 1), (9, 304), (2, 299), (4, 64), (3, 65), (7, 17), (8, 256)]:
        x = torch.randn(shape, device=device)
        torch.testing.assert_close(package(x), function(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("target", ["cpu", GPU])
def test_a_size_with_no_limit(load, device):
    package = load(lambda x: x.sum(), torch.ones(10, device=device), shapes=({0: Dim("n")},))
    for n in (3, 10, 4097, 3_000_001):
        assert package(torch.ones(n, device=device)) == n


def test_what_the_export_assumed_of_sizes_is_checked(load):
    def function(x, y):
        return x + y[1:] if x.shape[0] % 2 == 0 else x

    package = load(function, torch.ones(4), torch.ones(5), shapes=({0: Dim.AUTO}, {0: Dim.AUTO}))
    assert package(torch.ones(6), torch.ones(7)).tolist() == [2] * 6
    with pytest.raises(ValueError, match=r"exported for arguments with .*args_0\.size\(\)\[0\] % 2"):
        package(torch.ones(5), torch.ones(6))
    with pytest.raises(ValueError, match=r"argument 'args_1' is 9, but must be 7, to go with dimension 0 of .*args_0"):
        package(torch.ones(6), torch.ones(9))


def test_a_size_that_comes_from_data(load):
    def function(x):
        return (x[x > 0] * 2).sum(), x.nonzero()

    package = load(function, torch.randn(50))
    for x in (torch.randn(50), -torch.ones(50)):
        torch.testing.assert_close(package(x), function(x))


def test_sizes_on_both_sides_of_a_lowerings_limit_have_graphs(load):
    def sine_if_few(x):
        return x.cos() if x.numel() <= 100 else x + 1

    shapes = ({0: Dim("rows", max=30), 1: Dim("columns", max=30)},)
    rules = tt.Rules(decompositions={torch.ops.aten.sin: sine_if_few})
    package = load(torch.sin, torch.randn(4, 5), shapes=shapes, rules=rules)
    for shape in [(4, 5), (1, 30), (10, 10), (10, 11), (30, 30)]:
        torch.testing.assert_close(package(x := torch.randn(shape)), sine_if_few(x))


def test_sizes_that_compiling_ruled_out_are_compiled_with_a_warning(load):
    def function(x):
        return F.group_norm(x, 1) * 2  # whose lowering fixes the channels

    package = load(function, torch.randn(2, 4, 3), shapes=({1: Dim.AUTO},))
    with pytest.warns(UserWarning, match="no graph for these sizes"):
        torch.testing.assert_close(package(x := torch.randn(2, 6, 3)), function(x))


@pytest.mark.parametrize("edit", [lambda program: program, lambda program: program.run_decompositions({})])
def test_an_argument_is_changed_in_place(edit, load):
    package = load(lambda cache, x: cache.add_(x.flip(0)).sum(), torch.zeros(4), torch.ones(4), edit=edit)
    memory = torch.zeros(8)
    assert package(memory[::2], torch.arange(4.0)) == 6
    assert memory.tolist() == [3, 0, 2, 0, 1, 0, 0, 0]
    with pytest.raises(ValueError, match="'args_0' and 'args_1' overlap"):
        package(memory[:4], memory[2:6])


def test_an_expanded_example_does_not_swallow_a_whole_tensor(load):
    package = load(torch.sin, torch.ones(3).expand(2, 3))
    with pytest.raises(ValueError, match="exported as an expanded tensor"):
        package(torch.randn(2, 3))


def test_what_depends_only_on_weights_is_folded_unless_it_widens_them(load):
    def function(x, low, high, codes, scale):
        return x @ (low @ high).tanh(), x @ (codes * scale), low.exp()

    weights = {"low": torch.randn(200, 2), "high": torch.randn(2, 20), "scale": torch.rand(200)}
    module = Function(function, codes=torch.randint(-9, 9, (200, 200), dtype=torch.int8), **weights)
    with programs_of() as programs:
        package = load(module, x := torch.randn(3, 200))
    once, each_call = ({o.op for step in each.steps for o in getattr(step, "origins", ())} for each in programs)
    assert "tanh" in once - each_call and {"mul", "exp"} <= each_call - once
    package(x)[2].zero_()  # a result is the caller's own
    torch.testing.assert_close(package(x), module(x), rtol=1e-4, atol=1e-3)


def test_a_constant_attention_mask_is_dropped_as_in_a_compiled_model(load):
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x, torch.arange(8)[:, None] >= torch.arange(8)[None, :])

    with programs_of() as programs:
        package = load(attend, x := torch.randn(1, 2, 8, 16))
    assert len(programs[0].steps) == 1
    torch.testing.assert_close(package(x), attend(x))


def test_attention_against_a_cache_of_any_length_has_our_kernels(load, ptx_device):
    def attend(q, cache):
        return F.scaled_dot_product_attention(q, cache, cache)

    def arguments(length):
        return [torch.randn(1, 2, n, 16, device=ptx_device) for n in (1, length)]

    with programs_of() as programs:
        package = load(attend, *arguments(20), shapes=(None, {2: Dim("length", max=40)}))
    assert all(step.given for step in programs[0].steps)
    for length in (20, 1, 7, 32, 40):
        torch.testing.assert_close(package(*(given := arguments(length))), attend(*given), rtol=1e-3, atol=1e-3)


def test_masked_attention_of_any_batch_and_length_needs_no_compiler(load, ptx_device):
    def attend(x, keep):
        return F.scaled_dot_product_attention(x, x, x, keep[:, None, None])

    def arguments(batch, length):
        x = torch.randn(batch, 2, length, 16, device=ptx_device, dtype=torch.float16)
        return x, (torch.arange(length, device=ptx_device) % 3 == 0).repeat(batch, 1)

    batch, length = Dim("batch", max=8), Dim("length", max=200)
    package = load(attend, *arguments(2, 20), shapes=({0: batch, 2: length}, {0: batch, 1: length}))
    for sizes in ((1, 5), (3, 70), (5, 128), (8, 48)):
        torch.testing.assert_close(package(*(given := arguments(*sizes))), attend(*given), rtol=2e-3, atol=2e-3)


def test_random_numbers_are_not_folded(load):
    package = load(Function(lambda x, w: x + F.dropout(w), w=torch.ones(64)), x := torch.zeros(64))
    assert not torch.equal(package(x), package(x))


def test_the_bodies_of_a_cond_are_stored(load):
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: x.sin() + 1, lambda x: x.cos() * 2, (x,))

    package = load(function, torch.ones(4))
    for x in (torch.ones(4), -torch.ones(4)):
        torch.testing.assert_close(package(x), function(x))


@pytest.mark.parametrize("target", ["cpu", GPU])
def test_cuda_graphs_replay_a_package(load, device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(runner, "_device_state", functools.cache(runner._Device))
        monkeypatch.setattr(capturing, "Gpu", FakeGpu)
        monkeypatch.setattr(static_tensors, "DEVICE_TYPE", "cpu")
    replays, replay = [], Recording.replay
    monkeypatch.setattr(Recording, "replay", lambda *arguments: (replays.append(1), replay(*arguments))[1])
    model = nn.Sequential(*(layer for _ in range(3) for layer in (nn.Linear(64, 64), nn.GELU()))).to(device)
    package = load(model, torch.randn(256, 64, device=device), mode="reduce-overhead")
    for _ in range(4):
        torch.testing.assert_close(package(x := torch.randn(256, 64, device=device)), model(x), rtol=1e-3, atol=1e-3)
    assert len(replays) == 2


def test_rules_are_compiled_in_and_needed_to_compile_again(load, tmp_path):
    rules, x = tt.Rules(decompositions={torch.ops.aten.sin: torch.cos}), torch.randn(4)
    torch.testing.assert_close(load(torch.sin, x, rules=rules)(x), x.cos())
    with tt.emulate():
        with pytest.raises(tt.PackageError, match="was made with rules"):
            tt.load(tmp_path / "package")
        with pytest.warns(UserWarning, match="compiled again"):
            torch.testing.assert_close(tt.load(tmp_path / "package", rules=rules)(x), x.cos())


Pair = collections.namedtuple("Pair", ["low", "high"])


@dataclasses.dataclass
class Result:
    pair: Pair
    rest: list


torch.export.register_dataclass(Result)


def test_results_keep_their_classes_where_those_are_imported(load, monkeypatch, tmp_path):
    package, x = load(lambda x: Result(Pair(x.min(), x.max()), [x + 1]), torch.randn(4)), torch.arange(4.0)
    monkeypatch.setitem(structure.sys.modules, __name__, None)
    stand_in = tt.load(tmp_path / "package")(x)
    assert (type(package(x)), type(package(x).pair), type(stand_in)) == (Result, Pair, structure.Fields)
    assert stand_in.pair.high == stand_in["pair"]["high"] == package(x).pair.high == 3


@tt.autotune([tt.Config({}, pre_hook=lambda values: values["x"].zero_())], key=[])
@tt.jit
def hooked(x):
    tl.atomic_add(x, 1)


def test_what_cannot_be_packaged_is_named(load, tmp_path):
    with pytest.raises(TypeError, match="not a Linear"):
        tt.package(nn.Linear(2, 2), tmp_path / "package")
    with pytest.raises(tt.PackageError, match="hooked has a pre_hook"):
        load(lambda x: (hooked[(1,)](x), x)[1], torch.ones(1))
    program = torch.export.export(nn.Linear(2, 2, device="meta"), (torch.ones(2, device="meta"),))
    with pytest.raises(tt.PackageError, match="weight 'weight' has no values"):
        tt.package(program, tmp_path / "package")
    with pytest.raises(tt.PackageError, match="its folder does not exist"):
        tt.package(program, tmp_path / "nowhere" / "package")
    assert not list(tmp_path.iterdir())
