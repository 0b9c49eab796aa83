"""World files, class names and colours, as GDAL reads them."""

from xml.etree import ElementTree

import numpy as np
import pytest
import rasterio
import rasterio.shutil
from helpers import UTM, blobs, save, save_tiff, write
from PIL import Image

import maskwright
from maskwright.io.colors import palette

WORLD = ["2.0", "0.0", "0.0", "-2.0", "500001.0", "4999999.0"]


@pytest.mark.parametrize(("suffix", "ending"), [(".pgw", "\n"), (".pngw", "\r\n"), (".wld", "\n")])
def test_a_world_file_places_the_mask_and_the_overlay(trained, tmp_path, suffix, ending):
    image = save(tmp_path / "in/a.png", blobs(0)[0])
    write(image.with_suffix(suffix), ending.join(WORLD))
    write(image.with_suffix(".prj"), rasterio.CRS.from_string(UTM["crs"]).to_wkt())
    maskwright.predict(trained[1], image, out=tmp_path / "out", overlays=True)
    for name in ("a.png", "overlays/a.jpg"):
        with rasterio.open(tmp_path / "out" / name) as file:
            assert (file.crs, file.transform) == (UTM["crs"], UTM["transform"])


def test_a_damaged_world_file_is_named(trained, tmp_path):
    image = save(tmp_path / "in/a.png", blobs(0)[0])
    write(image.with_suffix(".pgw"), "2.0\n0.0")
    with pytest.raises(maskwright.MaskwrightError, match=r"a\.pgw.*six lines"):
        maskwright.load(trained[1]).predict(image)


def test_gdal_finds_the_class_names_and_the_colours_of_the_overlay(trained, config, tmp_path):
    image = save_tiff(tmp_path / "a.tif", np.tile(blobs(0)[0], (6, 6, 1)), **UTM)
    (mask,) = maskwright.predict(trained[1], image, out=tmp_path / "out", overlays=True).masks
    rasterio.shutil.copy(mask, tmp_path / "copy.vrt", driver="VRT")
    names = [one.text for one in ElementTree.parse(tmp_path / "copy.vrt").iter("Category")]
    assert [names[item.value] for item in config.classes.items] == config.classes.names

    with rasterio.open(mask) as file:
        colors = np.array([file.colormap(1)[item.value][:3] for item in config.classes.items])
    assert (colors == palette(config.classes)[:, :3]).all()
    assert colors.max(1).min() > 100
    corner = np.array(Image.open(tmp_path / "out/overlays/a.jpg"))[-50:, :20].reshape(-1, 1, 3).astype(int)
    assert np.abs(corner - colors).max(2).min(0).max() < 30
