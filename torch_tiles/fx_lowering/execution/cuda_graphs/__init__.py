"""`mode="reduce-overhead"`: runs a program as a CUDA graph."""
