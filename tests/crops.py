"""Crops of a folder, without a run."""

from functools import reduce

import torch

from maskwright.data.reading import read_catalog
from maskwright.planning.profile import model_config_of
from maskwright.schema.catalog import DataOptions
from maskwright.schema.plan import ModelSpec, Stage
from maskwright.support.cache import ArrayCache
from maskwright.training.batch import Batch
from maskwright.training.sampler import CropSampler
from maskwright.training.store import PixelStore, as_trained
from maskwright.training.stream import pixel_sources

BATCH = 2


def opened(folder, volume=None, custom=None):
    catalog = as_trained(read_catalog(folder, DataOptions(objects=False)), volume)
    return catalog, PixelStore(catalog, ArrayCache(), custom)


def sampler_of(
    folder, augment, shape=(32, 32), *, volume=None, custom=None, device="cpu", change=lambda source: source
):
    catalog, store = opened(folder, volume, custom)
    config = model_config_of(catalog, ModelSpec(head=volume and "3d", detail=(8,), volume=volume))
    stage = Stage(name="s", kind="detail", steps=1, batch=BATCH, rate=1, crop=shape[0], patch=volume and shape)
    sources = list(map(change, pixel_sources(catalog.samples, store)))
    return CropSampler(sources, store, config, augment, stage, (0,), torch.device(device))


def all_crops(sampler, number, start=0, **options):
    """As one batch."""
    return reduce(Batch.joined, sampler.batches(range(start // BATCH, number // BATCH), **options))


def noisy(image, mask, rng):
    """An augment function that a worker can import."""
    return image // 2 + rng.integers(100, size=image.shape, dtype=image.dtype), mask
