"""Without a GPU: every form of the instruction table is real PTX, and runs."""

import pytest

from tests.emulator.bulk_copies import ALL_COPIES
from tests.emulator.forms import BLOCKS, CHUNKS, HOPPER_ONLY, MIXED_PRECISION, all_cases, build, case_of, names
from tests.emulator.harness import HEADER, assemble, emulate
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


def widened_first(case):
    plain, _, narrow = case.name.rpartition(".")
    count = len(case.inputs) - 1
    casts = " ".join(f"cvt.f32.{narrow} %r{index}, a{index};" for index in range(count))
    return case._replace(code=f"{casts} {plain} z0, {names('%r', count)}, a{count};")


def test_mixed_precision_gives_what_widening_first_would():
    cases = list(map(case_of, MIXED_PRECISION))
    (mixed, arguments), (widened, _) = build(cases), build(list(map(widened_first, cases)))
    mixed = mixed.replace(HEADER, ".version 8.6\n.target sm_100\n.address_size 64\n")
    assert assemble(mixed)
    own, expected = (emulate(ptx, BLOCKS, **arguments)["outputs"] for ptx in (mixed, widened))
    assert own.any() and (own == expected).all()


def essence(name):
    form = lookup(name)
    return form.opcode, form.modifiers, form.types


def test_every_form_and_qualifier_has_a_case():
    cases = all_cases()
    kernels = [*map(all_shapes, TYPES), ALL_COPIES]
    used = {essence(each.name) for ptx in kernels for each in parse(ptx).instructions if HOPPER_ONLY.search(each.name)}
    named = {*(case.name for case in cases), *MIXED_PRECISION}
    assert [name for row in ROWS for name in row.names() if name not in named and essence(name) not in used] == []
    assert {qualifier for qualifier in QUALIFIERS if not any(f".{qualifier}." in case.code for case in cases)} == set()


def test_no_row_hides_another():
    assert [name for row in ROWS for name in row.names() if lookup(name).row is not row] == []
