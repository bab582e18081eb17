"""The torch.compile backend: FX graph, loop IR, fusion, plans, DSL source, and the module that runs it."""
