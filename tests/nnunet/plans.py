"""Small plans, scans and predictors for nnU-Net. Importing this skips the test if nnU-Net is missing."""

import numpy as np
import pytest
import SimpleITK
import torch
from scipy import ndimage

pytest.importorskip("nnunetv2")

from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.utilities.label_handling.label_handling import determine_num_input_channels
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

LISTING = "listing a folder's cases"
LABELS = {"labels": {"background": 0, "a": 1, "b": 2, "c": 3}}
REGIONS = {"labels": {"background": 0, "all": [1, 2, 3], "core": [2, 3], "centre": 3}, "regions_class_order": [1, 2, 3]}


def make_plans(spacing=(2.0, 1.5, 1.5), patch_size=(8, 8, 16), channels=1, transpose=(0, 1, 2), **changes):
    """The planner's defaults, with one configuration, "it"."""
    configuration = {
        "data_identifier": "it",
        "preprocessor_name": "DefaultPreprocessor",
        "patch_size": list(patch_size),
        "spacing": list(spacing),
        "normalization_schemes": ["CTNormalization", "ZScoreNormalization"][:channels],
        "use_mask_for_norm": [False, True][:channels],
        "architecture": {},
    }
    for name, order in {"data": 3, "seg": 1, "probabilities": 1}.items():
        configuration[f"resampling_fn_{name}"] = "resample_data_or_seg_to_shape"
        options = {"is_seg": name == "seg", "order": order, "order_z": 0, "force_separate_z": None}
        configuration[f"resampling_fn_{name}_kwargs"] = options
    intensities = {"mean": 0.0, "std": 100.0, "percentile_00_5": -250.0, "percentile_99_5": 250.0}
    return {
        "dataset_name": "Dataset001_Test",
        "plans_name": "nnUNetPlans",
        "image_reader_writer": "SimpleITKIO",
        "label_manager": "LabelManager",
        "transpose_forward": list(transpose),
        "transpose_backward": np.argsort(transpose).tolist(),
        "foreground_intensity_properties_per_channel": {str(channel): intensities for channel in range(channels)},
        "configurations": {"it": configuration | changes},
    }


def make_predictor(labels=LABELS, folds=1, mirror_axes=None, use_gaussian=True, **options):
    plans = PlansManager(make_plans(**options))
    configuration, channels = plans.get_configuration("it"), range(options.get("channels", 1))
    dataset = labels | {"file_ending": ".nii.gz", "channel_names": {str(channel): "CT" for channel in channels}}
    inputs = determine_num_input_channels(plans, configuration, dataset)
    convolution = torch.nn.Conv3d if len(configuration.patch_size) == 3 else torch.nn.Conv2d
    torch.manual_seed(0)
    heads = plans.get_label_manager(dataset).num_segmentation_heads
    networks = [convolution(inputs, heads, 3, padding=1) for _ in range(folds + 1)]
    predictor = nnUNetPredictor(device=torch.device("cpu"), use_gaussian=use_gaussian, allow_tqdm=False)
    weights = [network.state_dict() for network in networks[1:]]
    predictor.manual_initialization(networks[0], plans, configuration, weights, dataset, "nnUNetTrainer", mirror_axes)
    return predictor


def make_scan(seed=0, shape=(11, 20, 27)):
    """Smooth noise within a margin of zeros, with a hole of zeros and a notch."""
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 1)
    scan = np.pad((1000 * noise).round().astype(np.float32), [(1, 0), (2, 1), (0, 3)])
    scan[4:6, 8:11, 9:12] = scan[:3, :6, :5] = 0
    return scan


def labels_of(scan):
    return np.digitize(scan, [20, 100, 200]).astype(np.uint8)


def write(path, array, spacing=(2.5, 1.0, 1.1)):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = SimpleITK.GetImageFromArray(array)
    image.SetSpacing(spacing[::-1])
    SimpleITK.WriteImage(image, path)


def read(path):
    image = SimpleITK.ReadImage(path)
    return SimpleITK.GetArrayFromImage(image), image.GetSpacing(), image.GetOrigin(), image.GetDirection()
