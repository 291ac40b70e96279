"""MONAI's data sets: how their caches hold samples, and how a loader reads them."""

from fastcore._targets.monai.datasets import memory_cache  # noqa: F401  # it declares the targets
