import re
from pathlib import Path

import torch_tiles.language as tl
from tests.language.harness import define
from torch_tiles.language.context import MAX_NESTING, MAX_STEPS
from torch_tiles.language.frontend.calls import MAX_CALL_DEPTH
from torch_tiles.language.frontend.expressions import MAX_UNROLLED_ITERATIONS
from torch_tiles.language.missing import MISSING_NAMES

REFERENCE = (Path(__file__).parents[2] / "docs" / "language.md").read_text()


def test_the_reference_lists_every_name_present_or_missing():
    assert {*tl.__all__, *MISSING_NAMES} - set(re.findall(r"\w+", " ".join(re.findall("`(.+?)`", REFERENCE)))) == set()


def test_the_reference_states_the_limits():
    for limit in (tl.TRITON_MAX_TENSOR_NUMEL, MAX_UNROLLED_ITERATIONS, MAX_STEPS, MAX_CALL_DEPTH, MAX_NESTING):
        assert f"| {limit:,} |" in REFERENCE


def test_the_opening_example_runs_and_checks_itself():
    module = define(re.search(r"```python\n(.*?)```", REFERENCE, re.DOTALL)[1])
    assert module["sums"].shape == (8,)
