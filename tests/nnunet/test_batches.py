import copy
import multiprocessing

import numpy as np
import pytest
import torch

from fastcore import patch
from fastcore._targets.nnunet import spatial
from tests.nnunet.loaders import make_case, make_loader, save_cases, seeded_batches

SHAPES = [(40, 44, 50), (7, 30, 19)]  # one holds the loader's patch, and one not even the network's
PATCH = (12, 16, 20)
CONFIGURATIONS = {
    "3d": (PATCH, {}),
    "2d": ((24, 20), {}),
    "dummy 2d": ((8, 24, 24), {"is_dummy_2d": True}),
    "regions": (PATCH, {"regions": [(1, 2, 3), (2, 3), 3], "ignore_label": 4, "use_mask_for_norm": [False, True]}),
    "cascade": ((8, 16, 16), {"is_cascaded": True}),
    "dummy 2d cascade": ((8, 16, 16), {"is_cascaded": True, "is_dummy_2d": True}),
    "odd, with one scale": ((11, 15, 17), {"scales": None}),
}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return save_cases(tmp_path_factory.mktemp("cases"), SHAPES, PATCH, channels=2)


def find_spatial(loader):
    return next(each for each in loader.transforms.transforms if type(each).__name__ == "SpatialTransform")


def eager(loader, **changes):
    """Raises the chances, so that a few batches reach every branch."""
    vars(find_spatial(loader)).update({"p_rotation": 0.5, "p_scaling": 0.5} | changes)
    for each in loader.transforms.transforms:
        if hasattr(each, "apply_probability"):
            each.apply_probability = 0.1 if hasattr(each.transform, "channel_idx") else 0.5
            each.transform.benchmark = False  # stock's blur would first time itself, 18 times for each width
    return loader


def assert_same(found, expected):
    assert found[1] == expected[1], "the generators have drawn differently"
    changed = total = 0
    for ours, stock in zip(found[0], expected[0], strict=True):
        assert ours.keys() == stock.keys()
        assert list(ours["keys"]) == list(stock["keys"])
        assert type(ours["target"]) is type(stock["target"])
        # Coordinates differ by 1e-5 of a voxel, and a gamma below 1 magnifies that beside the image's minimum.
        torch.testing.assert_close(ours["data"], stock["data"], rtol=0, atol=1e-3)
        assert (ours["data"] - stock["data"]).abs().mean() < 1e-5
        for pair in zip(ours["target"], stock["target"], strict=True):
            assert (pair[0].shape, pair[0].dtype) == (pair[1].shape, pair[1].dtype)
            changed, total = changed + int(torch.ne(*pair).sum()), total + pair[0].numel()
    assert changed < total / 100_000


def compared(loader, count=6):
    spare = copy.copy(loader)
    spare.transforms = copy.deepcopy(loader.transforms)  # the cascade's shuffle their own lists
    expected = seeded_batches(spare, count)
    patch.install(quiet=True)
    assert_same(seeded_batches(loader, count), expected)
    return patch.report()


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_the_default_pipeline_gives_stocks_batches(dataset, tmp_path, calls, name):
    patch_size, options = CONFIGURATIONS[name]
    if "cascade" in name:
        dataset = save_cases(tmp_path, SHAPES, patch_size, is_cascaded=True)
    report = compared(eager(make_loader(dataset, patch_size, **options)), 10)
    assert (report.replaced["nnUNetDataLoader"], report.fallbacks, report.warnings) == (10, {}, [])
    assert set(calls) == {("cpp", "vote"), ("cpp", "gather"), ("cpp", "statistics")}


@pytest.mark.parametrize(
    "changes",
    [
        {"border_mode_seg": "zeros"},
        {"padding_value_seg": 3, "scaling": (1.5, 3)},
        {"random_crop": True},
        {"random_crop": True, "border_mode_seg": "zeros"},
        {"seg_tiebreak": "lowest", "p_rot_per_axis": 0.3},
        {"seg_tiebreak": "highest", "p_rot_per_axis": 0.3},
        {"p_rot_per_axis": 0.3, "p_synchronize_scaling_across_axes": 0},
        {"bg_style_seg_sampling": True},
        {"scaling": 1, "p_rotation": 0, "p_scaling": 1},  # every voxel lies half way between others
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["3d", "2d"])
def test_the_spatial_transforms_options(dataset, name, changes):
    loader = eager(make_loader(dataset, CONFIGURATIONS[name][0]), **changes)
    loader.patch_size = [1 if length == 1 else length | 1 for length in loader.patch_size]
    del loader.transforms.transforms[1:-1]
    assert compared(loader).replaced["nnUNetDataLoader"] == 6


@pytest.mark.parametrize(
    ("changes", "reason", "has_vote"),
    [
        ({"p_elastic_deform": 0.7, "elastic_deform_magnitude": (1, 4)}, "elastic", True),
        ({"rotation": lambda image, dim: float(image.mean())}, "may read the image", True),
        ({"padding_mode_image": "border"}, "padding_mode_image", True),
        ({"mode_image": "nearest"}, "mode_image", True),
        ({"mode_seg": "nearest"}, "mode_seg", False),
        ({"border_mode_seg": "border"}, "border_mode_seg", False),
        ({"align_corners": True}, "align_corners", False),
    ],
)
def test_other_options_read_the_whole_patch(dataset, changes, reason, has_vote):
    report = compared(eager(make_loader(dataset, PATCH), **changes), 3)
    assert reason in report.fallbacks["nnUNetDataLoader"][0]
    assert ("SpatialTransform" in report.replaced) == has_vote


class InMemory:
    identifiers = ("case",)

    def __init__(self):
        self.image, self.labels, self.properties = make_case(0, (60, 60, 60), 1, 5)
        self.labels = self.labels.astype(np.int16)

    def load_case(self, key):
        return self.image, self.labels, None, self.properties


def test_only_the_kept_voxels_are_read_without_a_warp():
    class Counting:
        shape, sizes = (1, 60, 60, 60), []

        def __getitem__(self, box):
            self.sizes.append(image[box].size)
            return image[box].copy()

    cases = InMemory()
    image, cases.image = cases.image, Counting()
    patch.install(quiet=True)
    seeded_batches(eager(make_loader(cases, PATCH), p_rotation=0, p_scaling=0), 3)
    assert max(Counting.sizes) == np.prod(PATCH)


def test_the_data_sets_arrays_are_not_written_to():
    cases = InMemory()
    cases.image, cases.labels = (each[:, :12, :16, :20].copy() for each in (cases.image, cases.labels))
    before = cases.image.copy(), cases.labels.copy()
    loader = eager(make_loader(cases, PATCH), p_rotation=0, p_scaling=0)
    loader.patch_size, loader.need_to_pad, loader.oversample_foreground_percent = PATCH, np.zeros(3, int), 0
    patch.install(quiet=True)
    seeded_batches(loader, 3)
    np.testing.assert_equal((cases.image, cases.labels), before)


def test_after_an_error_stock_makes_the_same_batch(dataset, monkeypatch):
    monkeypatch.setattr(spatial.Draw, "warp", lambda *args: 1 / 0)
    report = compared(eager(make_loader(dataset, PATCH), p_rotation=1), 2)
    assert "ZeroDivisionError" in report.fallbacks["nnUNetDataLoader"][0]


@pytest.mark.parametrize("fault", [None, "labels", "draws"])
def test_a_check_leaves_the_batches_alone_and_finds_a_fault(dataset, monkeypatch, fault):
    loader, vote = eager(make_loader(dataset, PATCH), p_rotation=1), spatial.vote
    expected = seeded_batches(loader, 4)
    if fault == "labels":
        monkeypatch.setattr(spatial, "vote", lambda *args: vote(*args).roll(1, -1))
    if fault == "draws":
        monkeypatch.setattr(spatial, "vote", lambda *args: (np.random.random(), vote(*args))[1])
    patch.install(check=True, quiet=True)
    found, report = seeded_batches(loader, 4), patch.report()
    assert report.beyond_rounding == (["nnUNetDataLoader"] if fault else [])
    if not fault:
        assert_same(found, expected)
        assert report.differences.keys() == report.replaced.keys()


def send_batches(loader, path):
    torch.set_num_threads(1)  # as nnU-Net's workers do
    torch.save(seeded_batches(loader, 3), path)


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_a_worker_process_is_patched_too(dataset, tmp_path, method):
    loader = eager(make_loader(dataset, PATCH))
    expected = seeded_batches(loader, 3)
    patch.install(quiet=True)
    next(loader)  # so that a fork inherits whatever that caches
    worker = multiprocessing.get_context(method).Process(target=send_batches, args=(loader, tmp_path / "batches"))
    worker.start()
    worker.join()
    assert_same(torch.load(tmp_path / "batches", weights_only=False), expected)
    assert patch.report().replaced["nnUNetDataLoader"] == 1 + 3
