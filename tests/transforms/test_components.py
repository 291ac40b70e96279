import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from monai import transforms as stock
from torch.nn.functional import interpolate, one_hot

from fastcore import transforms
from fastcore._targets.monai.postprocessor import Postprocessor
from fastcore.transforms import FillHoles, KeepLargestConnectedComponent
from tests.transforms.post_cases import compare, containers

pytest.importorskip("skimage", reason="MONAI's transforms need it")

CLASSES = 5
more_examples = settings(max_examples=120)
applied_labels = st.none() | st.lists(st.integers(0, CLASSES - 1), min_size=1, max_size=3)


@st.composite
def segmentations(draw, forms=("labels", "one-hot", "mask", "overlapping")):
    """Noise, or blocks with specks, that reach the border. Class 3 is empty. Also gives a connectivity."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**16)))
    size = draw(st.lists(st.sampled_from([1, 2, 5, 8, 13]), min_size=2, max_size=3))
    shares = torch.tensor([draw(st.sampled_from([0.3, 2.0, 12.0])), 3, 1, 0, 1])

    def noise(size):
        return torch.multinomial(shares, torch.Size(size).numel(), True, generator=generator).view(size)

    labels = noise(size)
    if draw(st.booleans()):
        blocks = interpolate(noise([2] * len(size))[None, None].float(), size)[0, 0].long()
        labels = torch.where(torch.rand(size, generator=generator) < 0.15, labels, blocks)
    image = {
        "labels": labels[None],
        "mask": labels[None] == 1,
        "one-hot": one_hot(labels, CLASSES).movedim(-1, 0),
        "overlapping": torch.stack([(labels > label) * (1 + label % 2) for label in range(CLASSES)]),
    }[draw(st.sampled_from(forms))]
    dtype = draw(st.sampled_from([torch.float32, torch.float32, torch.uint8, torch.int64, torch.float64]))
    return image.to(dtype).contiguous(), draw(st.integers(1, len(size)))


@more_examples
@given(segmentations(), containers, applied_labels, st.booleans(), st.booleans(), st.sampled_from([1, 1, 2, 5, 0]))
def test_keep_largest_is_monais(segmentation, container, applied, independent, full_connectivity, count):
    image, connectivity = segmentation
    options = {"applied_labels": applied, "independent": independent, "num_components": count}
    if applied or independent or image[len(image) > 1 :].any():  # MONAI fails on a union of nothing
        options["connectivity"] = None if full_connectivity else connectivity
        compare("KeepLargestConnectedComponent", options, image, container)


@pytest.mark.parametrize("count", [1, 3, 40])
@pytest.mark.parametrize("size", [(40, 41), (12, 13, 14)])
def test_hundreds_of_equal_components_fall_as_in_monai(size, count):
    image = torch.zeros(1, *size)
    lattice = image[(0, *[slice(None, None, 2)] * len(size))]
    lattice.copy_(torch.randint(3, lattice.shape))
    kept = compare("KeepLargestConnectedComponent", {"num_components": count}, image)
    assert (kept == 1).sum() == (kept == 2).sum() == count


@more_examples
@given(segmentations(), containers, st.integers(0, 12), st.booleans(), st.booleans())
def test_remove_small_objects_is_monais(segmentation, container, min_size, independent, by_measure):
    image, connectivity = segmentation
    options = {"min_size": min_size, "connectivity": connectivity, "independent_channels": independent}
    compare(
        "RemoveSmallObjects", options | ({"by_measure": True, "pixdim": 1.3} if by_measure else {}), image, container
    )


@more_examples
@given(segmentations(), containers, applied_labels, st.booleans())
def test_fill_holes_is_monais(segmentation, container, applied, full_connectivity):
    image, connectivity = segmentation
    options = {"applied_labels": applied, "connectivity": None if full_connectivity else connectivity}
    compare("FillHoles", options, image, container)


@pytest.mark.parametrize("labels", [(1, 2, 3), (3, 2, 1), (40, 8, 300), (-1, 70_000, 2)])
def test_nested_shells_are_filled_in_monais_order(labels):
    image = torch.zeros(1, 13, 13, 13)
    for depth, label in enumerate((*labels, 0)):
        image[(0, *[slice(depth, 13 - depth)] * 3)] = label
    assert compare("FillHoles", {}, image).unique().tolist() == [labels[0]]


NAMES = ["KeepLargestConnectedComponent", "RemoveSmallObjects", "FillHoles"]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "image",
    [
        pytest.param(lambda: torch.zeros(1, 6, 7), id="empty"),
        pytest.param(lambda: torch.ones(1, 6, 7), id="full"),
        pytest.param(lambda: torch.rand(1, 9, 9) < 0.7, id="bool"),
        pytest.param(lambda: torch.randint(3, (1, 9, 9)) / 2, id="fractions"),
        pytest.param(lambda: torch.randint(3, (1, 9, 9)) * 40_000, id="large labels"),
        pytest.param(lambda: torch.randint(2, (1, 30)), id="1D"),
        pytest.param(lambda: torch.randint(2, (1, 3, 4, 4, 4)), id="4D"),
    ],
)
def test_unusual_images(name, image):
    compare(name, {"min_size": 3} if name == "RemoveSmallObjects" else {}, image())


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("size", [(9, 9), (7, 8, 9)])
@pytest.mark.parametrize("is_one_hot", [False, True])
def test_the_usual_images_do_not_reach_monais_code(monkeypatch, name, size, is_one_hot):
    labels = torch.randint(3, size)
    image = (one_hot(labels).movedim(-1, 0) if is_one_hot else labels[None]).float()
    expected = getattr(stock, name)()(image.clone())
    monkeypatch.setattr(Postprocessor, "stock", None)
    assert torch.equal(getattr(transforms, name)()(image), expected)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("name", ["KeepLargestConnectedComponent", "FillHoles"])
def test_labels_given_as_a_tensor_and_images_from_inference_mode(name, channels):
    image = (torch.rand(channels, 20, 20) < 0.6).float()
    expected = getattr(stock, name)(applied_labels=[1], connectivity=1)(image.clone())
    assert not torch.equal(image, expected)
    with torch.inference_mode():
        image = image.clone()
    assert torch.equal(getattr(transforms, name)(applied_labels=torch.tensor([1]), connectivity=1)(image), expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("is_one_hot", [False, True])
def test_on_a_gpu(name, is_one_hot):
    labels = torch.randint(3, (7, 8, 9), device="cuda")
    image = (one_hot(labels).movedim(-1, 0) if is_one_hot else labels[None]).float()
    assert compare(name, {"connectivity": 1}, image).is_cuda


@pytest.mark.parametrize("kind", [KeepLargestConnectedComponent, FillHoles])
def test_a_missing_channel_is_named_before_anything_changes(kind):
    image = torch.rand(3, 9, 9).round()
    before = image.clone()
    with pytest.raises(IndexError, match=r"applied_labels has \[3\].*\(3, 9, 9\)"):
        kind(applied_labels=[1, 3])(image)
    assert torch.equal(image, before)


def test_a_label_map_with_several_channels_is_refused():
    with pytest.raises(ValueError, match="1 channel, got 3"):
        KeepLargestConnectedComponent(is_onehot=False)(torch.ones(3, 4, 4))
