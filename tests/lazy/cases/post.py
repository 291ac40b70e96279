import torch
from monai import transforms as T

from tests.lazy.cases.spacing import MODES, scan
from tests.lazy.harness import KEYS, Case


def there_and_back(rank):
    forth = T.Compose([T.CenterSpatialCropd(KEYS, 11), T.Spacingd(KEYS, 1.3, mode=MODES)])
    return [forth, T.Invertd(KEYS, forth, nearest_interp=(False, True))]


def labels(build):
    return Case(build, combines=False)


CASES = {
    "softmax and sigmoid": Case(lambda rank: T.Activationsd(KEYS, (False, True), (True, False)), 1e-6, combines=False),
    "softmax, array": Case(lambda rank: T.Activations(softmax=True), 1e-6, combines=False),
    "argmax and one-hot": labels(lambda rank: T.AsDiscreted(KEYS, argmax=(True, False), to_onehot=(None, 3))),
    "argmax of a crop": labels(lambda rank: [T.CenterSpatialCrop(9), T.AsDiscrete(True, 2, dtype=torch.uint8)]),
    "threshold": labels(lambda rank: [T.Flipd("image"), T.AsDiscreted(KEYS, threshold=(0.4, 1))]),
    "rounding, array": labels(lambda rank: T.AsDiscrete(rounding="torchrounding")),
    "invert": Case(there_and_back, 1e-5, item=scan, is_invertible=False, combines=False),
}
