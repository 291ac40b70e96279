"""The user's code among fused transforms, errors in fastcore's, and the check of both."""

import copy
import itertools

import monai.data as D
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from monai import transforms as T
from monai.metrics import MeanIoU
from torch.utils.data import ConcatDataset, Subset

import fastcore.data
import fastcore.transforms
from fastcore import patch
from fastcore._ops import gather
from fastcore._ops.errors import BackendError
from fastcore._targets.compare import compare
from fastcore._targets.monai import batches
from fastcore._targets.monai.fusing import collate, planning
from fastcore._targets.monai.fusing.draws import Draws
from fastcore._targets.monai.rules import RULES
from tests.lazy.cases import CASES
from tests.patch.comparing import assert_same, cases, patched, same_as_stock, seeded

pytestmark = pytest.mark.filterwarnings("ignore:.*(foregrounds|no available indices)")
KEYS = ["image", "label"]


def one_batch(package, dataset, **options):
    return next(iter(package.DataLoader(dataset, batch_size=len(dataset), **options)))


def same_in_every_loader(program):
    """`program` takes the package whose loader it is to use. Returns the report of a checked run."""
    assert_same(seeded(lambda: program(fastcore.data)), seeded(lambda: program(D)))
    assert any(name.startswith("DataLoader") for name in same_as_stock(lambda: program(D)).replaced)
    return same_as_stock(lambda: program(D), check=True)


def buffered_reader():
    buffer = np.empty((1, 8, 8), np.float32)

    def read(number):
        buffer[:] = number + np.arange(8)
        return buffer

    return read


def test_a_later_transform_sees_the_parameters_drawn_for_its_own_sample():
    def program(package):
        rotate = T.RandRotate(range_x=1.0, prob=1.0)
        compose = T.Compose([rotate, lambda image: {"image": image, "angle": rotate.x}])
        return one_batch(package, D.Dataset([torch.rand(1, 16, 16) for _ in range(4)], compose))

    assert "DataLoader(RandRotate, <lambda>)" in same_in_every_loader(program).differences


def test_a_callable_option_sees_the_parameters_drawn_for_its_own_sample_once():
    def program(package):
        shift, seen = T.RandShiftIntensityd("image", 0.1, prob=1.0), []
        crop = T.CropForegroundd("image", "image", lambda x: seen.append(shift.shifter._offset) or x > -1)
        return one_batch(package, D.Dataset(cases(), [shift, crop])), seen

    same_in_every_loader(program)


def test_a_transform_may_set_the_options_of_a_later_one():
    def program(package):
        noise, stds = T.RandGaussianNoised("image", 1.0, sample_std=False), iter([0.1, np.full((10,), 0.2), 0.3])

        def choose(item):
            noise.rand_gaussian_noise.std = next(stds)
            return item

        return one_batch(package, D.Dataset(cases(), [choose, noise]))

    assert "raised" not in str(same_in_every_loader(program))


@pytest.mark.parametrize("collate_fn", [D.list_data_collate, D.pad_list_data_collate])
@pytest.mark.parametrize("place", ["transform", "data", "another data set", "nested"])
def test_a_reader_may_reuse_its_buffer(place, collate_fn):
    class Table:
        def __init__(self, read):
            self.read = read

        def __len__(self):
            return 4

        def __getitem__(self, index):
            return self.read(index)

    def program(package):
        read, shift = buffered_reader(), T.ShiftIntensity(10.0)
        dataset = {
            "transform": D.Dataset([1, 2, 3, 4], [read, shift]),
            "data": D.Dataset(Table(read), shift),
            "another data set": ConcatDataset([D.Dataset([read(9)], shift), Table(lambda i: shift(read(i)))]),
            "nested": D.Dataset([1, 2, 3, 4], [T.OneOf([T.Compose([read, T.RandFlip(0.5)])]), T.RandFlip(0.5, 1)]),
        }
        return one_batch(package, dataset[place], collate_fn=collate_fn)

    same_in_every_loader(program)


def test_two_keys_may_be_read_through_one_buffer():
    def program(package):
        read = buffered_reader()
        steps = [T.Lambdad("a", read), T.Flipd("a", 1), T.Lambdad("b", read), T.ShiftIntensityd("b", 1)]
        return one_batch(package, D.Dataset([{"a": n, "b": -n} for n in range(3)], steps))

    same_in_every_loader(program)


@pytest.mark.filterwarnings("ignore:.*(worker processes|multi-threaded)")
def test_a_worker_writes_item_by_item_into_shared_memory():
    def program():
        dataset = D.Dataset([1, 2, 3, 4], [buffered_reader(), T.RandShiftIntensity(1.0, prob=1.0)])
        return one_batch(D, dataset, num_workers=1)

    assert list(same_as_stock(program).replaced) == ["DataLoader(read, RandShiftIntensity)"]


def test_a_reader_may_reuse_a_metatensor():
    def program(package):
        image = D.MetaTensor(torch.zeros(1, 4, 4))

        def read(number):
            image.meta["case"], image.affine[0, 3] = number, number
            return image.fill_(number)

        batch = one_batch(package, D.Dataset([1, 2, 3], [read, T.Flip(0)]))
        return batch, batch.meta["case"]

    same_in_every_loader(program)


@given(
    counts=st.lists(st.integers(1, 3), min_size=1, max_size=5),
    has_user_code=st.lists(st.booleans(), min_size=5, max_size=5),
    held=st.sampled_from([0, 2000, 1 << 30]),
)
@settings(max_examples=40)
def test_items_with_any_numbers_of_samples_reach_their_places_in_a_batch(counts, has_user_code, held):
    def program(package):
        parts = []
        for count, is_users in zip(counts, has_user_code, strict=False):
            steps = [T.RandSpatialCropSamples(4, count), T.RandFlip(0.5)]
            parts.append(D.Dataset([torch.rand(1, 16, 16)], [torch.sin] * is_users + steps))
        return one_batch(package, ConcatDataset(parts))

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(collate, "_MAX_HELD", held)
        assert_same(seeded(lambda: program(fastcore.data)), seeded(lambda: program(D)), 0)


def test_data_sets_without_user_code_are_computed_together(calls):
    parts = [D.CacheDataset(cases(2), T.RandFlipd(KEYS, 1.0), cache_num=n, progress=False) for n in (1, 2)]
    one_batch(fastcore.data, ConcatDataset(parts))
    assert calls == [("cpp", "gather")] * 2


def augmentation(user_code):
    return [
        T.RandSpatialCropSamplesd(KEYS, 8, 2),
        T.RandGaussianNoised("image", 1.0),
        T.OneOf([T.RandFlipd(KEYS, 1.0, 0), T.Compose([T.RandRotate90d(KEYS, 1.0), *user_code[:1]])]),
        *user_code[1:],
        T.RandShiftIntensityd("image", 1.0, prob=1.0),
    ]


def fail_at(monkeypatch, where, failing_calls, error=None):
    """Make the gather, or a rule after it has drawn, raise in some of its calls."""
    numbers = itertools.count()

    def failing(function):
        def call(*args):
            result = function(*args)
            if next(numbers) in failing_calls:
                raise error or ZeroDivisionError("a fault")
            return result

        return call

    if where == "gather":
        real = gather.gather
        spoiled = failing(real)
        monkeypatch.setattr(gather, "gather", lambda name, *args: (real if name != "cpp" else spoiled)(name, *args))
    else:
        monkeypatch.setitem(RULES, where, RULES[where]._replace(apply=failing(RULES[where].apply)))


@pytest.mark.parametrize("has_user_code", [False, True])
@pytest.mark.parametrize("failing_calls", [range(999), [0], [1], [2], [4]], ids=str)
@pytest.mark.parametrize("where", ["gather", T.RandGaussianNoised])
def test_an_error_in_fastcore_gives_way_to_monai(monkeypatch, where, failing_calls, has_user_code):
    def program():
        seen = []
        user_code = [lambda item: seen.append(1) or item, T.Lambdad("image", lambda x: seen.append(2) or x * 2)]
        steps = [T.SpatialPadd(KEYS, 12), *augmentation(user_code * has_user_code)]
        dataset = D.CacheDataset(cases(), steps, progress=False)
        fail_at(monkeypatch, where, failing_calls)
        results = one_batch(D, dataset), dataset[0], one_batch(D, dataset), seen
        monkeypatch.undo()
        return results

    assert "MONAI's code ran, as fastcore's version raised ZeroDivisionError: a fault" in str(same_as_stock(program))


@pytest.mark.parametrize("where", ["gather", T.RandGaussianNoised])
def test_a_backend_error_is_raised(monkeypatch, where):
    fail_at(monkeypatch, where, [0], BackendError("forced"))
    with pytest.raises(BackendError, match="forced"):
        patched(lambda: T.Compose(augmentation([]))(cases(1)[0]))


def test_generators_of_other_kinds_are_rewound_too(monkeypatch):
    def program():
        compose = T.Compose([T.OneOf([T.Flip(0), T.Flip(1)]), T.RandShiftIntensity(1.0, prob=1.0), T.RandFlip(0.5)])
        generators = np.random.default_rng(0), np.random, np.random.RandomState(np.random.PCG64(0))
        for transform, generator in zip(compose.transforms, generators, strict=True):
            transform.R = generator
        fail_at(monkeypatch, "gather", range(99))
        return [compose(torch.rand(1, 4, 4)) for _ in range(6)]

    assert "fastcore's version raised" in str(same_as_stock(program))


def test_an_inversion_gives_way_unless_it_calls_the_users_code(monkeypatch):
    def program():
        preprocess = T.Compose([T.Lambdad("image", torch.sin), dict, T.Flipd("image", 0)])
        item = preprocess(cases(1)[0])
        fail_at(monkeypatch, T.Invertd, [0])
        return T.Compose([T.Invertd("label", preprocess, "image")])(item)

    assert "fastcore's version raised" in str(same_as_stock(program))
    preprocess = T.Compose([T.Lambdad("image", torch.sin, inv_func=torch.asin)])
    assert planning.plan_steps([T.Invertd("image", preprocess)])[0].runs_user_code


def test_a_mistake_in_the_program_raises_monais_error():
    def program():
        with pytest.raises(RuntimeError) as raised:
            T.Compose([T.Flipd(KEYS), T.RandCropByPosNegLabeld(KEYS, "label", 99)])(cases(1)[0])
        return str(raised.value).partition(" at 0x")[0], repr(raised.value.__cause__)

    assert same_as_stock(program).fallbacks == {}


def test_options_that_a_rule_cannot_read_leave_the_transform_to_monai(monkeypatch):
    monkeypatch.setitem(RULES, T.Flip, RULES[T.Flip]._replace(unsupported_options=lambda transform: 1 / 0))
    compose, image = fastcore.transforms.Compose([T.Flip(0)]), torch.rand(1, 3, 3)
    assert torch.equal(compose(image), image.flip(1))
    assert compose.explain()[0].reason.startswith("its rule cannot read its options (ZeroDivisionError")


@pytest.mark.filterwarnings("ignore")
def test_every_rule_draws_the_same_again_and_passes_its_check():
    patch.install(check=99)
    for name, case in CASES.items():
        transforms, item = case.transforms(case.ranks[0]), case.input(case.ranks[0], 0)
        compose = T.Compose(transforms).set_random_state(0)
        if any(isinstance(transform, T.Randomizable) for transform in transforms):
            compose(copy.deepcopy(item))
            draws = Draws(step.transform for step in planning.flattened(planning.plan_steps(transforms)))
            state = draws.visible_state()
            compose(copy.deepcopy(item))
            draws.restore()
            assert draws.visible_state() == state, name
    assert patch.report().beyond_rounding == [], patch.report()


def test_a_check_does_not_change_a_warp_that_precedes_a_test_for_zero():
    def program():
        image = torch.zeros(1, 45, 50, 33)
        image[:, 5:40, 5:45, 4:28] = torch.rand(35, 40, 24) + 1
        warp = T.RandAffined("image", prob=1.0, rotate_range=(0, 0, 0.3))
        compose = T.Compose([warp, T.NormalizeIntensityd("image", nonzero=True)]).set_random_state(1)
        return compose({"image": image}), compose(compose({"image": image}, end=1), start=1)

    same_as_stock(program, check=True)


def test_a_check_finds_a_parameter_that_the_users_code_would_misread(monkeypatch):
    rule = RULES[T.RandRotate]

    def forgetful(transform, *args):
        rule.apply(transform, *args)
        transform.x = 0.0

    monkeypatch.setitem(RULES, T.RandRotate, rule._replace(apply=forgetful))
    steps = [T.RandRotate(1.0, prob=1.0), torch.sin]
    report = patched(lambda: one_batch(D, D.Dataset([torch.rand(1, 8, 8)] * 2, steps)), check=1)[1]
    assert report.beyond_rounding == ["DataLoader(RandRotate, sin)"]
    assert "RandRotate.x differs" in str(report)


def test_a_check_finds_a_fault_in_a_batch_that_has_user_code(monkeypatch):
    stack = collate.Batch._stack
    monkeypatch.setattr(collate.Batch, "_stack", lambda *args: stack(*args).flip(0))
    report = patched(lambda: one_batch(D, D.Dataset(list(torch.rand(2, 1, 8, 8)), [torch.sin, T.Flip()])), check=1)[1]
    assert report.beyond_rounding == ["DataLoader(sin, Flip)"]


def test_the_shape_of_an_affine_matters_to_a_check_only_for_an_image():
    for shape in ((2, 3), (2, 3, 1, 1), (1, 4, 4)):
        found, expected = (D.MetaTensor(torch.ones(shape), torch.eye(size)) for size in (3, 4))
        assert compare(found, expected).is_beyond_rounding == (shape == (1, 4, 4))
    labels = D.list_data_collate([case["label"] > 0 for case in cases(2)])
    report = patched(lambda: MeanIoU()(D.MetaTensor(torch.rand(labels.shape) > 0.5), labels), check=True)[1]
    assert (list(report.differences), report.beyond_rounding) == (["MeanIoU"], [])


def double(key):
    def write(item):
        item[key] *= 2
        return item

    return write


@pytest.mark.parametrize(
    ("steps", "is_warned_of"),
    [
        ([double("image")], True),
        ([T.RandFlipd(KEYS, 0.0), T.CenterSpatialCropd(KEYS, 6), dict, double("image")], True),
        ([T.Lambdad("label", torch.sin), double("image")], True),
        ([T.RandFlipd("image", 0.5), T.NormalizeIntensityd("image", nonzero=True)], True),
        ([lambda item: item | {"mask": torch.zeros(1, 8, 8, 8)}, double("mask")], False),
        ([lambda item: item.update(image=item["image"] + 1) or item, double("image")], False),
        ([T.RandFlipd("image", 1.0), double("image")], False),
        ([T.ScaleIntensityd("image"), double("image")], False),
        ([double("label")], False),
        ([T.NormalizeIntensityd("label", nonzero=True)], False),
        ([T.ShiftIntensityd("image", 1), T.NormalizeIntensityd("image", nonzero=True)], False),
    ],
)
def test_only_a_write_into_a_crop_is_warned_of(steps, is_warned_of):
    def program():
        return T.Compose([T.RandSpatialCropSamplesd("image", 8, 2), *steps])(cases(1)[0])

    report = patched(program)[1] if is_warned_of else same_as_stock(program)
    assert ["writes in place" in text for text in report.warnings] == [True] * is_warned_of


def test_switching_off_postprocessing_leaves_fastcores_own_compose_alone():
    steps, image = [T.Flip(0), T.AsDiscrete(threshold=0.5)], torch.rand(1, 4, 4)
    patch.install(disable=["postprocessing"])
    T.Compose(steps)(image)
    assert all(step.fused for step in fastcore.transforms.Compose(steps).explain())
    reasons = {"Compose(Flip, AsDiscrete)": ["AsDiscrete is not fused, as postprocessing is switched off"]}
    assert patch.report().fallbacks == reasons


@pytest.mark.parametrize(
    ("upstream", "unfused"),
    [
        (RULES[T.Flipd].upstream, ["Flipd"]),
        (planning.COMPOSES[T.OneOf], ["OneOf"]),
        (planning.COMPOSES[T.Compose], ["Flipd", "OneOf"]),
        (batches.Reader(D.Dataset([])).upstream, ["Flipd", "OneOf", "Rotate90d"]),
        (batches._NESTING, ["Flipd", "OneOf", "Rotate90d"]),
    ],
)
def test_code_that_was_not_compared_runs_as_it_is(monkeypatch, upstream, unfused):
    def loader(package):
        return package.DataLoader(Subset(D.Dataset(cases(), [T.Flipd(KEYS), T.OneOf(T.Rotate90d(KEYS))]), [0, 2]))

    monkeypatch.setattr(upstream, "reason", "its code is new")
    assert [step.name for step in loader(fastcore.data).explain() if step.reason == "its code is new"] == unfused
    assert "its code is new" in str(same_as_stock(lambda: list(loader(D))))


def test_a_collation_that_was_not_compared_runs_as_it_is(monkeypatch):
    monkeypatch.setattr(collate._COLLATION, "reason", "its code is new")
    monkeypatch.delattr(collate.Batch, "_collate")
    report = same_as_stock(lambda: one_batch(D, D.Dataset(cases(), T.Flipd(KEYS))))
    assert list(report.fallbacks.values()) == [["samples are not written straight into the batch, as its code is new"]]


@pytest.mark.parametrize("kind", [T.Compose, fastcore.transforms.Compose])
def test_an_unknown_keyword_goes_to_monai(kind):
    with pytest.raises(TypeError, match=r"Compose.__call__\(\) got an unexpected keyword argument 'extra'"):
        patched(lambda: kind([T.Flip(0)])(torch.ones(1, 4, 4), extra=1))


@pytest.mark.parametrize(
    ("transform", "item", "reason"),
    [
        (T.Flip(0), torch.ones(1, 4), "its input does not have a channel axis and two or three spatial axes"),
        (T.Flip(0), torch.ones(1, 4, 4, requires_grad=True), "its input requires gradients"),
        (T.RandFlipd("a", 0.0), {"a": [[[1.0]]]}, "'a' is a list, and not an array or a tensor"),
        (T.Flipd("a"), {"a": np.ones((1, 4, 4), np.complex64)}, "'a' has dtype complex64"),
        (T.Flipd(["a", "a"]), {"a": torch.ones(1, 4, 4)}, "its keys name 'a' twice"),
    ],
)
def test_explain_says_what_is_wrong_with_a_sample(transform, item, reason):
    compose = fastcore.transforms.Compose([transform])
    compose(item)
    assert compose.explain()[0].reason == reason
