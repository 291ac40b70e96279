"""The targets in TorchIO. Its own code draws every parameter and keeps the history.

The modules here name upstream code by its path, and import TorchIO and SimpleITK only within functions.
"""

WAITS_FOR = ("torchio",)
