"""The examples check their own results, and end with an error if one is wrong."""

import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("path", [EXAMPLES / "demo.py", *sorted(EXAMPLES.glob("tutorials/*.py"))], ids=lambda p: p.stem)
def test_the_example_runs(path, capsys):
    runpy.run_path(str(path), run_name="__main__")
    assert capsys.readouterr().out
