"""A stored run: what `train` writes, and all that `predict` needs in order to apply it."""
