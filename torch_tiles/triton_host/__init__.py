"""Triton's host interface, as libraries use it, and the switch that gives it to them. `docs/triton.md` lists it."""
