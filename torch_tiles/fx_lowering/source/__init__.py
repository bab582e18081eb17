"""Writes the source of kernels, and of the host function that launches them."""
