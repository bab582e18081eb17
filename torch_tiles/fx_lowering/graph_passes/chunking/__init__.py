"""Runs a linear layer and the loss over its columns on a few rows at a time, so that the logits never exist whole."""
