"""The predict command on one CT, from its file to the file of its labels, beside a MONAI script with the same steps."""

import contextlib
import functools
import io
import json
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
from monai import transforms
from monai.data import MetaTensor, set_track_meta
from monai.inferers import sliding_window_inference
from monai.networks.nets import UNet

from benchmarks import scans
from fastcore.cli import main
from fastcore.cli.stored_run.plan import WINDOW_RANGE

TITLE = "The predict command with the default UNet, from file to file, without imports"
DEVICES = ["cpu"]
# The run's spacing. At the file's own, nothing is resampled, and nearly all the time is the network's.
CASES = {
    "A CT of 458x379x84, 14 classes, resampled": scans.CT_SPACING,
    "A CT of 458x379x84, 14 classes, at its own spacing": scans.CT_FILE_SPACING,
}
CONTENDERS = ["fastcore", "MONAI", "MONAI tuned"]
TURNS = 1
ROOT = Path(scans.folder.name, "predict")


def command(*arguments):
    with contextlib.redirect_stdout(io.StringIO()):
        assert main([*map(str, arguments), "--device", "cpu"]) == 0


@functools.cache
def trained(spacing):
    """A run with the default network and patch size, after a few steps on two parts of the CT."""
    ROOT.mkdir(exist_ok=True)
    entries = [{key: f"{key}_{number}.nii" for key in scans.KEYS} for number in range(2)]
    for key, path in scans.ct_files(scans.CT_FILE_SHAPE).items():
        for entry, start in zip(entries, (110, 230), strict=True):
            nibabel.save(nibabel.load(path).slicer[start : start + 120, 150:270, 30:60], ROOT / entry[key])
    labels = dict(enumerate(["background", *scans.ORGANS]))
    (ROOT / "dataset.json").write_text(json.dumps({"modality": {0: "CT"}, "labels": labels, "training": entries}))
    run = ROOT / "x".join(map(str, spacing))
    command("train", ROOT, "--out", run, "--epochs", 2, "--spacing", *spacing)
    return run


def with_fastcore(run, image, out):
    command("predict", run, image, "--out", out, "--overwrite")


@torch.no_grad()
def with_monai(run, image, out, tuned=False):
    """Tuned, it resamples with `Resized` in place of `Spacingd`, and runs the network channels-last."""
    checkpoint = torch.load(run / "best.pt")
    config, stored = checkpoint["config"], nibabel.load(image)
    network = UNet(**config["network"]).eval()
    network.load_state_dict(checkpoint["model"])
    extent = np.multiply(stored.shape, stored.header.get_zooms())
    size = np.rint(extent / config["plan"]["spacing"]).astype(int)
    resize = transforms.Resized("image", size.tolist(), mode="trilinear")
    respace = transforms.Spacingd("image", extent / size, scale_extent=True)  # to the same grid
    prepare = transforms.Compose(
        [
            transforms.LoadImaged("image", ensure_channel_first=True),
            transforms.Orientationd("image", "RAS", labels=None),
            resize if tuned else respace,
            transforms.ScaleIntensityRanged("image", *config["plan"]["windows"][0], 0, WINDOW_RANGE, clip=True),
        ]
    )
    item = prepare({"image": image})
    images = item["image"][None]
    if tuned:
        network, images = network.to(memory_format=torch.channels_last_3d), images.as_tensor()
    item["pred"] = MetaTensor(sliding_window_inference(images, config["patch_size"], 4, network, mode="gaussian")[0])
    logits = transforms.Invertd("pred", prepare, orig_keys="image", nearest_interp=False)(item)["pred"]
    if tuned:  # on a CPU, `max` finds the index much faster than `argmax`
        best, channel = logits.max(0, keepdim=True)
        labels = (channel + 1) * (best > 0)
    else:
        labels = transforms.AsDiscrete(argmax=True)(torch.cat([torch.zeros_like(logits[:1]), logits]))
    options = {"output_postfix": "", "output_dtype": np.uint8, "separate_folder": False, "print_log": False}
    transforms.SaveImage(out, **options)(labels, {"filename_or_obj": image})


RUNS = dict(zip(CONTENDERS, [with_fastcore, with_monai, functools.partial(with_monai, tuned=True)], strict=True))


@pytest.mark.filterwarnings("ignore:align_corners=False is not compatible")  # the comparison shows that it is
def test_predicting(race, entry):
    case, _, contender = entry
    run, image = trained(CASES[case]), Path(scans.ct_files(scans.CT_FILE_SHAPE)["image"])

    def check(_):
        if not (run / "fastcore").exists():
            with_fastcore(run, image, run / "fastcore")
        ours, theirs = (nibabel.load(run / name / image.name) for name in ("fastcore", contender))
        np.testing.assert_allclose(ours.affine, theirs.affine, atol=1e-3)
        # Where two classes differ only by rounding, either may win.
        assert np.mean(np.asarray(ours.dataobj) != np.asarray(theirs.dataobj)) <= 1e-4
        assert np.asarray(ours.dataobj).any()

    set_track_meta(True)  # the train command turns it off
    race(functools.partial(RUNS[contender], run, image, run / contender), check=check)
