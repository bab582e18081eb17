"""Triton's own language tests, run unedited against this compiler."""

PREFIX_VARIABLE = "TRITON_TESTS_PREFIX"  # tells pytest's workers, and the programs that tests start, where Triton is
