import os

import numpy as np
import pytest
import torch
from helpers import blob_set, noise, save, stripes

from maskwright import MaskwrightError
from maskwright.data.reading import read_catalog
from maskwright.models.families import PRESETS
from maskwright.planning.profile import model_config_of
from maskwright.schema.catalog import DataOptions
from maskwright.schema.plan import Augment
from maskwright.support.cache import ArrayCache, cache_key
from maskwright.training.loader import CropFeed, load
from maskwright.training.sampler import Batch, CropSampler, Source, pixel_sources
from maskwright.training.store import PixelStore, whole_blocks


def opened(folder):
    catalog = read_catalog(folder, DataOptions())
    return catalog, PixelStore(catalog, ArrayCache())


def crops_of(folder, augment, size=32, **maps):
    catalog, store = opened(folder)
    sources = [Source(source.region, source.counts, **maps) for source in pixel_sources(catalog.samples)]
    return CropSampler(sources, store, model_config_of(catalog, PRESETS["tiny"]), augment, (size, size), (0,))


@pytest.mark.parametrize("field", ["context", "teacher"])
def test_pixels_labels_and_maps_move_together_and_no_class_is_invented(tmp_path, field):
    mask = np.kron(noise(size=(4, 5))[..., 0] > 127, np.ones((16, 16))).astype(np.uint8)
    save(tmp_path / "images" / "a.png", mask * 255)
    save(tmp_path / "masks" / "a.png", mask * 4)
    crops = crops_of(
        tmp_path, Augment(turn=True, warp=0.7, zoom=0.4, light=0), **{field: mask[::4, ::4, None].astype(np.float16)}
    )
    seen = set()
    for position in range(40):
        crop = crops.crop(position)
        pixels, labels, class_map = crop.pixels, crop.labels, getattr(crop, field)
        seen |= set(np.unique(labels).tolist())
        assert ((pixels[..., 0] > 127) == labels)[labels >= 0].mean() > 0.99
        assert ((class_map[..., 0] > 0.5).repeat(2, 0).repeat(2, 1) == labels)[labels >= 0].mean() > 0.88
    assert seen == {-1, 0, 1}


def test_padding_has_no_label(tmp_path):
    crops = crops_of(blob_set(tmp_path, 1, size=(7, 5), values=(0, 1)), Augment(warp=0))
    assert all((crops.crop(position).labels >= 0).sum() == 35 for position in range(5))


def test_crops_depend_on_their_position_alone(tmp_path):
    crops = crops_of(blob_set(tmp_path), Augment())

    def batches(share, workers):
        return torch.stack(
            [batch.pixels for batch in load(CropFeed(crops, 2, share), range(4), workers, torch.device("cpu"))]
        )

    alone = batches([0, 1], 0)
    assert len(alone.flatten(0, 1).unique(dim=0)) == 8
    assert torch.equal(alone, batches([0, 1], 2))
    assert torch.equal(alone[:, 1:], batches([1], 0))


def test_rare_classes_are_aimed_at(tmp_path):
    mask = np.zeros((300, 300), np.uint8)
    mask[200:203, 40:43] = 1
    save(tmp_path / "images" / "a.png", noise(size=mask.shape))
    save(tmp_path / "masks" / "a.png", mask)
    hits = [
        sum((crops.crop(n).labels == 1).any() for n in range(100))
        for crops in (crops_of(tmp_path, Augment(rare=r)) for r in (0, 1))
    ]
    assert hits[0] < 10 < 35 < hits[1]


def test_a_changed_file_is_never_served_stale(tmp_path):
    catalog, store = opened(blob_set(tmp_path, 1))
    store.read(whole_blocks(catalog.samples)[0])
    path = catalog.samples[0].sources.label.path
    stamp = path.stat()
    save(path, stripes(size=(40, 48)))
    os.utime(path, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    catalog, store = opened(tmp_path)
    np.testing.assert_array_equal(store.read(whole_blocks(catalog.samples)[0])[1], stripes(size=(40, 48)))


def test_a_file_that_changes_during_a_run_is_refused(tmp_path):
    catalog, store = opened(blob_set(tmp_path, 1, seed=77))
    save(catalog.samples[0].image, noise(size=(40, 48)))
    with pytest.raises(MaskwrightError, match="changed during the run"):
        store.read(whole_blocks(catalog.samples)[0])


def test_the_cache_stays_under_its_limit_and_survives_damage(tmp_path, monkeypatch):
    monkeypatch.setenv("MASKWRIGHT_CACHE", str(tmp_path))
    monkeypatch.setenv("MASKWRIGHT_CACHE_GB", "0.0001")
    cache = ArrayCache()
    for number in range(40):
        cache.put(cache_key(number), np.full(10_000, number, np.uint8))
        assert sum(path.stat().st_size for path in cache.folder.iterdir()) <= 100_000
    assert cache.get(cache_key(0)) is None
    assert cache.get(cache_key(39))[0] == 39
    os.truncate(cache.folder / f"{cache_key(39)}.npy", 500)
    assert cache.get(cache_key(39)) is None


def test_a_batch_is_split_in_every_field_that_it_has():
    rows = torch.arange(5)
    first, second = Batch(labels=rows, pixels=rows + 10, teacher=rows + 20).split(2)
    assert len(first) == 3
    assert second.labels.tolist() == [3, 4]
    assert second.pixels.tolist() == [13, 14]
    assert second.teacher.tolist() == [23, 24]
    assert second.context is None
