import os
from itertools import islice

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
from maskwright.training.feature_cache import View, diverse_first, label_points, thin, views_in_order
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


@pytest.mark.parametrize("pose", range(8))
def test_a_view_can_be_undone(pose):
    np.testing.assert_array_equal(View(None, pose).undo(View(None, pose).apply(noise(size=(3, 5)))), noise(size=(3, 5)))


def test_empty_images_take_turns_with_the_others(tmp_path):
    for index in range(20):
        save(tmp_path / "images" / f"{index}.png", noise(index))
        save(tmp_path / "masks" / f"{index}.png", stripes((0, 0, 0, index % 2)))
    first = diverse_first(opened(tmp_path)[0].samples)[:8]
    assert 3 <= sum(not sample.pixels[1] for sample in first) <= 5


def test_views_start_with_rare_classes_and_a_longer_list_extends_a_shorter(tmp_path):
    save(blob_set(tmp_path, 6) / "masks" / "s0n4.png", stripes((0, 1, 2, 9), (40, 48)))
    catalog, store = opened(tmp_path)
    assert diverse_first(catalog.samples)[0].name == "images/s0n4.png"
    few, every = (list(islice(views_in_order(catalog.samples, store, 30, Augment()), number)) for number in (5, 1000))
    assert few == every[:5]
    assert len(every) == 6 * 4 * 2


def test_label_points_lie_under_their_cells():
    labels = np.kron(np.arange(8 * 12).reshape(8, 12), np.ones((7, 7))).astype(np.int16)
    points = torch.tensor(label_points(labels, (2, 3)))
    for point in range(4):
        spread = torch.pixel_shuffle(points[:, point].T.reshape(16, 2, 3), 4)[0]
        np.testing.assert_array_equal(spread, labels[::7, ::7])


def test_a_thinned_pool_keeps_rare_tokens_and_the_class_balance():
    points = np.zeros((20_000, 4, 16), np.int16)
    points[:50], points[50:100] = 1, -1
    ((kept, weight),) = thin([points], 2, 2000)
    assert kept[:50].tolist() == list(range(50))
    assert kept[50] >= 100
    assert len(kept) == pytest.approx(2000, rel=0.1)
    assert weight.sum() == pytest.approx(19_950, rel=0.1)


def test_a_batch_is_split_in_every_field_that_it_has():
    rows = torch.arange(5)
    first, second = Batch(labels=rows, pixels=rows + 10, teacher=rows + 20).split(2)
    assert len(first) == 3
    assert second.labels.tolist() == [3, 4]
    assert second.pixels.tolist() == [13, 14]
    assert second.teacher.tolist() == [23, 24]
    assert second.context is None
