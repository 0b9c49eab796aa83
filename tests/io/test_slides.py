"""Whole slides and OME-Zarr, against OpenSlide and the arrays that were written."""

import json

import imagecodecs
import numpy as np
import openslide
import pytest
import tifffile
from helpers import noise
from PIL import Image
from slide_files import COLORS, GLASS, write_slide
from zarr_files import write_zarr

from maskwright.errors import FileError
from maskwright.io.opening import content_digest, open_raster
from maskwright.io.pyramid import Pyramid, labels_at, tissue_of
from maskwright.io.raster import ArrayRaster
from maskwright.schema.plan import ModelSpec
from maskwright.schema.window import Window, blocks


def by_openslide(path, window, level=0, downsample=1):
    with openslide.OpenSlide(path) as slide:
        corner = window.left * downsample, window.top * downsample
        return np.array(slide.read_region(corner, level, (window.width, window.height)))[..., :3].astype(int)


def write_ome(path, pixels, axes="YXS", coarse=None, **metadata):
    small = pixels[..., ::2, ::2] if axes == "CYX" else pixels[::2, ::2]
    options = {"tile": (32, 32), "compression": "zlib", "photometric": "rgb" if axes == "YXS" else "minisblack"}
    with tifffile.TiffWriter(path, ome=True) as tiff:
        tiff.write(pixels, subifds=1, metadata={"axes": axes, **metadata}, **options)
        tiff.write(small if coarse is None else coarse, subfiletype=1, **options)
    return path


def test_each_level_of_an_aperio_slide_is_as_openslide_reads_it(tmp_path):
    write_slide(tmp_path / "a.svs", 2048, square=128, tissue=0.8)
    window = Window(100, 200, 300, 290)
    with open_raster(tmp_path / "a.svs") as slide:
        assert (slide.downsamples, slide.microns) == ((1, 4), 0.25)
        assert np.array_equal(slide.read(window), by_openslide(tmp_path / "a.svs", window))
        assert np.array_equal(slide.at(4).read(window), by_openslide(tmp_path / "a.svs", window, 1, 4))


def test_a_real_aperio_slide_is_as_openslide_reads_it(real_data):
    path, window = real_data / "formats/slides/cmu-1-small-region.svs", Window(2500, 900, 467, 500)
    with open_raster(path) as slide:
        assert slide.microns == pytest.approx(0.499)
        assert np.array_equal(slide.read(window), by_openslide(path, window))


@pytest.mark.parametrize("compression", [33003, 33005])
def test_jpeg_2000_has_the_colours_that_openslide_gives(tmp_path, compression):
    pixels = noise(size=(64, 64))
    stored = np.array(Image.fromarray(pixels).convert("YCbCr")) if compression == 33003 else pixels
    tile = imagecodecs.jpeg2k_encode(stored, codecformat="j2k", reversible=True, mct=False)
    form = {"shape": (64, 64, 3), "dtype": "uint8", "tile": (64, 64), "photometric": "rgb", "metadata": None}
    description = "Aperio Image Library v12\n64x64 J2K|MPP = 0.5"
    tifffile.imwrite(tmp_path / "a.svs", iter([tile]), compression=compression, description=description, **form)
    with open_raster(tmp_path / "a.svs") as slide:
        assert abs(slide.read() - by_openslide(tmp_path / "a.svs", slide.whole)).max() <= 2


def test_the_channels_of_an_ome_tiff_are_bands_at_each_level(tmp_path):
    planes = np.random.default_rng(0).integers(0, 4000, (5, 70, 90), np.uint16)
    sizes = {"PhysicalSizeX": 0.3, "PhysicalSizeY": 0.3}
    with open_raster(
        write_ome(tmp_path / "a.ome.tif", planes, "CYX", Channel={"Name": list("abcde")}, **sizes)
    ) as slide:
        assert (slide.band_names, slide.microns) == (tuple("abcde"), pytest.approx(0.3))
        assert np.array_equal(slide.read(), planes.transpose(1, 2, 0))
        assert np.array_equal(slide.at(2).read(), planes[:, ::2, ::2].transpose(1, 2, 0))


@pytest.mark.parametrize(("version", "axes", "inner"), [("0.4", "tczyx", "0"), ("0.5", "cyx", ""), ("0.5", "xyc", "")])
def test_ome_zarr_is_read_in_any_order_of_axes(tmp_path, version, axes, inner):
    pixels = noise(size=(40, 50))
    write_zarr(tmp_path / "a.zarr" / inner, pixels, axes, version)
    if inner:
        (tmp_path / "a.zarr/.zattrs").write_text('{"bioformats2raw.layout": 3}')
    with open_raster(tmp_path / "a.zarr") as image:
        assert (image.downsamples, image.microns) == ((1, 2), pytest.approx(0.5))
        assert np.array_equal(image.read(Window(3, 5, 30, 40)), pixels[3:33, 5:45])


def test_the_slices_of_an_ome_zarr_are_a_volume(tmp_path):
    voxels = np.random.default_rng(0).integers(0, 99, (6, 20, 30, 1), np.uint8)
    write_zarr(tmp_path / "a.zarr", voxels, "czyx")
    with open_raster(tmp_path / "a.zarr") as volume:
        assert np.array_equal(volume.voxels, voxels)
        assert volume.spacing == (0.0005,) * 3


def test_what_cannot_be_read_is_refused_with_a_remedy(tmp_path):
    (tmp_path / "a.mrxs").write_bytes(b"\xff\xd8\xff")
    with pytest.raises(FileError, match="OME-TIFF"):
        open_raster(tmp_path / "a.mrxs")
    write_zarr(tmp_path / "b.zarr", noise(), version="0.4")
    header = tmp_path / "b.zarr/0/.zarray"
    header.write_text(json.dumps(json.loads(header.read_text()) | {"compressor": {"id": "pickle"}}))
    with pytest.raises(FileError, match=r"could run code|pickle"):
        open_raster(tmp_path / "b.zarr")


@pytest.mark.parametrize("downsample", [0.5, 1.4, 3, 4.6])
def test_any_downsample_keeps_its_place_in_every_window(downsample):
    ramp = np.indices((90, 120), np.float32).transpose(1, 2, 0) + 0.5
    level = Pyramid([ArrayRaster(ramp)]).at(downsample)
    centres = (np.indices((level.height, level.width)).transpose(1, 2, 0) + 0.5) * downsample
    read = np.zeros(centres.shape)
    for window in blocks(level.height, level.width, 11):
        read[window.slices] = level.read(window)
    assert abs(read - centres)[1:-2, 1:-2].max() < 0.1


def test_slides_of_any_magnification_are_seen_at_one_size(tmp_path):
    found = []
    for microns in (0.2527, 0.4, None):
        write_slide(tmp_path / "a.svs", 512, square=256, microns=microns)
        with open_raster(tmp_path / "a.svs") as slide:
            found.append(slide.downsample_for(ModelSpec(microns=1, downsample=2)))
    assert found == pytest.approx([4, 2.5, 2])


def test_levels_of_a_mask_that_were_averaged_make_up_no_class(tmp_path):
    mask = np.zeros((64, 64), np.uint8)
    mask[:, 21:] = 2
    averaged = mask.reshape(32, 2, 32, 2).mean((1, 3)).astype(np.uint8)
    with open_raster(write_ome(tmp_path / "a.ome.tif", mask, "YX", averaged)) as stored:
        assert np.unique(labels_at(stored, 2).read()).tolist() == [0, 2]


def test_only_glass_is_blank():
    pixels = np.full((200, 300, 3), COLORS[GLASS], np.uint8)
    pixels[20:60, 20:60] = 238, 234, 238
    tissue = tissue_of(Pyramid([ArrayRaster(pixels)]))
    assert tissue.is_in(Window(15, 15, 5, 5), 2)
    assert not tissue.is_in(Window(100, 100, 100, 200))
    assert tissue_of(Pyramid([ArrayRaster(np.zeros_like(pixels))])).is_in(Window(100, 100, 9, 9))


def test_the_hash_of_an_ome_zarr_follows_its_pixels_and_not_its_labels(tmp_path):
    write_zarr(tmp_path / "a.zarr", noise(0))
    write_zarr(tmp_path / "b.zarr", noise(1))
    before = content_digest(tmp_path / "a.zarr")
    write_zarr(tmp_path / "a.zarr/labels/cells", noise(bands=3)[..., :1])
    assert content_digest(tmp_path / "a.zarr") == before != content_digest(tmp_path / "b.zarr")
