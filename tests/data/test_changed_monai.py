"""Where MONAI's data sets are not the code that fastcore was compared with, MONAI's code runs."""

import pickle

import monai.data
import pytest
import torch
from monai import transforms as T

import fastcore.data
from fastcore._targets.monai.datasets import memory_cache, readers
from tests.data.samples import KEYS, Copy, assert_same, cases
from tests.patch.comparing import patched

REASON = "its code is not known"


def steps():
    return T.Compose([Copy(), T.Flipd(KEYS, 0), T.RandSpatialCropd(KEYS, 4)]).set_random_state(0)


@pytest.fixture
def change(monkeypatch):
    """Gives a class's method a keyword and another result, as a later release might."""

    def change(kind, method):
        real = getattr(kind, method)
        monkeypatch.setattr(kind, method, lambda self, one, new=None: real(self, one) | {method: torch.ones(1)})
        for upstream in (*readers._KINDS.values(), memory_cache.FILL.upstream):
            monkeypatch.setattr(upstream, "reason", REASON)

    return change


@pytest.mark.parametrize("is_drop_in", [True, False])
@pytest.mark.parametrize(
    ("name", "method"),
    [("CacheDataset", method) for method in ("_transform", "_load_cache_item")]
    + [("PersistentDataset", method) for method in ("_transform", "_pre_transform", "_post_transform")],
)
def test_the_new_code_runs_and_explain_says_so(change, calls, tmp_path, name, method, is_drop_in):
    def loader(loaders, datasets):
        options = {"progress": False} if name == "CacheDataset" else {"cache_dir": tmp_path / loaders.__name__}
        torch.manual_seed(0)
        return loaders.DataLoader(getattr(datasets, name)(cases(), steps(), **options), batch_size=2)

    change(getattr(monai.data, name), method)
    batches = list(ours := loader(fastcore.data, fastcore.data if is_drop_in else monai.data))
    assert (method in batches[0], calls) == (True, [])
    assert_same(batches, list(loader(monai.data, monai.data)))
    assert [(step.fused, step.reason) for step in ours.explain()][-1] == (False, REASON)
    assert not any(step.fused for step in ours.explain())


def test_a_pickled_cache_is_read_by_the_new_code(change):
    stored = pickle.dumps(fastcore.data.CacheDataset(cases(), steps(), progress=False))
    change(monai.data.CacheDataset, "_transform")
    assert_same(pickle.loads(stored)[1], monai.data.CacheDataset(cases(), steps(), progress=False)[1])


def test_samples_still_arrive_on_the_device(change):
    change(monai.data.CacheDataset, "_transform")
    assert fastcore.data.CacheDataset(cases(), steps(), progress=False, device="meta")[0]["image"].is_meta


def test_the_patch_leaves_the_cache_alone_and_says_so(monkeypatch):
    for target in (memory_cache.FILL, memory_cache.READ):
        monkeypatch.setattr(target.upstream, "reason", REASON)
    dataset, report = patched(lambda: monai.data.CacheDataset(cases(), steps(), progress=False))
    assert (report.fallbacks["CacheDataset"], type(dataset._cache[0]["label"])) == ([REASON], monai.data.MetaTensor)
