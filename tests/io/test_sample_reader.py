from dataclasses import replace

import numpy as np
import rasterio
from helpers import UTM, noise, save, save_tiff, stripes

from maskwright.data.reading import read_catalog
from maskwright.io.sample_reader import SampleReader
from maskwright.schema.catalog import DataOptions
from maskwright.schema.sample import Sources
from maskwright.schema.spec import Bands
from maskwright.schema.window import Window
from maskwright.support.cache import ArrayCache
from maskwright.training.store import PixelStore, whole_blocks


def scene(folder):
    """No data in the first four columns, where alone the mask has the value 9."""
    pixels = noise().clip(min=1)
    pixels[:, :4] = 0
    mask = stripes()
    mask[:, :4] = 9
    save_tiff(folder / "images" / "a.tif", pixels, nodata=0, **UTM)
    save(folder / "masks" / "a.png", mask)
    return read_catalog(folder, DataOptions())


def test_where_the_image_has_no_data_there_is_no_label_whatever_the_mask_holds(tmp_path):
    catalog = scene(tmp_path)
    with SampleReader.of(catalog.samples[0], catalog.classes, catalog.bands) as reader:
        labels = reader.labels()
    assert (labels[:, :4] == -1).all()
    np.testing.assert_array_equal(labels[:, 4:], stripes()[:, 4:])
    np.testing.assert_array_equal(np.bincount(labels[labels >= 0]), catalog.samples[0].pixels)


def test_a_window_of_a_scene_is_a_sample_with_its_own_pixels_labels_and_place(tmp_path):
    catalog = scene(tmp_path)
    window = Window(5, 2, 10, 20)
    whole, part = catalog.samples[0], replace(catalog.samples[0], window=window)
    store = PixelStore(catalog, ArrayCache())
    for of_whole, of_part in zip(*map(store.read, whole_blocks([whole, part])), strict=True):
        np.testing.assert_array_equal(of_part, of_whole[window.slices])
    with SampleReader.of(part, catalog.classes, catalog.bands) as reader:
        assert reader.image.geo.transform == rasterio.Affine(2, 0, 500004, 0, -2, 4999990)


def test_several_files_are_the_bands_of_one_image(tmp_path):
    catalog = scene(tmp_path)
    first, second = noise()[..., 0].astype(np.int16), noise(1)[..., 0].astype(np.float32)
    first[3, 7] = -9999
    files = save_tiff(tmp_path / "1.tif", first, nodata=-9999), save_tiff(tmp_path / "2.tif", second)
    with SampleReader(Sources(files), catalog.classes, Bands(count=2, dtype="float", chosen=(0, 1))) as reader:
        pixels = reader.pixels()
    expected = np.dstack([first, second])
    expected[3, 7] = np.nan
    np.testing.assert_array_equal(pixels, expected)
