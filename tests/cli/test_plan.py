"""The way from a scan to the network, and from its logits back to the user's values on the scan's grid."""

import itertools
import shutil

import nibabel
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import interpolate

from fastcore.cli.common.errors import UserError
from fastcore.cli.scans.labels import Labels
from fastcore.cli.stored_run import segmenter as _segmenter
from fastcore.cli.stored_run.loading import load_run
from fastcore.cli.stored_run.plan import WINDOW_RANGE, Plan
from fastcore.cli.stored_run.segmenter import Segmenter
from tests.support import ROOT

ORIENTATIONS = [
    np.array([order, signs]).T
    for order in itertools.permutations(range(3))
    for signs in itertools.product((1, -1), repeat=3)
]
THREE = Labels({(3,): "a", (500,): "b", (70000,): "c"})


def identity():
    return torch.nn.PReLU(init=1.0).eval()


@given(st.sampled_from(ORIENTATIONS), st.sampled_from([None, (1.0, 1.0, 1.0), (0.7, 2.9, 1.6)]), st.booleans())
def test_the_stored_orientation_changes_nothing(orientation, spacing, crop):
    voxels = np.zeros((23, 9, 7, 3), np.int16)
    voxels[:11] = np.random.default_rng(0).integers(-999, 999, (11, 9, 7, 3))
    plan, segment = Plan(3, True, spacing, crop), Segmenter(identity(), THREE, (8, 8, 8))
    upright = nibabel.Nifti1Image(voxels, np.diag([1.0, 2.0, 1.5, 1.0]))
    turned = upright.as_reoriented(orientation)
    prepared = [plan.prepare(np.moveaxis(np.asarray(scan.dataobj), -1, 0), scan.affine) for scan in (upright, turned)]
    np.testing.assert_allclose(prepared[1][0], prepared[0][0], atol=1e-5)
    expected, found = (segment(prepared[0][0], placement)[0] for _, placement in prepared)
    assert np.array_equal(found, nibabel.apply_orientation(expected, orientation))
    assert not crop or not expected[19:].any()


@pytest.mark.parametrize("stock", [False, True])
@pytest.mark.parametrize("shape", [(9, 8, 7), (9, 8, 1)])
def test_resampling_there_and_back_is_torchs(shape, stock, calls):
    dims = 2 if shape[2] == 1 else 3
    voxels, mode = np.random.default_rng(0).normal(40, 90, (3, *shape)), {2: "bilinear", 3: "trilinear"}[dims]
    plan = Plan(dims, True, (0.5, 2.0, 1.4)[:dims], windows=((-100, 200), None, None))
    image, placement = plan.prepare(voxels, np.eye(4), stock)
    expected = interpolate(torch.tensor(voxels).view(1, 3, *shape[:dims]), (18, 4, 5)[:dims], mode=mode)[0].numpy()
    np.testing.assert_allclose(image[0], (expected[0].clip(-100, 200) + 100) / 300 * WINDOW_RANGE, atol=1e-5)
    np.testing.assert_allclose(image[1], (expected[1] - expected[1].mean()) / expected[1].std(), atol=1e-5)

    logits = interpolate(torch.tensor(image).double()[None], shape[:dims], mode=mode)[0]
    values = np.array([3, 500, 70000])[logits.argmax(0)] * (logits.amax(0) > 0).numpy()
    found = THREE.to_values(Segmenter(identity(), THREE, (8,) * dims, stock=stock)(image, placement))
    np.testing.assert_array_equal(found, values.reshape(1, *shape).astype(np.int32), strict=True)
    assert bool(calls) != stock


def test_scores_too_large_to_hold_are_decided_first(monkeypatch):
    monkeypatch.setattr(_segmenter, "MAX_SCORE_BYTES", 0)
    image, placement = Plan(3, True, (2.0,) * 3).prepare(np.random.default_rng(0).normal(size=(3, 8, 6, 4)), np.eye(4))
    segment = Segmenter(identity(), THREE, (8, 8, 8))
    coarse = segment.restore(segment.infer(image))
    assert np.array_equal(segment(image, placement), np.kron(coarse, np.ones((1, 2, 2, 2))))


@pytest.mark.parametrize(
    ("labels", "softmax", "logits", "expected"),
    [
        (Labels({(4,): "a", (9,): "b"}, 2), False, [[-1, -2], [3, 1], [1, 3], [0, 0]], [0, 4, 9, 0]),
        (Labels({(4,): "a", (9,): "b"}), True, [[5, 1, 2], [-3, -1, -2], [0, 1, 2]], [0, 4, 9]),
        (
            Labels({(1, 2): "whole", (2,): "core"}),
            False,
            [[-1, -1], [1, -1], [1, 1], [-3, 1], [-1, 3]],
            [0, 1, 2, 0, 2],
        ),
        (Labels({(1, 2, 5): "whole", (5,): "core"}, None, (2, 5)), False, [[-1, -1], [1, -1], [1, 1]], [0, 2, 5]),
    ],
)
def test_decision_rules(labels, softmax, logits, expected):
    segment = Segmenter(identity(), labels, (1, 8), softmax)
    classes = segment.restore(segment.infer(np.float32(logits).T[:, None].copy()))
    assert labels.to_values(classes).ravel().tolist() == expected


def test_mirroring_averages_over_the_given_axes():
    torch.manual_seed(0)
    network, image = torch.nn.Conv2d(1, 4, 3, padding=1), torch.randn(1, 8, 8)
    segment = Segmenter(network, THREE, (8, 8), softmax=True, mirror_axes=[1])
    expected = (network(image) + network(image.flip(2)).flip(2)).argmax(0, keepdim=True)
    assert np.array_equal(segment.restore(segment.infer(image.numpy())), expected)


def test_scans_that_do_not_suit_the_plan():
    with pytest.raises(UserError, match="trained on 2D images"):
        Plan(2).place((8, 8, 8), np.eye(4))
    with pytest.raises(UserError, match="voxels of 1000x1000x1000 mm"):
        Plan(3, True, (1.0,) * 3).place((8, 8, 8), np.diag([1e3, 1e3, 1e3, 1]))


def test_loading_a_run(tmp_path):
    with pytest.raises(UserError, match=r"has no checkpoint\.pt"):
        load_run(tmp_path)
    shutil.copy(ROOT / "tests/formats/run_v1.pt", tmp_path / "checkpoint.pt")
    run = load_run(tmp_path)
    assert (run.plan, run.labels, run.channels) == (Plan(2), Labels({(1,): "bright", (2,): "dark"}), 1)
    with pytest.raises(UserError, match=r"has no best\.pt"):
        load_run(tmp_path, "best")
    saved = torch.load(run.path)
    torch.save(saved, tmp_path / "best.pt")
    assert [load_run(tmp_path, weights).path.name for weights in (None, "last")] == ["best.pt", "checkpoint.pt"]
    for change, message in (({"format_version": 99}, "later release"), ({"config": {}}, "not as the train command")):
        torch.save(saved | change, tmp_path / "best.pt")
        with pytest.raises(UserError, match=message):
            load_run(tmp_path)
