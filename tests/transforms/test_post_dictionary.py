import doctest
import inspect
import pickle

import monai.transforms
import pytest
import torch

import fastcore.transforms
from fastcore.transforms import _components, _discrete, _post_dictionary
from tests.transforms.post_cases import assert_same, with_metadata

pytest.importorskip("skimage", reason="MONAI's transforms need it")

OPTIONS = {
    "Activations": {"sigmoid": [True, False], "softmax": [False, True], "dim": 1},
    "AsDiscrete": {"to_onehot": [3, None], "threshold": [None, 2], "dtype": torch.uint8},
    "KeepLargestConnectedComponent": {"applied_labels": [1], "connectivity": 1, "num_components": 2},
    "RemoveSmallObjects": {"min_size": 6, "independent_channels": False, "by_measure": True},
    "FillHoles": {"applied_labels": 2, "connectivity": 1},
}


@pytest.mark.filterwarnings("ignore::FutureWarning")  # scikit-image's, on a renamed argument
@pytest.mark.parametrize("name", OPTIONS)
def test_the_dictionary_form_is_monais_around_our_transform(name):
    labels = torch.randint(3, (1, 20, 20)).float()
    ours, theirs = (
        getattr(package, name + "d")(["pred", "label"], allow_missing_keys=True, **OPTIONS[name])
        for package in (fastcore.transforms, monai.transforms)
    )
    assert type(ours.converter) is getattr(fastcore.transforms, name)
    assert vars(ours.converter) == vars(theirs.converter)
    for keys in (["pred", "label", "other"], ["label"]):
        found, expected = (
            transform({key: with_metadata(labels.clone()) for key in keys})
            for transform in (pickle.loads(pickle.dumps(ours)), theirs)
        )
        assert list(found) == keys
        for key in keys:
            assert_same(found[key], expected[key])


@pytest.mark.parametrize("name", [name + suffix for name in OPTIONS for suffix in ("", "d", "D", "Dict")])
def test_the_signatures_are_monais(name):
    ours, theirs = getattr(fastcore.transforms, name), getattr(monai.transforms, name)
    assert ours is not theirs
    for method in ("__init__", "__call__"):
        found, expected = (inspect.signature(getattr(kind, method)).parameters.values() for kind in (ours, theirs))
        assert [(p.name, p.kind, p.default) for p in found] == [(p.name, p.kind, p.default) for p in expected]


@pytest.mark.parametrize("module", [_components, _discrete, _post_dictionary])
def test_the_examples_run(module):
    failed, attempted = doctest.testmod(module)
    assert attempted
    assert not failed
