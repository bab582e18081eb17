import pytest

from tests.fx_lowering.random_graphs import Program, check_program


@pytest.mark.parametrize("seed", range(12))
def test_a_random_program_agrees_with_eager(seed, target, device):
    program = Program(seed + 100 * ["cpu", "emulator", "gpu"].index(target))
    print(program)
    check_program(program, device)
