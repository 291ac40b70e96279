"""Makes an existing network faster, without changing what it computes."""

from fastcore.nn._accelerate import accelerate, restore
from fastcore.nn._report import LayerReport, ModelReport, explain

__all__ = ["LayerReport", "ModelReport", "accelerate", "explain", "restore"]
