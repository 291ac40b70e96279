"""Export of one 14-class prediction to the grid of its CT file."""

import functools

import monai.transforms
import torch
from monai.data import MetaTensor

import fastcore.transforms
from benchmarks import scans

TITLE = "Inverting 14 classes at 244x193x167 to a file of 458x379x84"
DEVICES = ["cpu"]
CONTENDERS = ["fastcore", "MONAI"]
PACKAGES = {"fastcore": fastcore.transforms, "MONAI": monai.transforms}

# The transforms before `Invertd`, whether it takes the nearest voxel, and those after it.
SOFTMAX, ARGMAX = ("Activationsd", {"softmax": True}), ("AsDiscreted", {"argmax": True})
CASES = {
    "Softmax, linear Invertd and argmax": ([SOFTMAX], False, [ARGMAX]),
    "Linear Invertd and argmax": ([], False, [ARGMAX]),
    "Argmax and nearest Invertd": ([ARGMAX], True, []),
}


@functools.cache
def predicted():
    """The preprocessing, and an item that has been through it and has logits."""
    transforms = monai.transforms
    preprocess = transforms.Compose(
        [
            transforms.LoadImaged("image", ensure_channel_first=True),
            transforms.Orientationd("image", "RAS", labels=None),
            transforms.Spacingd("image", scans.CT_SPACING),
            transforms.CenterSpatialCropd("image", scans.CT_SHAPE),
        ]
    )
    item = preprocess({"image": scans.ct_files(scans.CT_FILE_SHAPE)["image"]})
    return preprocess, item | {"pred": MetaTensor(scans.ct_logits(item["image"].shape[1:]))}


@functools.lru_cache(maxsize=1)
def contenders(case):
    (before, nearest_interp, after), (preprocess, item) = CASES[case], predicted()
    inversion = ("Invertd", {"transform": preprocess, "orig_keys": "image", "nearest_interp": nearest_interp})
    runs = {}
    for name, package in PACKAGES.items():
        steps = [getattr(package, kind)("pred", **options) for kind, options in (*before, inversion, *after)]
        runs[name] = functools.partial(package.Compose(steps), item)
    return runs


def test_inverting(race, entry):
    case, _, contender = entry

    def check(item):
        ours, theirs = contenders(case)["fastcore"]()["pred"], item["pred"]
        assert torch.equal(ours.affine, theirs.affine)
        # Where two classes differ only by rounding, either may win.
        assert (ours != theirs).sum() <= 1e-5 * ours.numel()

    race(contenders(case)[contender], check=check)
