"""On the path of the tests and of the programs that they start, this answers `import triton` with torch_tiles."""

from benchmarks.triton_tests.standing_in import stand_in_for_triton

stand_in_for_triton()
