"""Rewrites of FX graphs. `pipeline.py` has their order."""
