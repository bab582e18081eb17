"""Each patch has a case that passes with it, and that shows PyTorch's fault without it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._functorch import config
from torch._functorch._aot_autograd import autograd_cache
from torch._higher_order_ops.schema import HopSchemaGenerator
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import _get_current_dispatch_mode

from tests.fx_lowering.harness import check, compiled, programs_of
from tests.fx_lowering.test_cache import attend, either_guard, lowerings  # noqa: F401
from tests.fx_lowering.test_in_place import add_one
from torch_tiles.torch_internals import patches

CASES = {}


def case(*names):
    return lambda function: CASES.update(dict.fromkeys(names, function))


def elsewhere(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@case("unique")
def _(request):
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        check(lambda x: x.unique(return_inverse=True)[1] + 1, torch.tensor([2.0, 0.5, 2.0]))


@case("remembered_schema")
def _(request):
    made, finish = [], HopSchemaGenerator.gen_schema
    counting = lambda self: made.append(self) or finish(self)  # noqa: E731
    request.getfixturevalue("monkeypatch").setattr(HopSchemaGenerator, "gen_schema", counting)
    region = torch.compiler.nested_compile_region(lambda x: x.sin() * x)
    check(lambda x: region(region(region(region(region(region(x * 1)))))), torch.randn(4, requires_grad=True))
    assert 0 < len(made) < 6


@case("bincount")
def _(request):
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        check(lambda x, w: x.bincount(w) + 1, torch.tensor([2, 0, 2]), torch.tensor([0.5, 0.25, 0.125]))


@case("tangent_layout")
def _(request):
    check(lambda x: (x * 2).unfold(0, 3, 1), torch.randn(6, requires_grad=True))


@case("keep_strides")
def _(request):
    check(lambda x: (x.t() * 2).tril_().as_strided((8,), (1,)) + 1, torch.randn(4, 8))


@case("place_written_views")
def _(request):
    x = torch.zeros(12)
    compiled(lambda row: add_one(row[1:3]))(x[1:9])
    assert x.nonzero().flatten().tolist() == [2, 3]


@case("leave_absent_gradients")
def _(request):
    x = torch.zeros(4, requires_grad=True)
    compiled(lambda x: (x * 2, x.sqrt()))(x)[0].sum().backward()
    assert x.grad.tolist() == [2] * 4


@case("_with_pinned_values")
def _(request):
    x = torch.ones(64, requires_grad=True)
    with config.patch(activation_memory_budget=0.0):
        (y := compiled(torch.nn.functional.dropout)(x)).sum().backward()
    assert torch.equal(x.grad, y)


@case("_our_op_list")
def _(request):
    with programs_of() as programs:
        check(lambda x, y: torch.cat([x, y]).flip(0).sin(), *(torch.randn(64, requires_grad=True) for _ in range(2)))
    assert [saved.shape for saved in programs[0].outputs[1:]] == [(64,), (64,)]


@case("_our_setting")
def _(request):
    is_patched = any(each.stage == "settings" for each in patches.PATCHES)
    with patches.applied("settings", {"cse": False}) if is_patched else config.patch(cse=False):
        assert not config.cse and elsewhere(lambda: config.cse)


@case("key_of")
def _(request):
    lowered, x = request.getfixturevalue("lowerings"), torch.randn(1, 2, 8, 8)
    for kernel in (SDPBackend.FLASH_ATTENTION, SDPBackend.MATH, SDPBackend.MATH):
        torch.compiler.reset()
        with sdpa_kernel(kernel):
            compiled(attend)(x)
    compiled(attend, options={"round_every_op": True})(x)
    assert len(lowered) == 3


@case("guards_of")
def _(request):
    lowered = request.getfixturevalue("lowerings")
    for rows in (24, 28):
        torch.compiler.reset()
        compiled(either_guard, dynamic=True)(torch.randn(rows, 6, 9))
    assert len(lowered) == 2


@case("write_entry", "read_entries")
def _(request):
    lowered = request.getfixturevalue("lowerings")
    for _ in range(2):
        torch.compiler.reset()
        compiled(torch.sin)(torch.randn(4))
    assert len(lowered) == 1


@case("with_real_tensors")
def _(request):
    """Only a GPU's constants fail to copy, so this looks at the mode itself."""
    request.getfixturevalue("lowerings")
    modes = []
    write = patches.caching.write_entry
    spy = lambda *args: (modes.append(_get_current_dispatch_mode()), write(*args))  # noqa: E731
    table = [each._replace(replacement=spy) if each.replacement is write else each for each in patches.PATCHES]
    request.getfixturevalue("monkeypatch").setattr(patches, "PATCHES", table)
    compiled(torch.sin)(torch.randn(4, requires_grad=True))
    assert modes == [None]


@pytest.fixture(params=patches.PATCHES, ids=lambda patch: patch.replacement.__name__)
def patch(request, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_TILES_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "pytorchs"))
    return request.param


def test_the_case_passes_with_its_patch(patch, request):
    CASES[patch.replacement.__name__](request)


def test_the_fault_shows_without_its_patch_in_the_versions_listed(patch, request, monkeypatch):
    monkeypatch.setattr(patches, "PATCHES", [other for other in patches.PATCHES if other is not patch])
    if torch.__version__ < patch.since or (patch.fixed_in and torch.__version__ >= patch.fixed_in):
        CASES[patch.replacement.__name__](request)
    else:
        with pytest.raises((AssertionError, RuntimeError)):
            CASES[patch.replacement.__name__](request)


def test_another_thread_exports_as_if_we_were_not_compiling():
    class Model(torch.nn.Module):
        def forward(self, x):
            return (x.t() * 2).tril_()

    def export():
        return torch.export.export(Model(), (torch.randn(4, 8),)).run_decompositions({}).graph_module.code

    alone = export()
    with patches.applied("tracing"), patches.applied("caching", None):
        assert elsewhere(export) == alone != export()


def test_nothing_stays_patched():
    def state():
        return dict(vars(autograd_cache.AOTAutogradCache)), dict(vars(FunctionalTensorMode)), dict(patches.fake_ops)

    before = state()
    with pytest.raises(KeyError), patches.applied("tracing"):
        assert state() != before
        raise KeyError
    assert state() == before
