"""A pickled result of a loader's `explain()` names these classes."""

from fastcore._lazy.explain import Explanation, Step

__all__ = ["Explanation", "Step"]
