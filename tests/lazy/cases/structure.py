import numpy as np
import torch
from monai import transforms as T

from tests.lazy.harness import KEYS, SHAPES, Case, volume


def alone(build, **options):
    return Case(build, combines=False, **options)


def brats(rank, seed):
    item = volume(SHAPES[3], seed)
    item["label"] = (5 * item["image"][:1]).floor()
    item["bare"] = item["label"][0].to(torch.uint8)
    return item


CASES = {
    "identity": Case(lambda rank: T.Identityd(KEYS)),
    "identity, array": Case(lambda rank: T.Identity()),
    "select": alone(lambda rank: [T.Flipd(KEYS), T.SelectItemsd(("label", "id"))], is_invertible=False),
    "delete": alone(lambda rank: [T.Flipd("image"), T.DeleteItemsd(("label", "extra.name"))]),
    "copy": alone(lambda rank: [T.Flipd(KEYS, 0), T.CopyItemsd((*KEYS, "extra"), 2), T.Flipd(("image", "image_1"), 1)]),
    "concatenate": alone(lambda rank: [T.RandFlipd(KEYS, 0.5), T.ConcatItemsd(KEYS, "both")], is_invertible=False),
    "repeat": alone(lambda rank: T.RepeatChanneld(KEYS, 3)),
    "repeat, array": Case(lambda rank: T.RepeatChannel(2)),
    "transpose": Case(lambda rank: T.Transposed(KEYS, (0, rank, *range(1, rank)))),
    "transpose, array": Case(lambda rank: T.Transpose((0, rank, *range(1, rank)))),
    "transpose channels": alone(lambda rank: [T.Flipd("label"), T.Transposed(KEYS, (rank, *range(rank)))]),
    "transpose all, array": alone(lambda rank: [T.Transpose(None), T.Flip(0)]),
    "squeeze": alone(
        lambda rank: [T.CenterSpatialCropd(KEYS, (9, 1, 8)), T.SqueezeDimd(KEYS, 2), T.RandFlipd(KEYS, 0.5)],
        ranks=(3,),
        is_invertible=False,
    ),
    "squeeze channels": alone(lambda rank: [T.Flipd(KEYS), T.SqueezeDimd("label")], is_invertible=False),
    "squeeze, array": alone(
        lambda rank: [T.CenterSpatialCrop((9, 8, 1)), T.SqueezeDim(-1, False), T.Flip(1)],
        ranks=(3,),
        is_invertible=False,
    ),
    "split": alone(
        lambda rank: [T.Flipd(KEYS), T.SplitDimd("image"), T.Flipd("image_1")], ranks=(3,), is_invertible=False
    ),
    "split, array": alone(lambda rank: [T.Flip(), T.SplitDim(0), T.Flip(0)]),
    "brats": alone(lambda rank: T.ConvertToMultiChannelBasedOnBratsClassesd(("label", "bare")), item=brats, ranks=(3,)),
    "brats, array": Case(
        lambda rank: T.ConvertToMultiChannelBasedOnBratsClasses(), item=lambda *args: brats(*args)["label"], ranks=(3,)
    ),
    "ensure type": Case(lambda rank: T.EnsureTyped((*KEYS, "id"), device="cpu")),
    "ensure dtype": alone(lambda rank: T.EnsureTyped(KEYS, dtype=(torch.float16, np.uint8), track_meta=False)),
    "ensure type, array": Case(lambda rank: T.EnsureType("numpy", np.float64)),
    "to tensor": alone(lambda rank: [T.Flipd(KEYS), T.ToTensord((*KEYS, "id"))], is_invertible=False),
    "to plain tensor": alone(lambda rank: T.ToTensord(KEYS, torch.bool, track_meta=False), is_invertible=False),
    "to tensor, array": Case(lambda rank: T.ToTensor(torch.float64)),
    "to numpy": alone(lambda rank: [T.Flipd(KEYS), T.ToNumpyd((*KEYS, "id"))], is_invertible=False),
    "to numpy, array": Case(lambda rank: T.ToNumpy(np.int16)),
    "cast": alone(lambda rank: T.CastToTyped(KEYS, (np.float64, torch.int64))),
    "cast, array": Case(lambda rank: T.CastToType(np.float16)),
    "to device": alone(lambda rank: T.ToDeviced(KEYS, "cpu", non_blocking=True)),
    "to device, array": Case(lambda rank: T.ToDevice("cpu")),
}
