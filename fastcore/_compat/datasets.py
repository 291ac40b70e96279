"""The stock data set and loader classes, bound at import.

Someone may rebind `monai.data.CacheDataset` or `monai.data.DataLoader` to fastcore's subclass. A later lookup of that
name would find the subclass where the original is meant, so fastcore takes the originals from here.
"""

from monai.data.dataloader import DataLoader as MonaiDataLoader
from monai.data.dataset import CacheDataset, Dataset, PersistentDataset
from monai.data.thread_buffer import ThreadDataLoader
from torch.utils.data.dataloader import DataLoader as TorchDataLoader
from torch.utils.data.dataset import ConcatDataset, IterableDataset, Subset
from torch.utils.data.dataset import Dataset as TorchDataset

__all__ = [
    "CacheDataset",
    "ConcatDataset",
    "Dataset",
    "IterableDataset",
    "MonaiDataLoader",
    "PersistentDataset",
    "Subset",
    "ThreadDataLoader",
    "TorchDataLoader",
    "TorchDataset",
]
