"""Spacing, Orientation, Resize and Zoom where rounding shows: at ties, beside the foreground and in labels."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from monai import transforms as T
from monai.data import MetaTensor
from scipy.spatial.transform import Rotation

from fastcore._compat import releases
from fastcore._compat.versions import release_of
from fastcore._lazy.backends import Backends
from fastcore._lazy.executor import materialize
from fastcore._lazy.stages import Pass
from fastcore._targets.monai.rules import regrid
from fastcore._targets.monai.rules.resize import Interpolation, resize_to
from fastcore._targets.monai.sample import lazy_image
from fastcore.transforms import Compose
from tests.lazy.harness import KEYS, assert_fused, assert_matches, run_both

MODES = ("bilinear", "nearest")
EXAMPLES = settings(max_examples=40, deadline=None, derandomize=True)


def scan(shape, spacing=(1, 1, 1), tilt=0.0, dtype=torch.int16, **meta):
    """An image that is 0 in half its voxels and a label of 14 classes, with an affine as a NIfTI file holds it."""
    generator, rank = torch.Generator().manual_seed(0), len(shape)
    affine = np.eye(4)
    affine[:3] = np.c_[Rotation.from_rotvec([tilt, tilt, 0]).as_matrix() * spacing, [-91.3, 40.7, 212.1]]
    affine = torch.from_numpy(affine.astype(np.float32)).double()
    image = torch.randint(-9, 10, (1, *shape), generator=generator).clamp(min=0).to(dtype)
    label = torch.randint(14, (1, *shape), generator=generator, dtype=torch.uint8)
    pair = (MetaTensor(values, affine.clone(), dict(meta), spatial_ndim=rank) for values in (image, label))
    return dict(zip(KEYS, pair, strict=True))


def check(transforms, item):
    """The label and the affine must be MONAI's exactly."""
    compose, (ours,), (theirs,) = run_both(transforms, [item])
    assert_fused(compose)
    assert_matches(ours, theirs, 2e-4)
    assert_matches(ours["label"], theirs["label"])
    assert torch.equal(ours["label"].affine, theirs["label"].affine)
    return ours, theirs


@EXAMPLES
@given(
    st.lists(st.integers(2, 30), min_size=2, max_size=3),
    st.tuples(*[st.sampled_from([1, -1, 0.5, -3, 0.8])] * 3),
    st.tuples(*[st.sampled_from([1, 1.5, 2, 0.75])] * 3),
    st.sampled_from(["border", "zeros", "reflection"]),
    st.booleans(),
    st.sampled_from([np.float32, np.float64]),
)
def test_spacing_rounds_ties_and_zeros_as_monai_does(shape, spacing, pixdim, padding, align_corners, dtype):
    transforms = [
        T.SpatialCropd(KEYS, roi_start=[1] * len(shape), roi_end=shape),
        T.Orientationd(KEYS, "ARS"[: len(shape)], labels=None),
        T.Spacingd(KEYS, pixdim, False, MODES, padding, align_corners, dtype),
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(regrid, "_sample_with_torch")
        ours, theirs = check(transforms, scan([length + 1 for length in shape], spacing))
    assert torch.equal(ours["image"] > 0, theirs["image"] > 0)


@pytest.mark.parametrize("diagonal", [False, True])
def test_the_ties_of_a_tilted_scan(diagonal):
    check([T.Spacingd(KEYS, 1.5, diagonal, MODES)], scan((22, 19, 16), tilt=0.2))


@pytest.mark.parametrize("turns", [1, 2, 3])
def test_the_ties_after_a_quarter_turn(turns):
    check([T.Rotate90d(KEYS, turns, (2, 0)), T.Spacingd(KEYS, 1.5, mode=MODES)], scan((22, 19, 16)))


def test_reorienting_and_respacing_reads_the_narrow_scan_once(calls, monkeypatch):
    sources, plan = [], Pass.plan
    monkeypatch.setattr(Pass, "plan", lambda self: sources.append(self.source.dtype) or plan(self))
    transforms = [
        T.CenterSpatialCropd(KEYS, 15),
        T.Orientationd(KEYS, "RAS", labels=None),
        T.Spacingd(KEYS, (1.5, 1.5, 2), mode=MODES),
    ]
    check(transforms, scan((22, 19, 16), (-0.8, -0.8, 4)))
    assert sources == [torch.int16, torch.uint8]


def test_orientation_reads_the_space_of_the_affine():
    ours, _ = check([T.Orientationd(KEYS, "RAS", labels=None)], scan((4, 5, 6), space="LPS"))
    assert ours["image"].affine.diag().tolist() == [-1, -1, 1, 1]


@pytest.mark.parametrize("ensure_same_shape", [True, False])
def test_keys_whose_spacings_round_to_different_shapes(ensure_same_shape):
    item = scan((10, 10, 10), (0.9999, 1, 1)) | {"label": scan((10, 10, 10), (1.0001, 1, 1))["label"]}
    ours, _ = check([T.Spacingd(KEYS, 2, mode=MODES, ensure_same_shape=ensure_same_shape)], item)
    assert (ours["image"].shape == ours["label"].shape) == ensure_same_shape


@pytest.mark.skipif(not releases.SPACING_UPDATES_META_DICTS, reason="this MONAI does not")
def test_spacing_updates_the_metadata_dictionaries_of_nifti_files():
    item = scan((6, 7, 8), filename_or_obj="a.nii.gz") | {"image_meta_dict": {"own": 1}, "other_meta_dict": {}}
    ours, _ = check([T.Spacingd(KEYS, 2, mode=MODES)], item)
    assert torch.equal(ours["image_meta_dict"]["affine"], ours["image"].affine)


@EXAMPLES
@given(
    st.lists(st.tuples(st.integers(1, 40), st.integers(1, 40)), min_size=2, max_size=3),
    st.sampled_from(["area", "bilinear"]),
    st.sampled_from(["nearest", "nearest-exact"]),
    st.sampled_from([torch.uint8, torch.int16, torch.int64, torch.float16, torch.float64]),
)
def test_resize_picks_monais_voxels(sizes, mode, label_mode, dtype):
    # Large pictures go to another of torch's kernels.
    shape, size = (np.array(sizes) * (4 if len(sizes) == 2 else 1)).T.tolist()
    check([T.Resized(KEYS, size, mode=(mode, label_mode))], scan(shape, dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int32, torch.int64, torch.float16, torch.float64])
def test_every_dtype_is_resampled_by_compiled_code(calls, dtype):
    for transform in (T.Resized("image", (4, 5, 3)), T.Spacingd(KEYS, 1.5, mode=MODES), T.Zoomd("image", 0.8)):
        check([transform], scan((22, 19, 16), dtype=dtype))
    assert {backend for backend, _ in calls} == {"cpp"}


@pytest.mark.parametrize("spacing", [0.7, 1.1, 1.5])
def test_linear_spacing_keeps_a_region_of_one_label(spacing):
    labels = torch.tensor([3, 5, 7, 11, 13, 117, 255], dtype=torch.uint8).view(-1, 1, 1, 1)
    compose, (ours,), _ = run_both([T.Spacing(spacing)], [MetaTensor(labels.expand(-1, 20, 23, 26))])
    assert_fused(compose)
    assert (ours == labels).all()


@pytest.mark.parametrize(("shape", "size"), [((20, 23, 26), (18, 21, 29)), ((75, 73, 74), (4, 4, 4))])
def test_the_mean_of_an_area_of_one_label_is_that_label(shape, size):
    labels = torch.tensor([3, 5, 7, 11, 13, 117, 255], dtype=torch.uint8).view(-1, 1, 1, 1)
    compose, (ours,), _ = run_both([T.Resize(size)], [labels.expand(-1, *shape)])
    assert_fused(compose)
    assert (ours == labels).all()


@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
def test_zeros_that_are_added_before_a_resampling_are_not_stored(calls, mode):
    values = torch.rand(2, 5, 6, 7)
    image = lazy_image(values, False, Backends())
    image.pad([(2, 0), (0, 0), (3, 4)])
    resize_to(image, (9, 4, 14), Interpolation.of(image, mode, None, torch.float32))
    assert image.source is values
    expected = T.Resize((9, 4, 14), mode=mode)(torch.nn.functional.pad(values, (3, 4, 0, 0, 2, 0)))
    assert_matches(materialize([image])[0], expected.as_tensor(), 1e-6)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("transform", "reason"),
    [
        (T.Spacingd(KEYS, 1.5, mode=(3, 0)), "not nearest or linear"),
        (T.Spacingd(KEYS, 1.5, recompute_affine=True), "recomputes the affine"),
        (T.Spacingd(KEYS, 1.5, scale_extent=True), "scale_extent"),
        (T.Orientationd(KEYS, "RAS", labels=None), "one axis code for each"),
        (T.Spacingd(KEYS, 1.5, mode=("nearest", "bicubic")), "bicubic"),
        (T.Resized(KEYS, (5, 6, 2)), "one size for each"),
        (T.RandZoomd(KEYS, 1, 0.6, 0.8, padding_mode="minimum"), "its padding"),
    ],
)
def test_what_cannot_be_reproduced_runs_as_written(transform, reason):
    compose, ours, theirs = run_both([transform], [scan((9, 11))] * 2)
    assert reason in compose.explain()[0].reason
    assert_matches(ours, theirs)


BICUBIC = {
    "Resized": lambda **options: T.Resized(KEYS, (14, 31), **options),
    "anti-aliased": lambda **options: T.Resized(KEYS, (7, 31), anti_aliasing=True, **options),
    "Zoomd": lambda **options: T.Zoomd(KEYS, 1.3, keep_size=False, **options),
    "RandZoomd": lambda **options: T.RandZoomd(KEYS, 0.8, 0.7, 1.3, **options),
    "Rotated": lambda **options: T.Rotated(KEYS, 0.4, keep_size=False, padding_mode="zeros", **options),
    "RandRotated": lambda **options: T.RandRotated(KEYS, 1.0, prob=0.8, **options),
}


@pytest.mark.parametrize("name", BICUBIC)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("align_corners", [False, True])
def test_bicubic_pictures(name, dtype, align_corners):
    transform = BICUBIC[name](mode="bicubic", align_corners=align_corners, dtype=dtype)
    chain = [T.Flipd(KEYS, 0), transform, T.CenterSpatialCropd(KEYS, (6, 20))]
    compose, ours, theirs = run_both(chain, [scan((19, 23))] * 4)
    assert_fused(compose)
    assert_matches(ours, theirs, 2e-4)


@pytest.mark.parametrize("name", ["RandZoomd", "RandRotated"])
def test_a_bicubic_volume_goes_as_in_monai(name):
    items = [scan((9, 11, 8))] * 5
    if name == "RandRotated" and release_of(torch.__version__) >= (2, 15):  # whose `grid_sample` has that mode
        assert_matches(*run_both([BICUBIC[name](mode="bicubic")], items)[1:])
        return
    for kind in (T.Compose, Compose):
        with pytest.raises(RuntimeError, match="applying transform"):
            kind([BICUBIC[name](mode="bicubic")]).set_random_state(0)(items)


def test_a_size_that_monai_refuses_is_refused():
    """As when `prob` is passed by position."""
    for kind in (T.Compose, Compose):
        with pytest.raises(RuntimeError, match="applying transform"):
            kind([T.RandAffined(KEYS, 1.0)])(scan((9, 11)))
