"""The `evaluate` command: scores a folder of predicted label maps against a folder of true ones."""
