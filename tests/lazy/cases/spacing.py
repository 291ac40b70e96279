import torch
from monai import transforms as T

from tests.lazy.harness import KEYS, SHAPES, Case, volume

MODES = ("bilinear", "nearest")


def scan(rank, seed):
    """With axis-aligned voxels, whose axes are permuted and flipped in a way that depends on the seed."""
    item, generator = volume(SHAPES[rank], seed), torch.Generator().manual_seed(seed)
    affine = torch.eye(rank + 1).double()
    spacing = (0.6 + torch.rand(rank, generator=generator)) * (torch.randint(2, (rank,), generator=generator) * 2 - 1)
    affine[:rank, :rank] = torch.diag(spacing)[torch.randperm(rank, generator=generator)]
    affine[:rank, rank] = 100 * torch.randn(rank, generator=generator)
    for key in KEYS:
        item[key].affine = affine.clone()
    return item


def image(rank, seed):
    return scan(rank, seed)["image"]


def scan_and_model(rank, seed):
    item = scan(rank, seed)
    item["label"] = T.Spacing(0.83, mode="nearest")(item["label"])[:, 2:, :-3]
    item["label"].applied_operations = []
    return item


def resampling(build, item=scan, **options):
    return Case(build, atol=1e-5, item=item, combines=False, **options)


CASES = {
    "orientation": Case(lambda rank: T.Orientationd(KEYS, "ARS"[:rank], labels=None), item=scan),
    "orientation, oblique": Case(lambda rank: T.Orientationd(KEYS, "LPS"[:rank], labels=None)),
    "canonical, array": Case(lambda rank: T.Orientation(as_closest_canonical=True, labels=None), item=image),
    "linear and nearest": resampling(lambda rank: T.Spacingd(KEYS, (1.5, 0.7, 2.0), mode=MODES)),
    "oblique": resampling(lambda rank: T.Spacingd(KEYS, 1.3, mode=MODES), item=None),
    "diagonal": resampling(lambda rank: T.Spacingd(KEYS, 1.1, diagonal=True, mode=MODES, padding_mode="zeros")),
    "bounds": resampling(lambda rank: T.Spacingd(KEYS, 1.0, mode=MODES, min_pixdim=(0.5, 0.9), max_pixdim=1.4)),
    "extent": resampling(lambda rank: T.Spacingd(KEYS, 0.9, mode=MODES, align_corners=True, scale_extent=True)),
    "unchanged": resampling(lambda rank: T.Spacingd(KEYS, -1)),
    "array": resampling(lambda rank: T.Spacing((1.2, -1), padding_mode="reflection"), item=image),
    "to match": resampling(lambda rank: T.ResampleToMatchd("image", "label"), scan_and_model, is_invertible=False),
}
