"""Puts our modules under Triton's names for a whole process, beside the helpers that only Triton's tests use."""

from __future__ import annotations

import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import NoReturn

import torch

from benchmarks.triton_tests import PREFIX_VARIABLE
from torch_tiles.triton_host import modules

# The tests import these too, which are modules of our own and so not in the table of Triton's.
_OWN_MODULES = "language", "language.core", "language.extra", "language.extra.libdevice", "tools.tensor_descriptor"


def _load_helper(name: str) -> None:
    (path,) = Path(os.environ[PREFIX_VARIABLE]).glob(f"lib/python3.1?/site-packages/{name.replace('.', '/')}.py")
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])


def _make_module(name: str, **members: object) -> None:
    sys.modules[name] = ModuleType(name)
    vars(sys.modules[name]).update(members)


def _run_filecheck(*_: object) -> NoReturn:
    raise NotImplementedError("the test runs FileCheck on Triton's MLIR")


def _reference_matmul(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> None:
    out.copy_(a.float() @ b.float().T)


def stand_in_for_triton() -> None:
    for name in (*modules._MODULES, *(f"triton.{own}" for own in _OWN_MODULES)):
        sys.modules[name] = modules.load(name)
    sys.modules["triton"].__spec__ = ModuleSpec("triton", None)  # PyTorch looks for it when CUDA starts
    # These two need Triton's C++ module. Without them whole files would fail, and not just the tests that read MLIR.
    _make_module("triton._filecheck", run_filecheck=_run_filecheck)
    cublas = SimpleNamespace(CublasLt=lambda workspace: SimpleNamespace(matmul=_reference_matmul))
    _make_module("triton._C.libtriton", nvidia=SimpleNamespace(cublas=cublas))
    _load_helper("triton.tools.mxfp")
    _load_helper("triton._internal_testing")
