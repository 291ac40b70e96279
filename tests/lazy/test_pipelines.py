"""Random pipelines of all the rules give MONAI's results, alone and in a loader's batches."""

import copy

import monai.data
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from monai import transforms as T

import fastcore.data
from fastcore._compat import releases
from fastcore.transforms import Compose
from tests.lazy.cases import CASES
from tests.lazy.harness import KEYS, SHAPES, assert_matches, forget_drawn_matrices, run_both, takes_dicts, volume

pytestmark = pytest.mark.filterwarnings("ignore")


def combinable(rank):
    usable = {name: case for name, case in CASES.items() if case.combines and not case.item and rank in case.ranks}
    return sorted(name for name, case in usable.items() if takes_dicts(case.transforms(rank)[0]))


@st.composite
def pipelines(draw):
    """Transforms, their number of spatial axes, and the sum of their own tolerances."""
    rank = draw(st.sampled_from([2, 3]))
    cases = [CASES[name] for name in draw(st.lists(st.sampled_from(combinable(rank)), min_size=2, max_size=6))]
    transforms = [transform for case in cases for transform in case.transforms(rank)]
    if draw(st.booleans()):
        transforms.insert(draw(st.integers(0, len(transforms))), T.Lambdad("image", lambda image: image / 2))
    return transforms, rank, sum(case.atol for case in cases)


def is_refused(transforms, items, seed):
    """Some pipelines make no sense, such as a crop that lies outside what an earlier one has left."""
    compose = T.Compose(transforms).set_random_state(seed)
    try:
        results = [compose(item) for item in copy.deepcopy(items)]
    except RuntimeError:
        return True
    return not all(result[key].numel() and result[key].isfinite().all() for result in results for key in KEYS)


@given(pipeline=pipelines(), seed=st.integers(0, 99))
@settings(max_examples=120)
def test_any_pipeline(calls, pipeline, seed):
    transforms, rank, atol = pipeline
    items = [volume(SHAPES[rank], index) for index in range(2)]
    assume(not is_refused(transforms, items, seed))
    assert_matches(*run_both(transforms, items, seed)[1:], atol)


@given(pipeline=pipelines(), seed=st.integers(0, 99), cached=st.booleans())
def test_any_pipeline_in_a_loader(calls, pipeline, seed, cached):
    transforms, rank, atol = pipeline
    items = [volume(SHAPES[rank], index) for index in range(3)]
    if not releases.SKIPPED_DISTORTION_KEEPS_OTHER_KEYS:  # MONAI cannot collate other values that it has converted
        items = [{key: item[key] for key in KEYS} for item in items]
    assume(not is_refused(transforms, items, seed))
    transforms, results = [*transforms, T.ResizeWithPadOrCropd(KEYS, 8)], []
    for package in (fastcore.data, monai.data):
        compose = T.Compose(transforms)
        forget_drawn_matrices(compose)
        dataset = package.CacheDataset(copy.deepcopy(items), compose, cache_rate=float(cached), progress=False)
        torch.manual_seed(seed)
        results.append(list(package.DataLoader(dataset, batch_size=3)))
    assert_matches(*results, atol)


def test_start_end_and_bad_ranges():
    transforms, item = [T.Flipd(KEYS, 0), T.Rotate90d(KEYS), T.CenterSpatialCropd(KEYS, 4)], volume(SHAPES[3])
    for options in ({"start": 1}, {"end": 2, "threading": True}, {"start": 1, "end": 1}, {"lazy": True}):
        assert_matches(*(kind(transforms)(copy.deepcopy(item), **options) for kind in (Compose, T.Compose)))
    with pytest.raises(ValueError, match="must be less than or equal to the transform count"):
        Compose(transforms)(item, end=4)


def test_lists_tuples_and_nested_composes():
    transforms = [T.Flip(0), Compose([T.RandSpatialCropSamples(4, 2)]), T.OneOf([T.Flip(1), T.Rotate90()])]
    image = volume(SHAPES[2])["image"]
    assert_matches(*run_both(transforms, [image])[1:])
    assert_matches(*run_both(transforms[:1], [(image, image.clone()), [image]])[1:])
    assert [type(step).__name__ for step in Compose(transforms).flatten().transforms] == [
        "Flip",
        "RandSpatialCropSamples",
        "OneOf",
    ]


def test_a_result_shares_the_inputs_memory_only_where_monais_does():
    image = torch.rand(1, 6, 7)
    for transforms in (
        [T.CenterSpatialCrop(3)],
        [T.RandFlip(0)],
        [T.Flip(0), T.Flip(0)],
        [T.BorderPad(1), T.CenterSpatialCrop(3)],
    ):
        results = [kind(transforms)(image) for kind in (Compose, T.Compose)]
        assert len({r.untyped_storage().data_ptr() == image.untyped_storage().data_ptr() for r in results}) == 1


def test_a_users_transform_that_writes_in_place_sees_what_it_would_in_monai(calls):
    def double(item):
        item["image"] *= 2
        return item

    compose, ours, theirs = run_both([T.RandFlipd(KEYS, 0.5), double, T.Rotate90d(KEYS)], [volume(SHAPES[3])] * 3)
    assert_matches(ours, theirs)
    assert str(compose.explain()) == "RandFlipd: fused\ndouble: not fused, as it has no rule\nRotate90d: fused"


def test_monai_saves_a_fused_result_with_its_own_affine(calls, tmp_path):
    transforms = [T.Flipd(KEYS, 1), T.Spacingd(KEYS, 1.5), T.CenterSpatialCropd(KEYS, 6)]
    loaded = []
    for (result,), name in zip(run_both(transforms, [volume(SHAPES[3])])[1:], ("ours", "theirs"), strict=True):
        T.SaveImage(tmp_path, name, separate_folder=False, print_log=False)(result["label"])
        loaded.append(T.LoadImage(simple_keys=True)(tmp_path / f"0_{name}.nii.gz"))
    torch.testing.assert_close(*(image.as_tensor() for image in loaded), rtol=0, atol=1e-5)
    torch.testing.assert_close(*(image.affine for image in loaded))
