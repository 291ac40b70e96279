"""The targets in nnU-Net, and in batchgeneratorsv2, which makes its training batches.

Both packages import none of their own modules, some of which take seconds or read environment variables. So the
modules here name upstream code by its path, and import it only within functions.
"""

WAITS_FOR = ("nnunetv2", "batchgeneratorsv2")
BINDS_BY_MODULE = True
