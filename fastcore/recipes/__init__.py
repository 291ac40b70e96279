"""Builders that read a configuration: ``fastcore.recipes.segmentation`` and ``fastcore.recipes.detection``."""
