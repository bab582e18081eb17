"""Without a GPU: every form of the instruction table is real PTX, and runs."""

import pytest

from tests.emulator.forms import BLOCKS, CHUNKS, all_cases, build
from tests.emulator.harness import assemble, emulate
from tests.emulator.warpgroups import TYPES, all_shapes
from torch_tiles.emulator.parser import parse
from torch_tiles.emulator.table import QUALIFIERS, ROWS, lookup


@pytest.mark.parametrize("cases", CHUNKS, ids=lambda cases: cases[0].name)
def test_forms_assemble_and_run(cases):
    ptx, arguments = build(cases)
    assert assemble(ptx)
    assert emulate(ptx, BLOCKS, **arguments)["outputs"].any()
    # A case that does not hold its form would agree with the hardware for nothing.
    used = {instruction.name for instruction in parse(ptx).instructions}
    assert [case.name for case in cases if case.name not in used and not case.name.startswith(("%", "cp."))] == []


def test_every_form_and_qualifier_has_a_case():
    cases = all_cases()
    warpgroup = {each.name for name in TYPES for each in parse(all_shapes(name)).instructions}
    assert {name for row in ROWS for name in row.names()} <= {case.name for case in cases} | warpgroup
    assert {qualifier for qualifier in QUALIFIERS if not any(f".{qualifier}." in case.code for case in cases)} == set()


def test_no_row_hides_another():
    assert [name for row in ROWS for name in row.names() if lookup(name).row is not row] == []
