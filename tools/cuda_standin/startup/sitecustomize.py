"""Python imports this as it starts. Each library is adapted when the program imports it, and no sooner."""

import os

import wrapt

RESULTS = os.environ.get("CUDA_STANDIN_KERNELS") != "skip"

wrapt.register_post_import_hook("tools.cuda_standin.cupy_kernels:install", "cupy")
if RESULTS:
    wrapt.register_post_import_hook("tools.cuda_standin.aten:install", "torch")
    wrapt.register_post_import_hook("tools.cuda_standin.triton_kernels:install", "triton")
