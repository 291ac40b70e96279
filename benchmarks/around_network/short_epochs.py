"""Patches of cached CTs from two worker processes, which start anew for each epoch of two batches."""

from cts import augmentation, preprocessing, train
from journal import Journal
from monai.data import CacheDataset, DataLoader
from monai.transforms import Compose
from monai.utils import set_determinism

journal = Journal()
set_determinism(0)
dataset = CacheDataset(journal.pairs("ct")[:4], Compose(preprocessing() + augmentation()), progress=False)
train(journal, DataLoader(dataset, batch_size=2, shuffle=True, num_workers=2))
