"""Pickles of a loader that has a `DistributedSampler` name this module and its class."""


class Counted(int):
    """A sampler's `epoch` while the loader advances it.

    `set_epoch` stores a plain int, even for the same number, which tells the loader that the user has taken over.
    """
