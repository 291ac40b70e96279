"""nnU-Net's training batches on one core, and its loss. Run it with the Python of `make test-nnunet`."""

import functools
import tempfile
from contextlib import nullcontext
from pathlib import Path

import torch

from benchmarks.measure import patched
from tests.nnunet.loaders import make_loader, save_cases, seeded_batches  # it skips this file without nnU-Net
from tests.nnunet.test_batches import assert_same
from tests.nnunet.test_losses import make_loss

TITLE = "nnU-Net's training"
CLASSES = 25
SAMPLES = 20  # in each round, from one seed, so that both contenders make the same ones
SEED = 0
# The patch, the scan, and the loader's options.
BATCHES = {
    "nnU-Net: 20 samples of 128^3, one thread": ((128, 128, 128), (220, 256, 256), {}),
    "nnU-Net: 20 samples of 32x256^2, dummy 2D, one thread": ((32, 256, 256), (60, 400, 400), {"is_dummy_2d": True}),
    "nnU-Net: 20 samples of 512^2, one thread": ((512, 512), (20, 512, 512), {}),
}
# The logits' shape, and whether there are regions and an ignore label.
LOSSES = {
    "nnU-Net: Dice+CE 2x25x96^3": ((2, CLASSES, 96, 96, 96), False, False),
    "nnU-Net: Dice+CE 2x4x96^3, ignore label": ((2, 4, 96, 96, 96), False, True),
    "nnU-Net: Dice+BCE 2x3x128^3": ((2, 3, 128, 128, 128), True, False),
}
CASES = BATCHES | LOSSES
CONTENDERS = ["fastcore", "nnU-Net"]
DEVICES = ["cpu"]
TURNS = 3

scratch = functools.cache(tempfile.TemporaryDirectory)


def shrunk(shape, factor):
    return tuple(max(length // factor, 8) for length in shape)


@functools.lru_cache(maxsize=1)
def prepared(case, factor):
    """The call to time. It has run once, since stock's blur first times itself."""
    if case in BATCHES:
        size, shape, options = BATCHES[case]
        size, folder = shrunk(size, factor), Path(tempfile.mkdtemp(dir=scratch().name))
        dataset = save_cases(folder, [shrunk(shape, factor)], size, classes=CLASSES, grain=12 / factor)
        loader = make_loader(dataset, size, CLASSES, **options)

        def run():
            return seeded_batches(loader, SAMPLES // loader.batch_size, SEED)
    else:
        shape, has_regions, ignores = LOSSES[case]
        logits = torch.randn(*shape[:2], *shrunk(shape[2:], factor), requires_grad=True)
        indices = torch.randint(shape[1] + ignores, logits[:, :1].shape, dtype=torch.int16)
        loss, target = make_loss(has_regions, ignores), torch.rand(logits.shape) < 0.3 if has_regions else indices

        def run():
            return torch.autograd.grad(loss(logits, target), logits)

    expected = run()
    with patched():
        found = run()
    assert_same(found, expected) if case in BATCHES else torch.testing.assert_close(found, expected)
    return run


def test_nnunet_training(race, entry, request):
    case, _, contender = entry
    run = prepared(case, 8 if request.config.getoption("--tiny") else 1)
    with patched() if contender == "fastcore" else nullcontext():
        race(run, rounds=1 if case in BATCHES else 3)
