"""Patches of CTs that are read and preprocessed in each epoch."""

from cts import augmentation, preprocessing, train
from journal import Journal
from monai.data import DataLoader, Dataset
from monai.transforms import Compose
from monai.utils import set_determinism

journal = Journal()
set_determinism(0)
dataset = Dataset(journal.pairs("ct")[:4], Compose(preprocessing() + augmentation()))
train(journal, DataLoader(dataset, batch_size=2, shuffle=True))
