"""Pixels and voxels, in and out. No torch."""
