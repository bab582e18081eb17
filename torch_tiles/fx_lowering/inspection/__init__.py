"""Seeing inside a compiled function: `tt.explain`, `tt.profile` and `tt.check`."""
