"""Everything that relies on the private names of torch, MONAI, NumPy or Lightning, one file per topic.

Stock classes and functions are bound here at import too, so that fastcore still finds them after a program rebinds
their public names to fastcore's. Each file has a test in tests/compat/ that says what it assumes. This file imports
nothing, so that a user of the losses or optimizers does not pay for importing MONAI.
"""
