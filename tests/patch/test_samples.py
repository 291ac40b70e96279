"""What happens to each sample around the network: reading, collating, sending, decollating and saving."""

import gzip
import traceback
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai import transforms as T
from monai.data import (
    CacheDataset,
    DataLoader,
    Dataset,
    ImageDataset,
    MetaTensor,
    PILReader,
    decollate_batch,
    list_data_collate,
    set_track_meta,
)
from PIL import Image

from fastcore import data
from fastcore._targets.monai.rules import decoding
from fastcore._targets.monai.rules.pictures import is_picture
from fastcore.transforms import Compose
from tests.lazy.harness import KEYS, assert_fused, assert_matches, run_both
from tests.lazy.test_reading import save
from tests.patch.comparing import patched, seeded
from tests.support import using_threads


def same(program, name, **tolerances):
    """As stock in values and in all the metadata. The report must say that `name` was replaced."""
    expected, (found, report) = seeded(program), patched(program, check=True)
    assert_matches(found, expected, **tolerances)
    assert report.beyond_rounding == [], report
    assert name is None or report.replaced.get(name), report
    return found


def picture(folder, name="a.png", mode="L"):
    pixels = np.random.RandomState(0).randint(256, size=(5, 7, 3), dtype="u1")
    image = (
        Image.fromarray(pixels[..., 0].astype("u2") * 200) if mode == "I;16" else Image.fromarray(pixels).convert(mode)
    )
    image.save(folder / name)
    return f"{folder}/./{name}"


@pytest.fixture(params=[True, False], ids=["tracked", "untracked"])
def tracks(request):
    set_track_meta(request.param)
    yield request.param
    set_track_meta(True)


PICTURES = [("a.png", mode) for mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")]
PICTURES += [("b.1.JPG", "RGB"), ("c.bmp", "L")]
OPTIONS = [{}, {"simple_keys": True, "expanduser": False}, {"reader": "PILReader", "reverse_indexing": False}]
OPTIONS += [{"reader": PILReader(converter=lambda image: image.convert("RGB"))}]


@pytest.mark.parametrize("kind", PICTURES, ids=str)
def test_a_picture_loads_as_in_monai(tmp_path, tracks, kind):
    name = picture(tmp_path, *kind)
    for options in OPTIONS:
        assert is_picture(T.LoadImage(**options), name)
        endings = [[], [T.EnsureChannelFirst()], [T.EnsureChannelFirst(), T.Flip(0)]][: 3 if tracks else 1]
        for ending in endings:
            compose, ours, theirs = run_both([T.LoadImage(**options), *ending], [name, name])
            assert_fused(compose)
            assert_matches(ours, theirs)
    if tracks:
        assert_matches(*run_both([T.LoadImaged("image", ensure_channel_first=True)], [{"image": name}])[1:])


def test_a_reader_of_the_users_comes_first(tmp_path):
    class Blank(PILReader):
        __hash__ = None

        def get_data(self, image):
            return np.zeros((2, 2)), {}

    (loader := T.LoadImage()).register(Blank())
    assert same(lambda: loader(picture(tmp_path)), None).shape == (2, 2)


def test_pictures_share_no_metadata(tmp_path):
    _, (first, second), _ = run_both([T.LoadImage(), T.EnsureChannelFirst()], [picture(tmp_path)] * 2)
    first.affine.zero_()
    assert torch.equal(second.affine, torch.eye(4).double())


def test_a_missing_picture_gives_monais_error(tmp_path):
    def program():
        with pytest.raises(FileNotFoundError, match=r"none\.png"):
            T.LoadImage()(tmp_path / "none.png")

    patched(program)


@pytest.mark.parametrize("image_only", [True, False])
def test_an_image_dataset(tmp_path, tracks, image_only):
    files = [save(tmp_path / "a.nii.gz", scaling=(1, -1024)), picture(tmp_path, mode="RGB")]

    def program():
        items = list(map(ImageDataset(files, files[::-1], image_only=image_only).__getitem__, range(2)))
        # A header has text in arrays, which `assert_matches` compares only as a MetaTensor's metadata.
        return [[MetaTensor([0], meta=each) if type(each) is dict else each for each in item] for item in items]

    same(program, "LoadImage")


@pytest.fixture(scope="module")
def items(tmp_path_factory):
    name = save(tmp_path_factory.mktemp("scans") / "a.nii")
    image = T.LoadImage(ensure_channel_first=True)(name)
    return [
        {"image": T.RandFlip(1)(image + index), "label": image.clone(), "id": index, "site": "a"} for index in range(3)
    ]


def test_collating_and_decollating(items):
    same(lambda: list_data_collate(items), "list_data_collate")
    batch = list_data_collate(items) | {"epoch": 3, "loss": torch.tensor(0.5), "short": [1.0, 2.0], "none": None}
    for options in ({}, {"detach": False, "fill_value": 7}):
        same(lambda: decollate_batch(batch, **options), "decollate_batch")  # noqa: B023
    same(lambda: [batch["image"][1], batch["image"][1:]], "decollate_batch")


def test_decollated_images_keep_their_gradient(items):
    def program():
        logits = list_data_collate(items)["image"] * (weight := torch.ones(1, requires_grad=True))
        assert not decollate_batch(logits)[0].requires_grad
        decollate_batch(logits, detach=False)[1].sum().backward()
        return weight.grad.as_subclass(torch.Tensor)

    same(program, "decollate_batch")


LEAVES = [
    None,
    1,
    0.5,
    "text",
    np.float32(2),
    np.arange(2),
    torch.tensor(3),
    torch.arange(3),
    torch.ones(2, 2),
    range(2),
]
TREES = st.recursive(
    st.sampled_from(LEAVES),
    lambda trees: st.lists(trees, max_size=3) | st.tuples(trees) | st.dictionaries(st.sampled_from("abc"), trees),
    max_leaves=6,
)


@given(st.lists(TREES, min_size=5, max_size=5), st.booleans())
def test_any_tree_is_decollated_as_in_monai(trees, detach):
    same(lambda: [decollate_batch([tree], detach) for tree in trees], "decollate_batch")


def test_a_worker_sends_labels_narrow_and_metadata_inline(tmp_path):
    item = {
        "image": save(tmp_path / "a.nii", (64,) * 3, "f4"),
        "label": save(tmp_path / "b.nii", (64,) * 3, "u1", top=3),
    }
    steps = T.Compose([T.LoadImaged(KEYS, ensure_channel_first=True), T.RandFlipd(KEYS, 0.5)])

    def program():
        return list(DataLoader(CacheDataset([item] * 2, steps.set_random_state(0), progress=False), 1, batch_size=2))

    expected, ((found,), _) = seeded(program), patched(program)
    assert_matches([found], expected)
    assert [each.is_shared() for each in (found["image"], found["label"], found["image"].affine)] == [
        True,
        False,
        False,
    ]


@pytest.mark.parametrize(
    ("channels", "options"),
    [
        (1, {}),
        (3, {"output_dtype": np.uint8}),
        (1, {"output_ext": ".nii", "output_dtype": None}),
        (1, {"resample": True}),
        (1, {"resample": True, "mode": "bilinear", "output_dtype": None}),
        (2, {"resample": True}),
    ],
    ids=str,
)
def test_saved_files_hold_what_monais_do(tmp_path, channels, options):
    steps = [T.LoadImage(ensure_channel_first=True), T.Orientation("RAS", labels=None), T.Spacing((1.3, 1.7, 2.1))]
    image = T.RepeatChannel(channels)(T.Compose(steps)(save(tmp_path / "a.nii")))

    def program():
        saver = T.SaveImage(tmp_path / "out", separate_folder=False, print_log=False, **options)
        assert saver(image) is image
        stored = nibabel.load(name := saver.writer_obj.data_obj.get_filename())
        with (gzip.open if name.endswith(".gz") else open)(name, "rb") as file:
            return name, file.read(stored.dataobj.offset), np.asarray(stored.dataobj).copy()

    same(program, "SaveImage's writing", atol=1e-4 * ("mode" in options))
    assert ("SaveImage's resampling" in patched(program)[1].replaced) == ("resample" in options and channels == 1)


def test_a_lone_quick_transform_runs_as_written(tracks):
    steps = [(T.Activations(softmax=True), torch.rand(6)), (T.RandFlip(1, 0), torch.rand(1, 4, 5))]
    same(lambda: [T.Compose([step])(values) for step, values in steps], None)
    with pytest.raises(RuntimeError, match="applying transform"):
        patched(lambda: T.Compose([T.AsDiscrete(to_onehot=2)])(torch.ones(3)))


def test_meta_tensors_make_a_plain_batch_while_metadata_is_not_tracked():
    def program():
        set_track_meta(True)
        items = [{key: MetaTensor(torch.rand(1, 4, 5, 6)) for key in KEYS} for _ in range(2)]
        cache = CacheDataset(items, T.Compose([T.Flipd(KEYS, 0), T.RandFlipd("image", 1.0)]), progress=False)
        set_track_meta(False)
        return list(DataLoader(cache, batch_size=2))

    [batch] = same(program, "DataLoader(RandFlipd)")
    assert type(batch["label"]) is torch.Tensor


@pytest.fixture
def decoded_together(monkeypatch):
    """The files that were given to the decoding threads, which now take even small ones."""
    names, submit = [], decoding.ThreadPoolExecutor.submit
    spy = {"submit": lambda pool, decode, name: names.append(name) or submit(pool, decode, name)}
    monkeypatch.setattr(decoding, "ThreadPoolExecutor", type("Spy", (decoding.ThreadPoolExecutor,), spy))
    monkeypatch.setattr(decoding, "_FEWEST_BYTES", 0)
    with using_threads(2):
        yield names


def numbered_files(folder, suffix):
    for index in range(4):
        values = np.random.RandomState(index).randint(256, size=(6, 7), dtype="u1")
        name = str(folder / f"{index}{suffix}")
        Image.fromarray(values).save(name) if suffix == ".png" else nibabel.Nifti1Image(values, None).to_filename(name)
        yield name


def one_batch(names, *more):
    compose = T.Compose([T.LoadImage(ensure_channel_first=True), *more, T.RandShiftIntensity(9.0, prob=0.5)])
    return next(iter(DataLoader(Dataset(names, compose), batch_size=len(names))))


@pytest.mark.parametrize("suffix", [".png", ".nii.gz"])
def test_a_batchs_files_are_decoded_together(tmp_path, decoded_together, suffix):
    names = list(numbered_files(tmp_path, suffix))
    same(lambda: one_batch([*names, names[1]]), None)
    assert decoded_together == names


def test_a_file_that_the_users_transform_writes_is_not_read_ahead(tmp_path, decoded_together):
    overwrite = T.Lambda(lambda image: Image.new("L", (7, 6), 9).save(tmp_path / "3.png") or image)
    batch = same(lambda: one_batch(list(numbered_files(tmp_path, ".png")), overwrite), None)
    assert batch[3].min() == batch[3].max()
    assert decoded_together == []


def test_files_are_read_where_python_starts_no_more_threads(tmp_path, decoded_together, monkeypatch):
    names = list(numbered_files(tmp_path, ".nii.gz"))
    monkeypatch.setattr("concurrent.futures.thread._shutdown", True)  # as after the main thread's end
    same(lambda: one_batch(names), None)
    assert set(decoded_together) == {names[0]}


def test_a_damaged_file_among_those_decoded_together_is_named(tmp_path, decoded_together):
    names = [save(tmp_path / f"{index}.nii.gz", (20, 20, 20)) for index in range(3)]
    Path(names[1]).write_bytes(Path(names[1]).read_bytes()[:-2000])
    with pytest.raises(RuntimeError) as raised:
        next(iter(data.DataLoader(Dataset(names, Compose([T.LoadImage()])), batch_size=3)))
    assert "1.nii.gz is damaged" in "".join(traceback.format_exception(raised.value))
    assert decoded_together == names


@pytest.mark.parametrize(
    ("kilobytes", "is_worth_it"), [([400, 30], False), ([400, 400], True), ([20_000, 30], True), ([4] * 8, False)]
)
def test_threads_decode_only_where_they_spare_more_than_they_cost(kilobytes, is_worth_it):
    assert decoding._is_worth_threads([size << 10 for size in kilobytes]) == is_worth_it
