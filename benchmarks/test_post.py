"""Post-processing of one 14-class abdominal CT."""

import functools

import cc3d
import monai.transforms
import numpy as np
import pytest
import torch
from monai.data import MetaTensor

import fastcore.transforms
from benchmarks import scans

TITLE = "Post-processing a 14-class CT of 244x193x167"
DEVICES = ["cpu"]
CLASSES = scans.CT_CLASSES


def one_hot(labels):
    return torch.zeros(CLASSES, *labels.shape[1:]).scatter_(0, labels.long(), 1)


def argmax(logits):
    """On a CPU, `max` finds the index much faster than `argmax`."""
    return logits.max(0, keepdim=True).indices


def largest_by_cc3d(image):
    """One labelling for all organs, with cc3d's own statistics."""
    labels = image[0].byte().numpy()
    components = cc3d.connected_components(labels)
    statistics = cc3d.statistics(components)
    owners = np.zeros(len(statistics["voxel_counts"]), np.uint8)
    for component, box in enumerate(statistics["bounding_boxes"][1:], 1):
        owners[component] = labels[box][components[box] == component][0]
    kept = np.zeros(len(owners), np.float32)
    for label in np.unique(owners[1:]):
        kept[np.argmax(statistics["voxel_counts"] * (owners == label))] = label
    return torch.from_numpy(kept[components])[None]


def dust_by_cc3d(image):
    mask = cc3d.dust(image[0].bool().numpy(), threshold=50, connectivity=6)
    return image * torch.from_numpy(mask)


def labels():
    return scans.ct_prediction().float()


# The transform, its options, its input, and the best that other libraries offer.
CASES = {
    "Softmax": ("Activations", {"softmax": True}, scans.ct_logits, {"torch": lambda x: x.softmax(0)}),
    "Argmax": ("AsDiscrete", {"argmax": True}, scans.ct_logits, {"torch": lambda x: argmax(x).float()}),
    "Argmax and one-hot": (
        "AsDiscrete",
        {"argmax": True, "to_onehot": CLASSES},
        scans.ct_logits,
        {"torch": lambda x: one_hot(argmax(x))},
    ),
    "One-hot of labels": ("AsDiscrete", {"to_onehot": CLASSES}, labels, {"torch": one_hot}),
    "Largest component of 13 labels": ("KeepLargestConnectedComponent", {}, labels, {"cc3d": largest_by_cc3d}),
    "Largest component of 13 masks": ("KeepLargestConnectedComponent", {}, lambda: one_hot(labels()), {}),
    "Removing small objects": (
        "RemoveSmallObjects",
        {"min_size": 50, "independent_channels": False},
        labels,
        {"cc3d": dust_by_cc3d},
    ),
    "Filling the holes of 13 labels": ("FillHoles", {}, labels, {}),
}
IN_PLACE = ("KeepLargestConnectedComponent", "FillHoles")


def CONTENDERS(case, device):
    return ["fastcore", "MONAI", *CASES[case][3]]


@functools.lru_cache(maxsize=1)
def contenders(case):
    name, options, make, peers = CASES[case]
    original = make()
    image = original.clone() if name in IN_PLACE else original

    def transform(package):
        """An in-place transform gets its input back each time, and that copy is in every contender's time."""
        run = getattr(package, name)(**options)
        return lambda tensor: run(MetaTensor(tensor)).as_tensor()

    functions = {"fastcore": transform(fastcore.transforms), "MONAI": transform(monai.transforms), **peers}
    return {key: lambda f=f: f(image.copy_(original) if name in IN_PLACE else image) for key, f in functions.items()}


@pytest.mark.filterwarnings("ignore::FutureWarning")  # scikit-image's, on a renamed argument
def test_post_processing(race, entry):
    case, _, contender = entry

    def check(result):
        result = result.clone() if CASES[case][0] in IN_PLACE else result  # the next call writes over it
        for ours, theirs in zip(contenders(case)["fastcore"](), result, strict=True):
            torch.testing.assert_close(ours, theirs)

    race(contenders(case)[contender], check=check)
