"""All use of PyTorch's private and experimental API. Heavy modules are imported only when a graph is compiled."""
