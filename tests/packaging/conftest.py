import pytest

import torch_tiles as tt
from tests.packaging.programs import Model, export


@pytest.fixture(scope="session")
def packaged(tmp_path_factory):
    """The path of `Model`'s package for the CPU."""
    tt.package(export(Model()), path := tmp_path_factory.mktemp("package") / "model.tiles")
    return path
