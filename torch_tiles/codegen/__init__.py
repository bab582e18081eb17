"""Tile IR to PTX and to host code."""
