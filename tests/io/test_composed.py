"""A file for each band."""

from itertools import permutations

import numpy as np
import pytest
import rasterio
from helpers import UTM, noise, save, save_tiff, write

from maskwright import MaskwrightError
from maskwright.io.images import Cropped, from_side_files, open_image, read_image
from maskwright.schema.window import Window, blocks


def band(seed=0, size=(36, 48), dtype=np.uint16):
    return noise(seed, size, 1)[..., 0].astype(dtype) // 2 + 1


def placed(metres, east=0, north=0, crs=UTM["crs"]):
    return {"crs": crs, "transform": rasterio.Affine(metres, 0, 500000 + east, 0, -metres, 5000000 + north)}


def enlarged(array, factor):
    return array.repeat(factor, 0).repeat(factor, 1)


def test_each_file_names_its_bands(tmp_path):
    files = save(tmp_path / "rgb.png", noise(size=(36, 48))), save(tmp_path / "nir.png", band(dtype=np.uint8))
    assert open_image(files, ["rgb", "nir"]).band_names == ("rgb_1", "rgb_2", "rgb_3", "nir")
    assert open_image(files).band_names == ()


@pytest.mark.parametrize(
    ("types", "common"), [(["uint8", "uint16"], "uint16"), (["int16", "uint16", "float32"], "float32")]
)
def test_types_meet_in_one_whatever_their_order(tmp_path, types, common):
    files = [save_tiff(tmp_path / f"{dtype}.tif", band(dtype=dtype)) for dtype in types]
    for order in permutations(files):
        pixels = open_image(order).read()
        assert pixels.dtype == common
        np.testing.assert_array_equal(pixels, np.dstack([band()] * len(types)))


@pytest.mark.parametrize("on_map", [True, False])
def test_coarser_bands_are_brought_to_the_finest_in_any_window(tmp_path, on_map):
    bands = {factor: band(factor, (36 // factor, 48 // factor)) for factor in (6, 1, 2)}
    files = [
        save_tiff(tmp_path / f"{factor}.tif", values, **(placed(10 * factor) if on_map else {}))
        for factor, values in bands.items()
    ]
    expected = np.dstack([enlarged(values, factor) for factor, values in bands.items()])
    with open_image(files) as image:
        assert (image.geo and image.geo.transform) == (placed(10)["transform"] if on_map else None)
        for window in (image.whole, *blocks(36, 48, 7)):
            np.testing.assert_array_equal(image.read(window), expected[window.slices])


def test_a_coarse_band_that_starts_earlier_is_placed_by_the_map(tmp_path):
    coarse = band(1, (7, 9))
    files = (
        save_tiff(tmp_path / "fine.tif", band(), **placed(10)),
        save_tiff(tmp_path / "coarse.tif", coarse, **placed(60, east=-20, north=40)),
    )
    np.testing.assert_array_equal(open_image(files).read()[..., 1], enlarged(coarse, 6)[4:40, 2:50])


@pytest.mark.parametrize(
    ("size", "place", "cause"),
    [
        ((36, 48), placed(10, east=480), "48 pixels from first.tif"),
        ((18, 24), placed(10), "24 pixels from first.tif"),
        ((36, 48), placed(10, crs="EPSG:32634"), "EPSG:32634"),
        ((18, 48), {}, "18x48"),
        ((35, 48), {}, "35x48"),
    ],
)
def test_a_band_of_other_ground_is_refused_by_name(tmp_path, size, place, cause):
    first = save_tiff(tmp_path / "first.tif", band(), **placed(10))
    with pytest.raises(MaskwrightError, match=rf"odd\.tif: .*{cause}"):
        open_image([first, save_tiff(tmp_path / "odd.tif", band(size=size), **place)])


@pytest.mark.parametrize(("dtype", "gap", "nodata"), [("uint16", 0, 0), ("int16", -9, -9), ("float32", np.nan, None)])
def test_a_gap_counts_only_if_its_band_is_chosen(tmp_path, dtype, gap, nodata):
    coarse = band(size=(18, 24), dtype=dtype)
    coarse[2, 3] = gap
    files = save_tiff(tmp_path / "1.tif", band()), save_tiff(tmp_path / "2.tif", coarse, nodata=nodata)
    image = Cropped(open_image(files), Window(1, 1, 20, 20))
    assert read_image(image, positions=[0])[1] is None
    for positions in ([1], None):
        assert np.argwhere(read_image(image, positions=positions)[1]).tolist() == [[3, 5], [3, 6], [4, 5], [4, 6]]


def test_a_side_file_of_any_band_changes_the_hash(tmp_path):
    files = save_tiff(tmp_path / "1.tif", band()), save_tiff(tmp_path / "2.tif", band(1))
    before = from_side_files(open_image(files))
    nodata = '<PAMDataset><PAMRasterBand band="1"><NoDataValue>7</NoDataValue></PAMRasterBand></PAMDataset>'
    write(tmp_path / "2.tif.aux.xml", nodata)
    assert from_side_files(open_image(files)) != before
