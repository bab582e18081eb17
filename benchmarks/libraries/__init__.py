"""Libraries that were written for Triton, run unedited through `tt.replace_triton`."""

import importlib
from typing import NamedTuple

import torch_tiles as tt
from benchmarks.libraries.cases import Case


class Library(NamedTuple):
    package: str
    install: str


LIBRARIES = {
    "liger": Library("liger_kernel", "pip install --no-deps liger-kernel==0.8.7"),
    "fla": Library("fla", "pip install --no-deps fla-core==0.6.2 einops"),
    "mamba": Library(
        "mamba_ssm",
        "MAMBA_FORCE_BUILD=TRUE MAMBA_SKIP_CUDA_BUILD=TRUE "
        "pip install --no-deps --no-build-isolation mamba-ssm==2.3.2.post1 einops",
    ),
    "gemlite": Library("gemlite", "pip install --no-deps gemlite==0.6.0.post2"),
}


def load_cases(name: str, compiler: str = "tiles") -> dict[str, Case]:
    """A process can import a library for only one compiler."""
    if compiler == "tiles":
        tt.replace_triton(LIBRARIES[name].package)
    return importlib.import_module(f"{__name__}.{name}").CASES
