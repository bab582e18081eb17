import runpy

import pytest
import torch

import torch_tiles as tt
import torch_tiles.language as tl
from tests.language.harness import define, translate
from torch_tiles.language.function import DSLFunction

FILE = """from __future__ import annotations
import torch_tiles as tt
import torch_tiles.language as tl

class Holder:
    if True:
        @staticmethod
        @tt.jit(
            do_not_specialize=[],
        )
        def kernel(p, N: tl.constexpr):
            '''A docstring whose next line
starts at the margin.'''
            tl.store(p + tl.arange(0, N), {value})
"""


def test_source_is_that_of_the_moment_of_definition(tmp_path):
    path, kernels = tmp_path / "kernels.py", []
    for value in (1, 22):
        path.write_text(FILE.format(value=value))
        kernels.append(runpy.run_path(str(path))["Holder"].kernel)
    out = torch.zeros(2, 3)
    for kernel, row in zip(kernels, out, strict=True):
        kernel[(1,)](row, 3)
    assert out.tolist() == [[1] * 3, [22] * 3]


def test_constexpr_parameters_are_found_in_any_spelling():
    def function(a, b: tl.constexpr, c: "tl.constexpr", d: tl.int64): ...

    assert DSLFunction(function).constexpr_names == {"b", "c"}


def test_a_function_without_source_says_so():
    namespace = {}
    exec("def kernel(): pass", namespace)
    with pytest.raises(tt.CompilationError, match="the source of kernel cannot be read"):
        translate(DSLFunction(namespace["kernel"]))


@pytest.mark.parametrize("function", [lambda: None, print, 3])
def test_only_def_makes_a_kernel(function):
    with pytest.raises(TypeError, match="must be a function made with def"):
        DSLFunction(function)


@pytest.mark.parametrize("call", ["tl.program_id(0)", "tl.sigmoid(1.0)", "libdevice.tanh(1.0)"])
def test_the_language_cannot_be_called_on_the_host(call):
    with pytest.raises(tt.CompilationError, match="only inside a kernel"):
        define(call)
