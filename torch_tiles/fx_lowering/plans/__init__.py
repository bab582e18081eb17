"""Chooses loop order, tiles and splits for a fused nest."""
