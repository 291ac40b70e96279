"""Random pipelines with the user's code between the steps give MONAI's batches, under the patch and in our loaders."""

import copy

import monai.data
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from monai import transforms as T

import fastcore.data
from tests.lazy.cases import CASES
from tests.lazy.harness import KEYS, SHAPES, assert_matches, forget_drawn_matrices, volume
from tests.lazy.test_pipelines import combinable
from tests.lazy.variations import drawn_state
from tests.patch.comparing import patched, seeded

pytestmark = pytest.mark.filterwarnings("ignore")


class User:
    """Its methods are transforms. `seen` gets all that they read, in order."""

    def __init__(self):
        self.transforms, self.seen, self.buffer, self.held = [], [], torch.zeros(1 << 18), []

    def read_parameters(self, item):
        self.seen.append([float(number) for each in self.transforms for number in drawn_state(each)])
        return item

    def reuse_a_buffer(self, item):
        return item | {"image": self.into_the_buffer(item["image"])}

    def into_the_buffer(self, image):
        return monai.data.MetaTensor(self.buffer[: image.numel()].view(image.shape).copy_(image), meta=image.meta)

    def write_in_place(self, item):
        item["image"].mul_(0.5)
        return item

    def write_through_numpy(self, item):
        item["label"].numpy()[:, 0] = 1
        return item

    def write_metadata(self, item):
        item["image"].meta["visits"] = item["image"].meta.get("visits", 0) + 1
        item["extra"]["weights"] += 1
        return item

    def keep_the_image(self, item):
        """A later step must not write into what the user's code has kept."""
        self.held.append((item["label"], item["label"].clone()))
        return item

    def change_the_odds(self, item):
        for each in self.transforms:
            if isinstance(each, T.RandomizableTransform):
                each.prob = len(self.seen) % 2
        self.seen.append([])
        return item

    def draw_numbers(self, item):
        self.seen.append([float(torch.rand(())), T.Randomizable.R.rand()])
        return item


ACTIONS = [name for name in vars(User) if not name.startswith(("_", "into"))]
WRAPPERS = {
    "plain": lambda step: step,
    "nested": lambda step: T.Compose([step]),
    "chosen": lambda step: T.OneOf([step, T.Identityd(KEYS)], (3, 1)),
}


@st.composite
def recipes(draw):
    """The number of spatial axes, and the names of two to seven steps, each with a wrapper."""
    rank, wrappers = draw(st.sampled_from([2, 2, 3])), st.sampled_from(["plain", *WRAPPERS])
    fused = draw(st.lists(st.sampled_from(combinable(rank)), min_size=1, max_size=4))
    own = draw(st.lists(st.sampled_from([*ACTIONS, "lambda"]), min_size=1, max_size=3))
    return rank, [(name, draw(wrappers)) for name in draw(st.permutations(fused + own))]


def build(user, rank, names):
    steps = []
    for name, wrapper in names:
        if name in CASES:
            user.transforms += (built := CASES[name].transforms(rank))
        else:
            built = [T.Lambdad("image", user.into_the_buffer) if name == "lambda" else getattr(user, name)]
        steps += map(WRAPPERS[wrapper], built)
    # The flip copies, so that MONAI's own batch does not hold one buffer several times.
    return T.Compose([*steps, T.ResizeWithPadOrCropd(KEYS, 8), T.Flipd(KEYS, 0)])


@given(
    recipe=recipes(),
    source=st.sampled_from(["reader", "cache", "half a cache"]),
    loader=st.sampled_from(["DataLoader", "ThreadDataLoader"]),
    crops=st.booleans(),
)
@settings(max_examples=25)
def test_any_pipeline_with_the_users_code(recipe, source, loader, crops):
    pytest.importorskip("fastcore._C")
    rank, names = recipe
    items = [volume(SHAPES[rank], index) for index in range(3)]
    user = User()
    compose = build(user, rank, names)
    if source == "reader":
        compose.transforms = (lambda index: copy.deepcopy(items[index]), *compose.transforms)
    if crops:
        compose.transforms += (T.RandSpatialCropSamplesd(KEYS, 6, 2),)
    odds = [(each, each.prob) for each in user.transforms if isinstance(each, T.RandomizableTransform)]

    def program(package):
        # The runs share their transforms, so that the records' ids can be compared.
        user.seen, user.held = [], []
        for each, prob in odds:
            each.prob = prob
        T.Randomizable.R.seed(0)
        forget_drawn_matrices(compose.set_random_state(0))
        if source == "reader":
            dataset = monai.data.Dataset(range(3), compose)
        else:
            count = 3 if source == "cache" else 1
            dataset = package.CacheDataset(copy.deepcopy(items), compose, count, progress=False)
        batches = list(getattr(package, loader)(dataset, batch_size=3))
        return batches, user.seen, [torch.equal(*pair) for pair in user.held]

    try:
        seeded(lambda: program(monai.data))  # so that each run starts with the same leftovers of earlier draws
        expected = seeded(lambda: program(monai.data))
    except (RuntimeError, TypeError, AttributeError):  # MONAI refuses some pipelines, or cannot collate their results
        assume(False)
    atol = sum(CASES[name].atol for name, _ in names if name in CASES)
    under_the_patch, report = patched(lambda: program(monai.data))
    assert report.replaced
    assert "raised" not in str(report)
    for found in (under_the_patch, seeded(lambda: program(fastcore.data))):
        assert_matches(found[0], expected[0], atol)
        assert found[1] == [pytest.approx(each, rel=1e-5, abs=1e-6) for each in expected[1]]
        assert all(ours or not theirs for ours, theirs in zip(found[2], expected[2], strict=True))
