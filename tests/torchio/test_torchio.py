"""TorchIO under the patch gives stock's voxels, affines, layouts, history and random state."""

import copy
import warnings

import nibabel
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from fastcore import patch

tio = pytest.importorskip("torchio")

pytestmark = pytest.mark.filterwarnings("ignore:The maximum displacement", "ignore:Input image is 2D")

SHAPES = [(12, 15, 10), (9, 8, 17), (14, 11, 1)]
# The name in the report, and the transform.
TRANSFORMS = {
    "affine": ("Affine", tio.RandomAffine(0.3, 40, 3)),
    "affine about the origin": ("Affine", tio.RandomAffine(0.01, 1, center="origin", default_pad_label=7)),
    "otsu": ("Affine", tio.RandomAffine(default_pad_value="otsu", image_interpolation="nearest")),
    "mean": ("Affine", tio.RandomAffine(default_pad_value="mean", label_interpolation="linear")),
    "elastic": ("ElasticDeformation", tio.RandomElasticDeformation((5, 6, 7), (4, 3, 2), locked_borders=0)),
    "resample": ("Resample", tio.Resample((0.83, 1.31, 0.97))),
    "resample with ties": ("Resample", tio.Compose([tio.Resample(1), tio.Resample(2)])),
    "resample to an image": ("Resample", tio.Compose([tio.Resample(1.1, include=["label"]), tio.Resample("label")])),
    "anisotropy": ("Resample", tio.RandomAnisotropy(downsampling=(1.5, 3))),
    "motion": ("Motion", tio.RandomMotion(2, 2, 3)),
    "spline": ("nib_to_sitk", tio.RandomAffine(image_interpolation="bspline")),
    "rescale": ("RescaleIntensity", tio.RescaleIntensity((-1, 1))),
    "percentiles": ("RescaleIntensity", tio.RescaleIntensity(percentiles=(0.5, 90), masking_method=lambda x: x > 9)),
    "given range": ("RescaleIntensity", tio.RescaleIntensity(percentiles=(10, 100), in_min_max=(0, 50))),
    "standardize": ("ZNormalization", tio.ZNormalization()),
    "standardize a mask": ("ZNormalization", tio.ZNormalization(tio.ZNormalization.mean)),
    "bias": ("BiasField", tio.RandomBiasField(order=4)),
    "blur": ("Blur", tio.Compose([tio.RescaleIntensity(), tio.RandomBlur((0, 4))])),
    "one-hot": ("OneHot", tio.Compose([tio.OneHot(), tio.RandomAffine()])),
    "noise": ("Subject, not copied", tio.RandomNoise()),
}


@pytest.fixture(autouse=True)
def uninstalled_afterwards():
    yield
    patch.uninstall()


def make_affine(seed):
    """Anisotropic. Half are oblique, and the others have their axes in any order and direction."""
    rng, affine = np.random.default_rng(seed), np.eye(4)
    turn = Rotation.from_rotvec(rng.normal(size=3)).as_matrix() if seed % 2 else rng.permutation(np.eye(3))
    affine[:3] = np.column_stack([turn * rng.choice([-1, 1], 3) * rng.uniform(0.9, 2, 3), rng.normal(0, 50, 3)])
    return affine


def make_subject(shape=SHAPES[0], seed=1, dtype=torch.float32, channels=1):
    torch.manual_seed(seed)
    image, label = (torch.rand(channels, *shape) * 100).to(dtype), torch.randint(4, (1, *shape), dtype=torch.uint8)
    affine = make_affine(seed)
    return tio.Subject(
        image=tio.ScalarImage(tensor=image, affine=affine), label=tio.LabelMap(tensor=label, affine=affine), age=[3]
    )


def outcome(transform, subject, seed):
    torch.manual_seed(seed)
    try:
        return transform(subject), torch.get_rng_state()
    except (RuntimeError, ValueError, FloatingPointError) as error:
        return repr(error), None


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    assert repr(found.applied_transforms) == repr(expected.applied_transforms)
    for name, image in expected.get_images_dict(intensity_only=False).items():
        is_exact = isinstance(image, tio.LabelMap) and torch.equal(image.data, image.data.round())
        tolerance = 0 if is_exact else 1e-5 * image.data.nan_to_num(0, 0, 0).abs().max().item()
        torch.testing.assert_close(found[name].data, image.data, rtol=0, atol=tolerance, equal_nan=True)
        np.testing.assert_allclose(found[name].affine, image.affine, rtol=0, atol=1e-10)


def compared(transform, subject, seed=0, **options):
    patch.uninstall()
    before = copy.deepcopy(subject)
    expected, state = outcome(transform, subject, seed)
    patch.install(quiet=True, **options)
    found, found_state = outcome(transform, subject, seed)
    assert_same(subject, before)
    if state is None:
        assert found == expected
    else:
        assert_same(found, expected)
        assert torch.equal(found_state, state)
    return found, expected, patch.report()


@pytest.mark.parametrize("case", TRANSFORMS)
@settings(max_examples=4)
@given(
    st.sampled_from(SHAPES),
    st.integers(0, 999),
    st.sampled_from([torch.float32, torch.int16, torch.float64]),
    st.integers(1, 2),
)
def test_it_gives_stocks_result_and_passes_its_check(case, shape, seed, dtype, channels):
    name, transform = TRANSFORMS[case]
    found, expected, report = compared(transform, make_subject(shape, seed, dtype, channels), seed, check=True)
    assert report.replaced[f"tio.{name}"], report
    assert not report.beyond_rounding
    assert "raised" not in str(report)
    assert "could not" not in str(report)
    if case != "motion" and shape[2] > 1:  # the layout decides where `randn_like` puts each number
        for key in ("image", "label"):
            assert found[key].data.squeeze().stride() == expected[key].data.squeeze().stride()


def test_the_compiled_warp_resamples_images_and_labels():
    target = (7, 8, 9), make_affine(1) @ np.diag([1.013, 1.21, 0.93, 1])
    assert "SimpleITK" not in str(compared(tio.Resample(target), make_subject())[2])
    assert "SimpleITK resampled" in str(compared(TRANSFORMS["resample with ties"][1], make_subject())[2])


@settings(max_examples=40)
@given(st.integers(0, 999), st.sampled_from([torch.float32, torch.int64]), st.sampled_from(SHAPES))
def test_ties_along_the_worlds_axes_fall_as_in_stock_without_simpleitks_pass(seed, dtype, shape):
    rng, subject = np.random.default_rng(seed), make_subject(shape, seed, dtype, channels=2)
    spacing = rng.choice([1, 0.7, 1.25, 0.9375], 3)
    affine = nibabel.affines.from_matvec(np.diag(spacing * rng.choice([-1, 1], 3)), rng.normal(0, 99, 3))
    subject.image.affine = subject.label.affine = affine
    transform = tio.Resample(tuple((spacing * rng.choice([2, 2, 1, 0.5, 1.5, 1.13], 3)).tolist()), "nearest")
    report = compared(transform, subject)[2]
    assert report.replaced["tio.Resample"] == 1
    assert "SimpleITK" not in str(report)


@pytest.mark.parametrize("case", ["affine", "elastic"])
def test_an_inverse_is_stocks(case):
    *_, report = compared(lambda subject: subject.apply_inverse_transform(), TRANSFORMS[case][1](make_subject()))
    assert report.replaced[f"tio.{TRANSFORMS[case][0]}"]


@pytest.mark.parametrize("case", ["affine", "elastic", "resample", "motion", "rescale", "percentiles", "blur"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_voxel_that_is_not_finite_spreads_as_in_stock(case, value):
    subject = make_subject()
    subject.image.data[0, 6, 7, 5] = value
    compared(TRANSFORMS[case][1], subject)


@pytest.mark.parametrize(
    "transform",
    [
        tio.Affine(1, 0, (0.5, 0, 0)),
        tio.Affine(1, (0, 0, 90), 0),
        tio.Resample(2, antialias=True),
        tio.Resample("missing"),
        tio.OneHot(2),
        tio.RandomBiasField((200, 300)),
    ],
)
def test_ties_other_options_and_errors_are_left_to_stock(transform):
    subject = make_subject()
    subject.image.affine = subject.label.affine = np.eye(4)
    assert not {"tio.Affine", "tio.Resample", "tio.OneHot", "tio.BiasField"} & set(
        compared(transform, subject)[2].replaced
    )


def test_a_deformation_that_may_fold_still_warns():
    patch.install(quiet=True)
    with pytest.warns(RuntimeWarning, match="folding"):
        tio.RandomElasticDeformation(max_displacement=30)(make_subject())


def test_a_pipeline_copies_its_subject_once():
    landmarks = {"image": np.linspace(0, 100, 13)}
    steps = [tio.ToCanonical(), tio.Resize(14), tio.HistogramStandardization(landmarks), tio.Clamp(5, 95)]
    steps += [tio.RemapLabels({1: 2}), tio.CropOrPad((16, 12, 13)), tio.EnsureShapeMultiple(4), tio.RandomFlip(0, 1)]
    steps += [tio.RandomGamma(keep={"image": "kept"}), tio.OneOf([tio.RandomSpike()]), tio.RandomGhosting()]
    steps += [tio.RandomAnisotropy(), tio.Pad(1), tio.Crop(1), tio.RandomNoise(p=0)]
    copies = []

    class Counted:
        def __deepcopy__(self, memo):
            copies.append(self)
            return self

    subject = make_subject()
    subject.image["counted"] = Counted()
    compared(tio.Compose(steps), subject)
    copies.clear()
    found = tio.Compose(steps)(subject)
    assert len(copies) == 1
    assert found["age"] is not subject["age"]


def test_a_subject_that_the_program_can_see_is_still_copied():
    seen = []

    def keep(subject):
        seen.append((subject, copy.deepcopy(subject)))
        return subject

    compared(tio.Compose([tio.RandomGamma(), keep, tio.RandomGamma(), keep, tio.RandomNoise()]), make_subject())
    assert len(seen) == 4
    for subject, as_it_was in seen:
        assert_same(subject, as_it_was)


def test_a_queue_gives_stocks_patches():
    def patches():
        dataset = tio.SubjectsDataset([make_subject()], tio.Compose([tio.RandomAffine(), tio.RandomNoise()]))
        queue = tio.Queue(dataset, 3, 3, tio.LabelSampler(4), shuffle_patches=False)
        return [queue[index] for index in range(3)]

    expected = patches()
    patch.install(quiet=True)
    for pair in zip(patches(), expected, strict=True):
        assert_same(*pair)
    assert patch.report().replaced["tio.Affine"] == 1


@pytest.mark.parametrize(
    ("dtype", "scaling", "change", "is_replaced"),
    [
        *(
            (dtype, (1, 0), None, True)
            for dtype in ("u1", "i1", "u2", "i2", "u4", "i4", "i8", "f4", "f8", ">i2", ">f4")
        ),
        *((dtype, scaling, None, True) for dtype in ("u1", "u2", "i2") for scaling in ((1, -1024), (0.3, 0.7))),
        ("i2", (np.nan, np.nan), None, True),
        ("i2", (0, 0), None, True),
        ("i2", (0, 5), None, False),
        ("f4", (2, 1), None, False),
        ("f4", (1, 0), "nan", False),
        ("f4", (1, 0), "4-D", False),
        ("f4", (1, 0), "shear", False),
    ],
)
def test_a_file_is_read_as_in_stock(tmp_path, dtype, scaling, change, is_replaced):
    voxels = (np.random.default_rng(0).random((5, 6, 7, 2) if change == "4-D" else (5, 6, 7)) * 120).astype(dtype)
    header, affine = nibabel.Nifti1Header(endianness=">" if ">" in dtype else "<"), make_affine(1)
    if change == "nan":
        voxels[0] = np.nan
    affine[0, 1] += 0.5 * (change == "shear")
    header.set_data_shape(voxels.shape)
    header.set_data_dtype(voxels.dtype)
    header.set_sform(affine)
    header["pixdim"][1:4] = np.linalg.norm(affine[:3, :3], axis=0)
    header["scl_slope"], header["scl_inter"], header["vox_offset"] = *scaling, 352
    with nibabel.openers.Opener(path := tmp_path / ("scan.nii" if dtype == "u1" else "scan.nii.gz"), "wb") as file:
        file.write(header.binaryblock + bytes(4) + voxels.tobytes("F"))

    def read():
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            image = tio.ScalarImage(path)
            return image.data, image.affine, len(warned)

    expected = read()
    patch.install(quiet=True)
    read()[1].fill(0)  # which must not reach a later image with the same header
    torch.testing.assert_close(read(), expected, rtol=0, atol=0, equal_nan=True, check_stride=True)
    assert ("tio.read_image" in patch.report().replaced) == is_replaced
