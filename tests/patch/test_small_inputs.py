"""On a small image, a short pipeline takes fewer Python calls under the patch than without it."""

import cProfile

import pytest
import torch
from monai import transforms as T
from monai.data import MetaTensor

from tests.lazy.harness import assert_matches
from tests.patch.comparing import patched

PIPELINES = {
    "slice": [
        T.Lambdad("image", lambda image: image[:1]),
        T.EnsureTyped("image"),
        T.SqueezeDimd("image", -1),
        T.ScaleIntensityRanged("image", 0, 2, 0, 1),
    ],
    "flip": [T.Flipd("image", 0)],
    "scale": [T.ScaleIntensityd("image")],
    "conversion": [T.EnsureTyped("image", dtype=torch.float64)],
}


@pytest.mark.parametrize("steps", PIPELINES.values(), ids=PIPELINES)
def test_a_short_pipeline_takes_fewer_calls(steps):
    pytest.importorskip("fastcore._C")
    compose, item = T.Compose(steps), {"image": MetaTensor(torch.rand(2, 64, 64, 1))}

    def program():
        compose(item)
        with cProfile.Profile() as profile:
            result = compose(item)
        return result, sum(entry.callcount for entry in profile.getstats())

    (expected, stock), ((result, ours), _) = program(), patched(program)
    assert_matches(result, expected, 1e-6)
    assert ours < stock
