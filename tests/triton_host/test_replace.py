import importlib
import itertools
import re
import sys
import textwrap
from pathlib import Path
from types import ModuleType

import pytest
import torch

import torch_tiles as tt
import torch_tiles.language as tl

_serial = itertools.count()


@pytest.fixture
def package(tmp_path, monkeypatch):
    """Writes a package with these modules, and gives its name."""
    monkeypatch.syspath_prepend(tmp_path)

    def write(source="", **submodules):
        folder = tmp_path / f"library{next(_serial)}"
        folder.mkdir()
        for name, text in {"__init__": source, **submodules}.items():
            (folder / f"{name}.py").write_text(textwrap.dedent(text))
        importlib.invalidate_caches()
        return folder.name

    return write


def replaced(name):
    tt.replace_triton(name)
    return importlib.import_module(name)


def test_only_the_named_package_gets_us(package, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", real := ModuleType("triton"))
    other = package("import triton")
    library = replaced(package(f"import triton, {other} as other\nfrom . import inner", inner="import triton"))
    assert library.triton.jit is library.inner.triton.jit is tt.jit
    assert library.other.triton is real is sys.modules["triton"]


def test_every_form_of_import_finds_us_with_no_triton_installed(package, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    library = replaced(
        package("""
        import importlib
        import triton.language as tl
        import triton.runtime.jit
        from triton import language, knobs
        from triton.language.extra.cuda.libdevice import tanh
        from triton.language.standard import sum
        from triton.runtime import *
        from triton.runtime.driver import driver as same_driver

        def late():
            from triton.testing import do_bench
            return do_bench, importlib.import_module("triton.language"), __import__("triton").Config
        """)
    )
    assert library.tl is library.language is tl and library.tanh is tl.extra.libdevice.tanh and library.sum is tl.sum
    assert library.triton.runtime.jit.JITFunction is library.JITFunction is tt.JITFunction
    assert library.driver is library.same_driver is tt.runtime.driver
    assert library.late() == (tt.testing.do_bench, tl, tt.Config)


def test_probes_answer_for_us(package):
    library = replaced(package("import importlib.util, importlib.metadata\nfrom importlib.util import find_spec"))
    for find_spec in (library.find_spec, library.importlib.util.find_spec):
        assert find_spec("triton") and find_spec("triton.language.extra.libdevice") and find_spec("json")
        assert not find_spec("triton.experimental.gluon") and not find_spec("triton.language.extra.hip")
    assert library.importlib.metadata.version("triton") == tt.__version__
    assert library.importlib.metadata.version("pytest") == pytest.__version__


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ("from triton.experimental import gluon", ModuleNotFoundError, "Gluon is absent"),
        ("import triton.experimental.gluon.language", ModuleNotFoundError, "Gluon is absent"),
        ("from triton.runtime.cache import FileCacheManager", ModuleNotFoundError, "TORCH_TILES_CACHE_DIR"),
        ("from triton.runtime.jit import MockTensor", ImportError, "torch.dtype"),
        ("import triton\ntriton.MockTensor", AttributeError, "pass kernel.warmup the torch.dtype"),
        ("import triton.kernels", ModuleNotFoundError, "No module named 'triton.kernels'"),
    ],
)
def test_a_name_that_we_lack_says_what_to_write(package, source, error, message):
    with pytest.raises(error, match=message):
        replaced(package(source))


def test_a_reloaded_module_and_a_subpackage_keep_us(package):
    name = package("from . import inner", inner="import triton")
    tt.replace_triton(f"{name}.inner")
    assert importlib.reload(sys.modules[f"{name}.inner"]).triton.jit is tt.jit


def test_what_a_library_patches_stays_with_the_libraries(package, monkeypatch):
    library, ours = replaced(package("import triton")), tt.autotune
    monkeypatch.setattr(library.triton, "autotune", None)
    assert tt.autotune is ours


def test_a_wrong_package_is_named_and_changes_nothing(package, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", real := ModuleType("triton"))
    imported, fresh = package(), package("import triton")
    importlib.import_module(imported)
    with pytest.raises(RuntimeError, match=f"{imported} is already imported"):
        tt.replace_triton(fresh, imported)
    with pytest.raises(ModuleNotFoundError, match="no_such_library is not installed"):
        tt.replace_triton(fresh, "no_such_library")
    for wrong, message in [("fla-core", "imported by"), (torch, "imported by"), ("torch._inductor", "the real Triton")]:
        with pytest.raises(ValueError, match=message):
            tt.replace_triton(wrong)
    with pytest.raises(TypeError, match="needs a package"):
        tt.replace_triton()
    assert importlib.import_module(fresh).triton is real


def test_a_helper_of_the_real_tritons_says_how_to_replace_it():
    helper = type("JITFunction", (), {"__module__": "triton.runtime.jit", "__call__": lambda self, x: x})()

    @tt.jit
    def kernel(out):
        helper(out)

    with pytest.raises(tt.CompilationError, match=r"(?s)belongs to the real Triton.*tt\.replace_triton"):
        kernel[(1,)](torch.zeros(1))


def test_asking_twice_is_harmless(package):
    name = package("import triton")
    assert replaced(name) is replaced(name)


def test_the_docs_conftest_lets_the_emulator_find_a_librarys_race(package):
    name = package("""
        import triton
        import triton.language as tl

        @triton.jit
        def total(x, out):
            tl.store(out, tl.load(out) + tl.load(x + tl.program_id(0)))
        """)
    docs = (Path(__file__).parents[2] / "docs" / "triton.md").read_text()
    conftest = re.search(r"```python\n(# conftest.py.*?)```", docs, re.DOTALL)[1]
    exec(conftest.replace("mylibrary", name).replace("@pytest.fixture(autouse=True)\n", ""), names := {})
    library = importlib.import_module(name)
    for _ in names["emulator"]():
        with pytest.raises(tt.KernelFault, match="race"):
            library.total[(2,)](torch.ones(2), torch.zeros(1))


def test_a_librarys_launch_is_captured_by_torch_compile(package):
    library = replaced(
        package("""
        import torch, triton
        import triton.language as tl

        @triton.jit
        def double(x, out, n, BLOCK: tl.constexpr):
            at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
            tl.store(out + at, 2 * tl.load(x + at, at < n), at < n)

        def op(x):
            out = torch.empty_like(x)
            double[(triton.cdiv(len(x), 8),)](x, out, len(x), 8)
            double.run(out, out, len(x), 32, grid=(1,), warmup=False)
            return out
        """)
    )
    x = torch.arange(20.0)
    assert torch.equal(torch.compile(library.op, backend="aot_eager", fullgraph=True)(x), 4 * x)
