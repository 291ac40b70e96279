"""Plain PyTorch: the definition of each op, and the fallback."""
