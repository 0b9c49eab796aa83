"""Images as cameras, microscopes and satellites write them."""

import cv2
import numpy as np
import pytest
import rasterio
import torch
from helpers import UTM, noise, problems, save, save_tiff, stripes, with_masks, write
from PIL import Image, ImageOps

import maskwright
from maskwright import MaskwrightError, check
from maskwright.data.reading import read_catalog
from maskwright.io import images, opening, sample_reader
from maskwright.io import raster as base
from maskwright.io.images import read_pixels
from maskwright.schema.catalog import DataOptions
from maskwright.schema.window import Window


def loaded(folder, **options):
    catalog = read_catalog(folder, DataOptions(**options))
    return [read_pixels(opening.open_raster(sample.image), catalog.bands) for sample in catalog.samples]


def exif(orientation):
    tags = Image.Exif()
    tags[274] = orientation
    return tags


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_as_pillow_does(tmp_path, orientation, suffix):
    path = save(tmp_path / f"a{suffix}", noise(size=(8, 12)), exif=exif(orientation))
    np.testing.assert_array_equal(opening.open_raster(path).read(), ImageOps.exif_transpose(Image.open(path)))


@pytest.mark.parametrize(("orientation", "size"), [(6, (32, 48)), (3, (32, 48)), (6, (32, 32))])
def test_a_turned_photo_meets_its_upright_mask(tmp_path, orientation, size):
    stored = np.zeros(size, np.uint8)
    stored[:8, :8] = 255
    mask = np.rot90(stored, -1 if orientation == 6 else 2).copy()
    save(tmp_path / "images" / "a.jpg", stored, exif=exif(orientation))
    save(tmp_path / "masks" / "a.png", mask)
    np.testing.assert_array_equal(loaded(tmp_path)[0][..., 0] > 128, mask > 0)
    assert problems(check(tmp_path), "orientation")[0].files == ("images/a.jpg",)


def test_cmyk_alpha_and_grey_join_colour_images(tmp_path):
    red = Image.new("RGB", (32, 32), (255, 0, 0))
    for name, mode in {
        "0.jpg": "RGB",
        "1.jpg": "CMYK",
        "2.png": "RGBA",
        "3.tif": "CMYK",
        "4.tif": "RGBA",
        "5.png": "P",
        "6.png": "L",
    }.items():
        save(tmp_path / "images" / name, red.convert(mode))
        save(tmp_path / "masks" / f"{name[0]}.png", stripes())
    *reds, grey = loaded(tmp_path)
    assert (len(reds), grey.shape) == (6, (32, 32, 3))
    assert all(np.abs(pixels - np.array([255, 0, 0])).max() <= 3 for pixels in reds)


DEEP = {
    "16-bit grey": np.arange(0, 4096, 4, dtype=np.uint16).reshape(32, 32, 1),
    "16-bit colour": np.array([1000, 1001, 2000], np.uint16) + noise() % 2,
    "five floats": (noise(bands=5) / 127.5 - 1).astype(np.float32),
    "four bytes": noise(bands=4),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", DEEP)
def test_deep_and_many_band_images_load_exactly_and_train(tmp_path, kind):
    data, pixels = tmp_path / "data", DEEP[kind]
    save(data / "masks" / "a.png", stripes())
    if kind.startswith("16"):
        write(data / "images" / "a.png", cv2.imencode(".png", pixels[..., ::-1])[1].tobytes())
    else:
        save_tiff(data / "images" / "a.tif", pixels)
    np.testing.assert_array_equal(loaded(data)[0], pixels)
    maskwright.train(data, out=tmp_path / "run", model="tiny", steps=2, score=False)
    np.testing.assert_allclose(
        maskwright.load(tmp_path / "run").module.mean.flatten(), pixels.mean((0, 1)), rtol=1e-5, atol=1e-6
    )


@pytest.mark.slow
def test_missing_pixels_stay_out_of_statistics_scores_and_masks(tmp_path):
    weights = []
    for name, gap, nodata in (("nan", np.nan, None), ("marked", -9999, -9999)):
        data, run, pixels = tmp_path / name, tmp_path / f"{name}-run", noise(size=(64, 64)).astype(np.float32)
        pixels[5, 6, 1] = gap
        image = save_tiff(data / "images" / "a.tif", pixels, nodata=nodata, **UTM)
        save(data / "masks" / "a.png", stripes(size=(64, 64)))
        maskwright.train(data, out=run, model="tiny", steps=3)
        assert np.sum(maskwright.evaluate(run, data).confusion) == 64 * 64 - 1
        with rasterio.open(maskwright.predict(run, image, out=run / "out").masks[0]) as mask:
            assert (mask.crs, mask.transform, mask.nodata) == (UTM["crs"], UTM["transform"], 255)
            assert np.argwhere(mask.read(1) == 255).tolist() == [[5, 6]]
        weights.append(maskwright.load(run).module.state_dict())
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_bands_are_matched_by_name_and_missing_ones_are_refused(tmp_path):
    data, pixels = tmp_path / "data", np.full((32, 32, 4), (10, 20, 30, 40), np.uint8)
    names, order = np.array(["blue", "green", "red", "nir"]), [3, 1, 0, 2]
    save_tiff(data / "images" / "0.tif", pixels, tuple(names))
    save_tiff(data / "images" / "1.tif", pixels[..., order], tuple(names[order]))
    for index in range(2):
        save(data / "masks" / f"{index}.png", stripes())
    assert [image[0, 0].tolist() for image in loaded(data, bands=("NIR", "1"))] == [[40, 10]] * 2
    maskwright.train(data, out=tmp_path / "run", model="tiny", steps=1, score=False)
    with pytest.raises(MaskwrightError, match=r"three.tif: has 3 bands where 4"):
        maskwright.load(tmp_path / "run").predict(save_tiff(tmp_path / "three.tif", pixels[..., :3]))
    with pytest.raises(MaskwrightError, match="1 to 4, or blue"):
        check(data, bands="5")


def test_wrong_sizes_name_both_files_and_hint_at_exif(tmp_path):
    with_masks(tmp_path, *[stripes(size=(32, 48))] * 3)
    save(tmp_path / "masks" / "0.png", stripes(size=(16, 20)))
    save(tmp_path / "masks" / "1.png", stripes(size=(48, 32)))
    small, swapped = problems(check(tmp_path), "size")
    assert small.files == ("masks/0.png", "images/0.png")
    assert all(size in small.message for size in ("16x20", "32x48"))
    assert ("EXIF" in small.message, "EXIF" in swapped.message) == (False, True)


def test_a_mask_elsewhere_on_the_map_is_an_error(tmp_path):
    for name, shift in (("a", 0), ("b", 20)):
        save_tiff(tmp_path / "images" / f"{name}.tif", noise(shift), **UTM)
        save_tiff(
            tmp_path / "masks" / f"{name}.tif",
            stripes(),
            crs=UTM["crs"],
            transform=rasterio.Affine(2, 0, 500000 + shift, 0, -2, 5000000),
        )
    assert "10 pixels" in problems(check(tmp_path), "size")[0].message


def test_broken_files_are_named_together_and_left_unchanged(tmp_path):
    data = tmp_path / "data"
    for name in ("cut.jpg", "short.png", "empty.png", "padded.jpg", "good.png"):
        whole = save(data / "images" / name, noise(len(name))).read_bytes()
        changed = {"empty.png": b"", "padded.jpg": whole + bytes(16), "good.png": whole}.get(
            name, whole[: len(whole) * 6 // 10]
        )
        write(data / "images" / name, changed)
        save((data / "masks" / name).with_suffix(".png"), stripes())
    before = {path: path.read_bytes() for path in data.rglob("*.*")}
    with pytest.raises(MaskwrightError, match=r"(?s)--skip-bad.*cut.jpg.*empty.png.*short.png"):
        maskwright.train(data, out=tmp_path / "run", steps=1)
    assert not (tmp_path / "run").exists()
    maskwright.train(data, out=tmp_path / "run", model="tiny", steps=1, skip_bad=True, score=False)
    assert maskwright.evaluate(tmp_path / "run", split="all").images == 2
    assert before == {path: path.read_bytes() for path in data.rglob("*.*")}


def test_pillows_pixel_limit_is_neither_met_nor_changed(tmp_path, monkeypatch):
    paths = [
        save(tmp_path / "a.png", noise(size=(64, 64))),
        save_tiff(tmp_path / "a.tif", noise(size=(64, 64)), tiled=True),
    ]
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    for path in paths:
        np.testing.assert_array_equal(
            opening.open_raster(path).read(Window(10, 20, 5, 6)), noise(size=(64, 64))[10:15, 20:26]
        )
    assert Image.MAX_IMAGE_PIXELS == 1000


def test_a_file_past_the_decoding_limit_is_refused_from_its_header(tmp_path, monkeypatch):
    monkeypatch.setattr(base, "MAX_DECODED_BYTES", 1000)
    header = save(tmp_path / "a.png", noise()).read_bytes()[:60]
    with pytest.raises(MaskwrightError, match="tiled TIFF"):
        opening.open_raster(write(tmp_path / "a.png", header))


def test_files_that_hold_more_or_other_than_one_picture_are_refused(tmp_path):
    stack = save(tmp_path / "stack.tif", noise(), save_all=True, append_images=[Image.fromarray(noise(1))])
    virtual = write(tmp_path / "virtual.tif", '<VRTDataset rasterXSize="1" rasterYSize="1"></VRTDataset>')
    np.save(objects := tmp_path / "objects.npy", np.array([{}], object))
    for path, cause in ((stack, "2 pages"), (virtual, "is not a PNG"), (objects, "objects")):
        with pytest.raises(MaskwrightError, match=cause):
            opening.open_raster(path)


def test_a_second_reading_decodes_only_what_changed(tmp_path, monkeypatch):
    with_masks(tmp_path, stripes(), stripes((0, 1)), palette=noise()[0])
    first, opened = check(tmp_path), []

    def recording(path, **options):
        opened.append(path.name)
        return opening.open_raster(path, **options)

    for module in (images, sample_reader):
        monkeypatch.setattr(module, "open_raster", recording)
    assert check(tmp_path) == first
    assert opened == []
    save(tmp_path / "masks" / "1.png", stripes((2, 1, 1, 1, 0)), noise()[0])
    assert check(tmp_path).classes != first.classes
    assert opened == ["1.png", "1.png"]
