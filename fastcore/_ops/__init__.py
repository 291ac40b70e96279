"""The ops: each has a plain PyTorch reference, and may have C++ and GPU backends. registry.py lists them."""
