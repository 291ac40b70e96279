"""A pickled cache that has served label crops names this class."""

from fastcore._lazy.voxel_index import VoxelIndex as Voxels

__all__ = ["Voxels"]
