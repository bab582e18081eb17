"""A torch.compile backend and a tile language."""
