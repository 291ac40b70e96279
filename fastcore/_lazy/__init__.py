"""The engine behind fused transforms. It knows no library of transforms, and nothing of data sets or loaders.

A library's rules, under `_targets/`, record what its transforms do to a lazy image (image.py) as stages (stages.py).
executor.py runs the stages that have gathered, for many images in one call.
"""
