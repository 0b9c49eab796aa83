import os
from dataclasses import replace

import numpy as np
import pytest
import torch
from crops import all_crops, opened, sampler_of
from helpers import blob_set, noise, save, save_tiff, stripes
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from maskwright import MaskwrightError
from maskwright.schema.plan import Augment
from maskwright.support.cache import ArrayCache, cache_key
from maskwright.training.batch import Batch
from maskwright.training.pixel_pool import strides_of
from maskwright.training.resampling import Grid, Layout
from maskwright.training.store import whole_blocks


@given(st.integers(0, 1 << 30), st.sampled_from([2, 3]))
def test_crops_are_what_scipy_interpolates(seed, axes):
    rng = np.random.default_rng(seed)
    sources = [rng.random((2, *rng.integers(1, 9, axes)), np.float32) for _ in range(4)]
    extent, size = np.array([source.shape[1:] for source in sources]), rng.integers(1, 7, axes)
    linear, origin = rng.normal(size=(4, axes, axes)), rng.normal(2, 4, (4, axes))
    start, is_linear = extent.prod(1).cumsum() - extent.prod(1), rng.random(4) < 0.6
    grid = Grid(linear, origin, Layout(extent, start, strides_of(extent)), size.tolist(), torch.device("cpu"))
    (crops,) = grid.interpolated([torch.tensor(np.hstack([source.reshape(2, -1) for source in sources]))], is_linear)
    for row, source in enumerate(sources):
        points = (linear[row] @ (np.indices(size).reshape(axes, -1) + 0.5)).T + origin[row]
        expected = ndimage.map_coordinates(source[1], points.T - 0.5, order=int(is_linear[row]), mode="reflect")
        np.testing.assert_allclose(crops[1, row].flatten(), expected, atol=1e-4)
        assert grid.outside()[row].flatten().tolist() == ((points < 0) | (points > extent[row])).any(1).tolist()


@pytest.mark.parametrize("pool", [1 << 30, 20_000], ids=["whole", "in boxes"])
@pytest.mark.parametrize("field", ["context", "teacher"])
def test_pixels_labels_and_maps_move_together_and_no_class_is_invented(tmp_path, monkeypatch, field, pool):
    monkeypatch.setattr("maskwright.training.stream.POOL_BYTES", pool)
    mask = np.kron(noise(size=(6, 7))[..., 0] > 127, np.ones((16, 16))).astype(np.uint8)
    save(tmp_path / "images" / "a.png", mask * 255)
    save(tmp_path / "masks" / "a.png", mask * 4)
    class_map = torch.tensor(mask[::4, ::4, None] * 200, dtype=torch.half if field == "context" else torch.uint8)
    augment = Augment(turn=True, warp=0.7, zoom=0.4, light=0)
    crops = all_crops(sampler_of(tmp_path, augment, change=lambda source: replace(source, **{field: class_map})), 40)
    for pixels, labels, cut in zip(crops.pixels, crops.labels, getattr(crops, field), strict=True):
        assert ((pixels[0] > 127) == labels)[labels >= 0].float().mean() > 0.98
        doubled = (cut[0] > 100).repeat_interleave(2, 0).repeat_interleave(2, 1)
        assert (doubled == (pixels[0] > 127)).float().mean() > 0.88  # Also where the crop hangs over.
    assert crops.labels.unique().tolist() == [-1, 0, 1]


def test_padding_has_no_label(tmp_path):
    crops = all_crops(sampler_of(blob_set(tmp_path, 1, size=(7, 5), values=(0, 1)), Augment(warp=0)), 6)
    assert (crops.labels >= 0).sum((1, 2)).tolist() == [35] * 6


def test_a_crop_that_is_not_warped_is_a_part_of_its_image_in_any_orientation(tmp_path):
    numbers = np.arange(60 * 60, dtype=np.float32).reshape(60, 60)
    save_tiff(tmp_path / "images" / "a.tif", numbers)
    save(tmp_path / "masks" / "a.png", stripes(size=numbers.shape))
    crops = all_crops(sampler_of(tmp_path, Augment(turn=True, warp=0, light=0), (8, 8)), 200)
    inside = crops.pixels[(crops.labels >= 0).all(2).all(1), 0]
    steps = {(*crop.diff(dim=0).unique().tolist(), *crop.diff(dim=1).unique().tolist()) for crop in inside}
    assert steps == {pair for down in (60, -60) for across in (1, -1) for pair in ((down, across), (across, down))}


def test_pixels_without_data_stay_so_beside_images_of_bytes(tmp_path):
    for name, alpha in (("a", 255), ("b", stripes((0, 255)))):
        save(
            tmp_path / "images" / f"{name}.png",
            np.dstack([noise(len(str(alpha))), np.broadcast_to(alpha, (32, 32))]).astype(np.uint8),
        )
        save(tmp_path / "masks" / f"{name}.png", stripes((0, 1)).T.copy())
    crops = all_crops(sampler_of(tmp_path, Augment(warp=0)), 40)
    is_missing = crops.pixels.isnan().any(1)
    assert 0 < is_missing.any(2).any(1).sum() < 40
    assert (crops.labels[is_missing] == -1).all()
    assert set(crops.pixels.nan_to_num().unique().tolist()) <= set(range(256))


def test_rare_classes_are_aimed_at(tmp_path):
    mask = np.zeros((300, 300), np.uint8)
    mask[200:203, 40:43] = 1
    save(tmp_path / "images" / "a.png", noise(size=mask.shape))
    save(tmp_path / "masks" / "a.png", mask)
    hits = [
        (all_crops(sampler_of(tmp_path, Augment(rare=rare)), 100).labels == 1).any(2).any(1).sum() for rare in (0, 1)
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
    os.truncate(cache.path_of(cache_key(39)), 500)
    assert cache.get(cache_key(39)) is None


def test_the_cache_is_listed_only_when_it_is_full_whoever_filled_it(tmp_path, monkeypatch):
    monkeypatch.setenv("MASKWRIGHT_CACHE", str(tmp_path))
    listings, listed = [], ArrayCache._files_oldest_first
    monkeypatch.setattr(ArrayCache, "_files_oldest_first", lambda cache: listings.append(cache) or listed(cache))
    for number in range(20):
        ArrayCache().put(cache_key(number), np.zeros(10_000, np.uint8))
    assert len(listings) == 1, "Only while it has no tally."
    monkeypatch.setenv("MASKWRIGHT_CACHE_GB", "0.0001")
    ArrayCache().put(cache_key(20), np.zeros(10_000, np.uint8))
    assert sum(path.stat().st_size for path in ArrayCache().folder.iterdir()) <= 100_000


def test_a_batch_is_split_in_every_field_that_it_has():
    rows = torch.arange(5)
    first, second = Batch(labels=rows, pixels=rows + 10, teacher=rows + 20).split(2)
    assert len(first) == 3
    assert second.labels.tolist() == [3, 4]
    assert second.pixels.tolist() == [13, 14]
    assert second.teacher.tolist() == [23, 24]
    assert second.context is None
