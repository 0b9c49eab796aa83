"""TIFFs of several pages: channels, thumbnails, pyramids, arrays and stacks."""

import tracemalloc

import numpy as np
import pytest
import tifffile
from helpers import UTM, noise, save, save_tiff, stripes
from PIL import Image

from maskwright import MaskwrightError, check
from maskwright.io.images import read_image
from maskwright.io.opening import open_raster
from maskwright.schema.window import Window

pytestmark = pytest.mark.filterwarnings("ignore:.*stored as RGB:DeprecationWarning")

SIZE = (48, 64)
NAMES = ["DAPI", "GFP", "actin"]
WINDOW = Window(5, 7, 20, 30)
CHANNELS = {
    "imagej": {"imagej": True, "metadata": {"axes": "CYX", "Labels": NAMES}},
    "ome": {"ome": True, "metadata": {"axes": "CYX", "Channel": {"Name": NAMES}}},
}


def deep(bands=3, size=SIZE):
    return noise(size=size, bands=bands).astype(np.uint16) * 200


def written(path, array, **options):
    path.parent.mkdir(exist_ok=True)
    tifffile.imwrite(path, array, **options)
    return path


def with_pages(path, *pages, **options):
    first, *others = map(Image.fromarray, pages)
    return save(path, first, save_all=True, append_images=others, **options)


def assert_holds(path, expected, **options):
    with open_raster(path, **options) as image:
        assert (image.height, image.width, image.bands) == expected.shape
        np.testing.assert_array_equal(image.read(), expected)
        np.testing.assert_array_equal(image.read(WINDOW), expected[WINDOW.slices])
        assert image.read().dtype == image.dtype == expected.dtype


@pytest.mark.parametrize("storage", [{}, {"byteorder": ">"}, {"compression": "zlib"}])
@pytest.mark.parametrize("dialect", CHANNELS)
def test_channels_are_named_bands(tmp_path, dialect, storage):
    path = written(tmp_path / "a.tif", deep().transpose(2, 0, 1), **CHANNELS[dialect], **storage)
    assert_holds(path, deep())
    assert open_raster(path).band_names == tuple(NAMES)


def test_a_set_of_channel_files_is_checked_by_band_name(tmp_path):
    for index in range(2):
        written(tmp_path / "images" / f"{index}.tif", deep().transpose(2, 0, 1) + index, **CHANNELS["imagej"])
        save(tmp_path / "masks" / f"{index}.png", stripes(size=SIZE))
    assert any("3 bands of uint16; 1 used" in text for text in check(tmp_path, bands="gfp").assumptions)


def test_channels_in_a_compression_that_only_gdal_decodes(tmp_path):
    description = "ImageJ=1.54f\nimages=3\nchannels=3\n"
    path = with_pages(tmp_path / "a.tif", *deep().transpose(2, 0, 1), compression="tiff_lzw", description=description)
    assert_holds(path, deep())


def test_channels_behind_a_single_page_are_all_read(tmp_path):
    assert_holds(written(tmp_path / "a.tif", deep().transpose(2, 0, 1), imagej=True, truncate=True), deep())


@pytest.mark.parametrize("labels", [["c:1/2 - a", "c:2/2 - a"], ["a_1.tif", "a_2.tif"], ["same", "same"]])
def test_slice_titles_are_no_band_names(tmp_path, labels):
    path = written(tmp_path / "a.tif", deep(2).transpose(2, 0, 1), imagej=True, metadata={"Labels": labels})
    assert open_raster(path).band_names == ()


@pytest.mark.parametrize("flagged", [0, 1])
@pytest.mark.parametrize("thumbnail_first", [False, True])
def test_a_thumbnail_is_passed_over(tmp_path, thumbnail_first, flagged):
    pages = [(noise(size=SIZE), 0), (noise(size=(10, 16)), flagged)]
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        for page, subfiletype in reversed(pages) if thumbnail_first else pages:
            tiff.write(page, subfiletype=subfiletype, metadata=None)
    assert_holds(tmp_path / "a.tif", noise(size=SIZE))


def test_a_picture_below_its_thumbnail_is_found(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        tiff.write(noise(size=(12, 16)), subfiletype=1, subifds=1, metadata=None)
        tiff.write(noise(size=SIZE), metadata=None)
    assert_holds(tmp_path / "a.tif", noise(size=SIZE))


def test_a_pyramid_of_channels_is_its_full_level(tmp_path):
    planes = deep().transpose(2, 0, 1)
    with tifffile.TiffWriter(tmp_path / "a.tif", ome=True) as tiff:
        tiff.write(planes, subifds=1, tile=(16, 16), metadata={"axes": "CYX"})
        tiff.write(planes[:, ::2, ::2], subfiletype=1, tile=(16, 16))
        tiff.write(noise(size=(6, 8)), metadata={"Name": "thumbnail"})
    assert_holds(tmp_path / "a.tif", deep())


def test_a_scene_with_a_thumbnail_keeps_its_place(tmp_path):
    path = save_tiff(tmp_path / "a.tif", noise(size=SIZE), **UTM)
    save_tiff(path, noise(size=(6, 8)), append_subdataset=True)
    assert_holds(path, noise(size=SIZE))
    assert open_raster(path).geo.transform == UTM["transform"]


@pytest.mark.parametrize("storage", [{}, {"compression": "zlib"}, {"compression": "zlib", "predictor": True}])
@pytest.mark.parametrize("bands", [2, 3, 4, 5, 13])
def test_an_array_with_its_bands_last_is_those_bands(tmp_path, bands, storage):
    assert_holds(written(tmp_path / "a.tif", deep(bands), **storage), deep(bands))


def test_a_dark_fourth_channel_of_an_array_is_no_alpha(tmp_path):
    pixels = noise(size=SIZE, bands=4)
    pixels[2:, :, 3] = 0
    found, missing = read_image(open_raster(written(tmp_path / "a.tif", pixels)))
    np.testing.assert_array_equal(found, pixels)
    assert missing is None
    pixels[..., 3] = 255
    assert open_raster(written(tmp_path / "b.tif", pixels)).alpha


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.float32])
@pytest.mark.parametrize("planes", [2, 3, 5, 40])
@pytest.mark.parametrize("form", ["bands first", "bands last", "plain pages", "written one by one"])
def test_planes_are_bands_when_asked_for(tmp_path, form, planes, dtype):
    one_hot = (noise(size=SIZE, bands=1) % planes == np.arange(planes)).astype(dtype)
    path = tmp_path / "a.tif"
    if form == "plain pages":
        with_pages(path, *one_hot.transpose(2, 0, 1))
    elif form == "written one by one":
        for plane in one_hot.transpose(2, 0, 1):
            written(path, plane, append=True)
    else:
        written(path, one_hot if form == "bands last" else one_hot.transpose(2, 0, 1))
    assert_holds(path, one_hot * np.uint8(255) if dtype is bool else one_hot, pages_as_bands=True)


@pytest.mark.parametrize("pages_as_bands", [False, True])
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"ome": True, "metadata": {"axes": "TCYX"}}, "5 frames in time"),
        ({}, "10 pages"),
    ],
)
def test_stacks_in_time_or_of_unnamed_axes_are_refused_by_name(tmp_path, options, cause, pages_as_bands):
    path = written(tmp_path / "stack.tif", np.zeros((5, 2, *SIZE), np.uint8), **options)
    with pytest.raises(MaskwrightError, match=rf"stack\.tif.*{cause}"):
        open_raster(path, pages_as_bands=pages_as_bands)


@pytest.mark.parametrize("options", [{"imagej": True}, {"imagej": True, "truncate": True}, {"ome": True}])
def test_slices_with_channels_are_a_volume(tmp_path, options):
    stored = np.random.default_rng(0).integers(256, size=(5, 2, *SIZE), dtype=np.uint8)
    volume = open_raster(written(tmp_path / "stack.tif", stored, metadata={"axes": "ZCYX"}, **options))
    assert np.array_equal(volume.voxels, np.moveaxis(stored, 1, 3))


def test_a_few_pages_that_do_not_say_what_they_are_are_refused(tmp_path):
    for path in (
        written(tmp_path / "array.tif", deep(2).transpose(2, 0, 1)),
        with_pages(tmp_path / "two.tif", noise(size=SIZE), noise(size=(40, 50))),
    ):
        with pytest.raises(MaskwrightError, match=rf"{path.name}.*pages, and does not say"):
            open_raster(path)


@pytest.mark.parametrize("dialect", ["imagej", "ome", "shaped"])
def test_a_slice_that_kept_its_stacks_description_is_one_picture(tmp_path, dialect, capfd):
    options = {"metadata": {"axes": "ZYX"}} | ({} if dialect == "shaped" else {dialect: True})
    with tifffile.TiffFile(written(tmp_path / "stack.tif", deep(5).transpose(2, 0, 1), **options)) as stack:
        description = stack.pages.first.description
    assert_holds(save(tmp_path / "a.tif", deep(1)[..., 0], description=description), deep(1))
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("storage", [{}, {"compression": "zlib", "tile": (128, 128)}])
def test_large_channels_are_read_by_window(tmp_path, storage):
    planes = np.zeros((3, 2000, 2000), np.uint16)
    path = written(tmp_path / "a.tif", planes, **CHANNELS["ome"], **storage)
    open_raster(path).close()
    tracemalloc.start()
    with open_raster(path) as image:
        image.read(WINDOW)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < planes.nbytes / 20


@pytest.mark.parametrize("dialect", CHANNELS)
def test_channels_that_are_cut_short_are_refused(tmp_path, dialect):
    path = written(tmp_path / "a.tif", deep().transpose(2, 0, 1), **CHANNELS[dialect])
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(MaskwrightError, match=r"a\.tif"):
        open_raster(path).read()


def test_rows_in_a_compression_that_only_gdal_decodes(tmp_path):
    path = with_pages(tmp_path / "a.tif", *deep(5), compression="tiff_lzw")
    assert_holds(path, deep(5), pages_as_bands=True)


def test_a_channel_whose_metadata_names_other_files_is_read_by_itself(tmp_path):
    planes = "".join(
        f'<TiffData FirstC="{index}" IFD="0" PlaneCount="1"><UUID FileName="{index}.ome.tif">urn:uuid:{index}</UUID></TiffData>'
        for index in range(2)
    )
    pixels = 'DimensionOrder="XYCZT" Type="uint16" SizeX="64" SizeY="48" SizeC="2" SizeZ="1" SizeT="1"'
    for index in range(2):
        description = (
            f'<?xml version="1.0"?><OME UUID="urn:uuid:{index}"><Image><Pixels {pixels}>{planes}</Pixels></Image></OME>'
        )
        written(tmp_path / f"{index}.ome.tif", deep(2)[..., index], description=description, metadata=None)
    for index in range(2):
        assert_holds(tmp_path / f"{index}.ome.tif", deep(2)[..., [index]])
