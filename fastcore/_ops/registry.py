"""The list of ops. Selection, `fastcore info`, the test fixtures and the fault tests read it.

An op is a module or a package in `fastcore/_ops`. In a package, reference.py, cpu.py and cuda.py each define the entry
points. In a single module they carry those names as prefixes, as `reference_cast` and `cpu_cast` do in narrow.py. A
cuda backend also has `self_check(device)`, which runs before its first use and raises if its kernels are wrong.
"""

from typing import NamedTuple

BACKEND_FILES = {"reference": "reference", "cpp": "cpu", "cuda": "cuda"}

CPU_ONLY = ("reference", "cpp")  # CUDA tensors use `reference`, without a warning
CPU_AND_GPU = ("reference", "cpp", "cuda")


class Op(NamedTuple):
    module: str  # within `fastcore._ops`
    backends: tuple[str, ...]
    entry_points: tuple[str, ...]  # the functions that each of its backends has, with the same arguments


OPS = {
    "adam": Op("step", CPU_AND_GPU, ("step",)),
    "attention": Op("attention", CPU_ONLY, ("attend",)),
    "bernoulli": Op("bernoulli", CPU_ONLY, ("draw",)),
    "blend": Op("blend", CPU_AND_GPU, ("add_windows", "add_half_window")),
    "box_convert": Op("box_convert", CPU_AND_GPU, ("convert",)),
    "box_overlap": Op("box_overlap", CPU_AND_GPU, ("overlap", "gradient")),
    "channels": Op("channels", CPU_ONLY, ("argmax", "one_hot", "softmax", "softmax_argmax", "sigmoid", "threshold")),
    "convolution": Op("convolution", CPU_ONLY, ("forward", "backward")),
    "dice": Op("dice", CPU_AND_GPU, ("forward", "sums", "backward")),
    "dice_metric": Op("dice_metric", CPU_AND_GPU, ("count",)),
    "gather": Op("gather", CPU_AND_GPU, ("gather", "statistics", "bounding_box", "gather_labels")),
    "grid_sample": Op("grid_sample", CPU_ONLY, ("sample",)),
    "iou": Op("iou", CPU_ONLY, ("count",)),
    "layer_norm": Op("layer_norm", CPU_ONLY, ("normalize",)),
    "narrow": Op("narrow", CPU_ONLY, ("cast",)),
    "nms": Op("nms", CPU_AND_GPU, ("suppress",)),
    "normal": Op("normal", CPU_ONLY, ("draw",)),
    "norm": Op("norm", CPU_AND_GPU, ("measure", "normalize", "backward")),
    "pooling": Op("pooling", CPU_ONLY, ("resample", "max_pool")),
    "product": Op("product", CPU_ONLY, ("multiply",)),
    "registration": Op("registration", CPU_ONLY, ("correlation", "roughness")),
    "sgd": Op("step", CPU_AND_GPU, ("step",)),
    "surface": Op("surface_distance", CPU_ONLY, ("distances",)),
    "transposition": Op("transposition", CPU_ONLY, ("transpose",)),
    "vote": Op("vote", CPU_ONLY, ("vote",)),
    "voxel_bits": Op("voxel_bits", CPU_ONLY, ("scan",)),
    "warp": Op("warp", CPU_ONLY, ("sample",)),
    "zoom": Op("zoom", CPU_ONLY, ("interpolate_axis", "interpolate_halves", "argmax", "vote")),
}
