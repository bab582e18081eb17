"""Runs a compiled graph: guards, allocation, launches and CUDA graphs."""
