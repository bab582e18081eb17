"""The steps of `fuse_epilogues`, which makes a product's reader into its epilogue."""
