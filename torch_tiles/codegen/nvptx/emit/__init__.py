"""Turns laid-out tile IR into LLVM IR, with a file for each kind of op."""
