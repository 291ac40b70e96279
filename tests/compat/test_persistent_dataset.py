"""fastcore's PersistentDataset overrides and calls private methods of MONAI's."""

from monai.transforms import Lambda

from fastcore._compat.datasets import PersistentDataset


def test_a_read_is_cachecheck_which_calls_pre_transform_and_then_post_transform():
    calls = []

    def recording(name):
        def method(self, value):
            calls.append((name, value))
            return getattr(PersistentDataset, name)(self, value)

        return method

    names = ("_transform", "_cachecheck", "_pre_transform", "_post_transform")
    kind = type("Recording", (PersistentDataset,), {name: recording(name) for name in names})
    assert kind([5], [Lambda(lambda x: x + 1), lambda x: x * 2], None)[0] == 12
    assert calls == list(zip(names, (0, 5, 5, 6), strict=True))
