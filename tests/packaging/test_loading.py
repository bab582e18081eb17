"""A loaded package: its results, its weights, and the checks on its arguments."""

import os
import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn

import torch_tiles as tt
from tests.conftest import GPU
from tests.packaging.programs import Model, arguments, export

SERVER = """
import sys, warnings, torch
import torch_tiles as tt
from torch_tiles.language import frontend
warnings.simplefilter("error")
sys.modules["torch_tiles.runtime.trace"].build_ir = None
package = tt.load(sys.argv[1])
calls = torch.load(sys.argv[2])
results = [package(*arguments, scale=2.0) for arguments in calls]
assert not {"sympy", "torch._dynamo", "tests"} & set(sys.modules)
torch.save(results, sys.argv[2])
"""


@pytest.mark.parametrize("target", ["cpu", GPU])
def test_a_fresh_process_serves_every_size_without_the_compiler(device, packaged, tmp_path):
    if device != "cpu":
        tt.package(export(Model().to(device), device), packaged := tmp_path / "model")
    torch.save(calls := [arguments(length, device) for length in (6, 1, 2, 16, 17, 40)], tmp_path / "calls")
    paths = os.pathsep.join([os.path.dirname(tt.__path__[0]), *sys.path])
    environment = {**os.environ, "TORCH_TILES_CACHE_DIR": str(tmp_path / "cache"), "PYTHONPATH": paths}
    subprocess.run([sys.executable, "-c", SERVER, packaged, tmp_path / "calls"], env=environment, check=True)
    model = Model().to(device)
    torch.testing.assert_close(torch.load(tmp_path / "calls"), [model(*each) for each in calls])
    assert not (tmp_path / "cache").exists()


def test_each_load_has_its_own_state(packaged):
    first, second = tt.load(packaged), tt.load(packaged)
    calls = [each(*arguments(3), scale=2.0)["counts"][0].item() for each in (first, first, second)]
    assert calls == [1, 2, 1]


def test_arguments_may_have_any_layout_and_come_by_name(packaged):
    ids, extra = arguments(8)
    strided = {"bias": [torch.randn(17)[1::2]]}
    unaligned = {"bias": [torch.randn(9)[1:]]}
    with warnings.catch_warnings(action="error"):
        for given, extra in ((ids.T.contiguous().T, strided), (ids[:, 1:], unaligned)):
            torch.testing.assert_close(tt.load(packaged)(extra=extra, scale=2.0, ids=given), Model()(given, extra))


IDS, EXTRA = arguments(4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ids": IDS[:1]}, "dimension 0 of argument 'ids' is 1, but must be 2"),
        ({"ids": arguments(41)[0]}, "dimension 1 of argument 'ids' is 41, but was exported for 1 to 40"),
        ({"ids": IDS[0]}, r"argument 'ids' has shape \[4\], but must have 2 dimensions"),
        ({"ids": IDS.int()}, "argument 'ids' has dtype torch.int32, but must have torch.int64"),
        ({"ids": IDS.to("meta")}, "argument 'ids' is on meta, but must be on cpu"),
        ({"ids": IDS.to_sparse()}, "argument 'ids' is sparse"),
        ({"ids": 3}, "argument 'ids' must be a plain tensor, not int"),
        ({"extra": {"bias": [torch.ones(7)]}}, r"argument \"extra\['bias'\]\[0\]\" is 7, but must be 8"),
        ({"extra": {}}, r"argument \"extra\['bias'\]\[0\]\" is missing"),
        ({"scale": 3.0}, "argument 'scale' is 3.0, but was fixed at 2.0"),
        ({"mask": None}, "there is no argument 'mask'"),
    ],
)
def test_a_wrong_argument_is_named_and_nothing_runs(changes, message, packaged):
    package, right = tt.load(packaged), {"ids": IDS, "extra": EXTRA, "scale": 2.0}
    with pytest.raises((TypeError, ValueError), match=message):
        package(**right | changes)
    assert package(**right)["counts"][0] == 1


def test_given_weights_replace_the_stored_ones_under_any_of_their_names(packaged):
    model = Model()
    nn.init.normal_(model.head.weight), nn.init.normal_(model.log_gain)
    package = tt.load(packaged, {"head.weight": model.head.weight, "log_gain": model.log_gain})
    torch.testing.assert_close(package(*arguments(5), scale=2.0), model(*arguments(5)))


def test_a_package_without_weights_needs_the_right_ones(tmp_path):
    with torch.device("cpu"):
        model, x = nn.Linear(300, 300), torch.randn(2, 300)
    tt.package(torch.export.export(model, (x,)), path := tmp_path / "linear", weights=False)
    assert path.stat().st_size < model.weight.nbytes / 4
    weights = model.state_dict()
    torch.testing.assert_close(tt.load(path, weights)(x), model(x))
    wrong = {
        "lacks 'weight', 'bias'": {},
        "no weight named 'gain'": weights | {"gain": x},
        r"weight 'bias' has shape \[2, 300\]": weights | {"bias": x},
        "weight 'bias' has dtype torch.float16": weights | {"bias": model.bias.half()},
    }
    for message, given in wrong.items():
        with pytest.raises((tt.PackageError, TypeError, ValueError), match=message):
            tt.load(path, given)
