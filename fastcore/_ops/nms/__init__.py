"""Non-maximum suppression. reference.py defines it."""
