"""The engine behind fused transforms. It knows nothing of data sets or loaders.

A rule (rules/) draws one MONAI transform's parameters and records their effect on a lazy image (image.py) as stages
(stages.py) and metadata (metadata.py). pipeline.py takes samples through the rules of a Compose, and executor.py runs
the stages that have gathered, for many images in one call.
"""
