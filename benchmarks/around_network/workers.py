"""Patches of cached CTs from two worker processes, in epochs of 20 batches."""

from cts import augmentation, preprocessing, train
from journal import Journal
from monai.data import CacheDataset, DataLoader
from monai.transforms import Compose
from monai.utils import set_determinism
from torch.utils.data import RandomSampler

journal = Journal()
set_determinism(0)
dataset = CacheDataset(journal.pairs("ct")[:2], Compose(preprocessing() + augmentation()), progress=False)
train(journal, DataLoader(dataset, batch_size=2, sampler=RandomSampler(dataset, num_samples=40), num_workers=2))
