"""Merges loop nests into kernels."""
