"""Where images and masks have no data, and what is transparent."""

import struct
import zlib

import numpy as np
import pytest
import rasterio
import tifffile
from helpers import COLORS, UTM, noise, save, save_tiff, stripes, understood, values_of, with_masks, write
from PIL import Image

from maskwright import check
from maskwright.data.facts import ImageStatistics
from maskwright.io.images import read_image, read_pixels
from maskwright.io.masks import stored_codes
from maskwright.io.opening import open_raster
from maskwright.schema.classes import MISSING, TRANSPARENT
from maskwright.schema.spec import Bands

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

LOWEST = np.finfo(np.float32).min
TOP = np.broadcast_to(np.arange(32)[:, None] < 8, (32, 32))
RIGHT_THIRD = stripes() == 2


def missing(path, positions=None):
    with open_raster(path) as image:
        return read_image(image, positions=positions)[1]


def hide_top(path, *, inside):
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=inside), rasterio.open(path, "r+") as file:
        file.write_mask(~TOP)
    return path


def with_nodata_tag(path, array, text):
    tifffile.imwrite(path, array, extratags=[(42113, "s", 0, text)])
    return path


@pytest.mark.parametrize("place", [UTM, {}])
@pytest.mark.parametrize("inside", [True, False])
def test_what_a_labels_mask_band_hides_has_no_label(tmp_path, inside, place):
    save_tiff(tmp_path / "images" / "a.tif", noise(), **place)
    hide_top(save_tiff(tmp_path / "masks" / "a.tif", stripes(), **place), inside=inside)
    result = check(tmp_path)
    assert result.ignored_pixels == TOP.sum()
    assert values_of(result) == [0, 1, 2]


def test_anything_may_lie_under_a_labels_mask_band(tmp_path):
    path = hide_top(save_tiff(tmp_path / "a.tif", np.where(TOP, 0.37, stripes())), inside=True)
    np.testing.assert_array_equal(stored_codes(open_raster(path)), np.where(TOP, np.int32(MISSING), stripes()))


def test_a_mask_band_turns_with_its_picture(tmp_path):
    path = hide_top(save(tmp_path / "a.tif", noise(), tiffinfo={274: 3}), inside=False)
    np.testing.assert_array_equal(missing(path), TOP[::-1])


@pytest.mark.parametrize(
    ("tag", "value"),
    [
        ("-3.40282e+38", LOWEST),
        ("-3.4e+38", LOWEST),
        ("3.402823e+38", -LOWEST),
        ("-9999.9", -9999.9),
        ("9.96921e+36", 9.969209968386869e36),
        ("nan", np.nan),
    ],
)
def test_a_rounded_nodata_value_hides_what_it_hides_in_gdal(tmp_path, tag, value):
    path = with_nodata_tag(tmp_path / "a.tif", np.where(TOP, value, stripes()).astype(np.float32), tag)
    with rasterio.open(path) as file:
        np.testing.assert_array_equal(file.read_masks(1) == 0, TOP)
    np.testing.assert_array_equal(missing(path), TOP)
    np.testing.assert_array_equal(stored_codes(open_raster(path)) == MISSING, TOP)


def test_values_near_nodata_are_data(tmp_path):
    assert missing(save_tiff(tmp_path / "a.tif", np.full((4, 4), -9998.9, np.float32), nodata=-9999)) is None
    assert missing(save_tiff(tmp_path / "b.tif", np.full((4, 4), 1e-30, np.float32), nodata=0)) is None


def test_each_band_can_have_its_own_nodata(tmp_path):
    pixels = np.dstack([np.where(TOP, -1, -2), np.where(RIGHT_THIRD, -3, -1)]).astype(np.int16)
    path = save_tiff(tmp_path / "a.tif", pixels)
    bands = "".join(
        f'<PAMRasterBand band="{band}"><NoDataValue>{nodata}</NoDataValue></PAMRasterBand>'
        for band, nodata in ((1, -1), (2, -3))
    )
    write(tmp_path / "a.tif.aux.xml", f"<PAMDataset>{bands}</PAMDataset>")
    np.testing.assert_array_equal(missing(path), TOP | RIGHT_THIRD)
    np.testing.assert_array_equal(missing(path, [1]), RIGHT_THIRD)


def test_a_nodata_colour_hides_only_that_colour(tmp_path):
    path = save_tiff(tmp_path / "a.tif", COLORS[stripes()])
    with rasterio.open(path, "r+") as file:
        file.update_tags(NODATA_VALUES="0 128 0")
    np.testing.assert_array_equal(missing(path), RIGHT_THIRD)


@pytest.mark.parametrize("positions", [None, [0]])
@pytest.mark.parametrize("nodata", [0, 255])
def test_black_or_white_is_no_data_only_in_all_bands_at_once(tmp_path, nodata, positions):
    pixels = noise().clip(1, 254)
    pixels[TOP] = nodata
    pixels[RIGHT_THIRD, 0] = nodata
    np.testing.assert_array_equal(missing(save_tiff(tmp_path / "a.tif", pixels, nodata=nodata), positions), TOP)


@pytest.mark.parametrize(("gap", "nodata"), [(np.nan, None), (np.inf, None), (LOWEST, LOWEST), (-9999, -9999)])
def test_only_the_chosen_bands_need_data(tmp_path, gap, nodata):
    pixels = noise(bands=4).astype(np.float32)
    pixels[TOP, 0] = gap
    image = open_raster(save_tiff(tmp_path / "a.tif", pixels, nodata=nodata))
    np.testing.assert_array_equal(read_pixels(image, Bands(count=4, dtype="float", chosen=(1, 2, 3))), pixels[..., 1:])
    with_first = read_pixels(image, Bands(count=4, dtype="float", chosen=(3, 0)))
    np.testing.assert_array_equal(np.isnan(with_first).all(2), TOP)

    statistics = ImageStatistics(image)
    statistics.add(image.whole, *read_image(image, positions=[1, 2, 3]))
    facts = statistics.facts()
    assert facts.missing == 0
    np.testing.assert_allclose(facts.moments[1], [pixels[~TOP, 0].mean(), *pixels[..., 1:].mean((0, 1))], rtol=1e-5)
    assert facts.thumbnail[8:].astype(float).std() > 0.5


TRANSPARENT_THIRD = {
    "grey": (stripes((0, 1, 9)), {"transparency": 9}),
    "16-bit grey": (stripes((0, 1, 900), dtype=np.uint16), {"transparency": 900}),
    "one bit": (RIGHT_THIRD, {"transparency": 1}),
    "colour": (COLORS[stripes()], {"transparency": (0, 128, 0)}),
    "palette": (stripes(), {"palette": COLORS, "transparency": 2}),
    "palette with opacities": (stripes(), {"palette": COLORS, "transparency": bytes([255, 100, 0])}),
}


@pytest.mark.parametrize("kind", TRANSPARENT_THIRD)
def test_a_pngs_transparent_colour_is_transparent(tmp_path, kind):
    array, options = TRANSPARENT_THIRD[kind]
    path = save(tmp_path / "a.png", array, **options)
    np.testing.assert_array_equal(missing(path), RIGHT_THIRD)
    np.testing.assert_array_equal(stored_codes(open_raster(path)) == TRANSPARENT, RIGHT_THIRD)


@pytest.mark.parametrize(
    ("bits", "color_type", "row", "transparent", "bands"),
    [(4, 0, bytes([0x35]), (5,), 1), (16, 2, struct.pack(">6H", 1, 2, 900, 1, 2, 901), (1, 2, 901), 3)],
)
def test_transparency_in_pngs_of_other_depths(tmp_path, bits, color_type, row, transparent, bands):
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", 2, 1, bits, color_type, 0, 0, 0),
        b"tRNS": struct.pack(f">{bands}H", *transparent),
        b"IDAT": zlib.compress(b"\0" + row),
        b"IEND": b"",
    }
    content = b"\x89PNG\r\n\x1a\n"
    for name, data in chunks.items():
        content += struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))
    pixels, gaps = read_image(open_raster(write(tmp_path / "a.png", content)))
    assert pixels.shape == (1, 2, bands)
    assert gaps.tolist() == [[False, True]]


@pytest.mark.parametrize("options", [{}, {"palette": COLORS}])
def test_a_transparent_zero_stays_the_background_of_a_mask(tmp_path, options):
    clear, clear_masks = understood(with_masks(tmp_path / "clear", stripes(), transparency=0, **options))
    opaque, opaque_masks = understood(with_masks(tmp_path / "opaque", stripes(), **options))
    assert clear.classes == opaque.classes
    np.testing.assert_array_equal(clear_masks["images/0"], opaque_masks["images/0"])


@pytest.mark.parametrize("photometric", ["miniswhite", "minisblack"])
def test_the_set_bit_is_the_object_and_an_image_looks_as_in_a_viewer(tmp_path, photometric):
    tifffile.imwrite(tmp_path / "a.tif", TOP, photometric=photometric)
    with open_raster(tmp_path / "a.tif") as raster:
        np.testing.assert_array_equal(stored_codes(raster), TOP * 255)
        np.testing.assert_array_equal(read_image(raster)[0][..., 0], Image.open(tmp_path / "a.tif").convert("L"))


def test_a_side_file_can_mask_each_band_by_itself(tmp_path):
    path = save_tiff(tmp_path / "a.tif", noise(bands=2), **UTM)
    masks = save_tiff(tmp_path / "a.tif.msk", np.dstack([~TOP, ~RIGHT_THIRD]) * np.uint8(255))
    with rasterio.open(masks, "r+") as file:
        file.update_tags(INTERNAL_MASK_FLAGS_1=0, INTERNAL_MASK_FLAGS_2=0)
    np.testing.assert_array_equal(missing(path), TOP | RIGHT_THIRD)
    np.testing.assert_array_equal(missing(path, [1]), RIGHT_THIRD)
