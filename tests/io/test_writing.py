"""Writing large TIFFs."""

import numpy as np
import pytest
import rasterio
from helpers import UTM, save
from volume_files import save_volume

from maskwright.io.opening import open_raster
from maskwright.io.raster import Geo, Raster
from maskwright.io.writing import write_mask
from maskwright.schema.window import Window


def blank_scene(side):
    scene = Raster()
    scene.height, scene.width, scene.geo = side, side, Geo(**UTM)
    return scene


def test_a_huge_mask_is_a_bigtiff(config, tmp_path):
    write_mask(
        tmp_path / "a.tif",
        [(Window(69990, 69990, 10, 10), np.ones((10, 10), np.int16))],
        blank_scene(70000),
        config.classes,
    )
    with rasterio.open(tmp_path / "a.tif") as file:
        assert (file.read(window=((69990, 70000), (69990, 70000))) == 3).all()
    assert (tmp_path / "a.tif").read_bytes()[:4] == b"II+\0"


def test_a_write_that_fails_on_closing_leaves_nothing(config, tmp_path):
    resource = pytest.importorskip("resource")
    limits, strip = resource.getrlimit(resource.RLIMIT_FSIZE), np.random.default_rng(0).integers(3, size=(1500, 1500))
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    try:
        with pytest.raises(OSError, match="could not be written whole"):
            write_mask(tmp_path / "a.tif", [(Window(0, 0, 1500, 1500), strip)], blank_scene(1500), config.classes)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("suffix", [".nrrd", ".mha", ".nii.gz", ".nii", ".png"])
def test_a_full_disk_is_named_with_the_file_and_leaves_nothing(config, tmp_path, suffix):
    resource = pytest.importorskip("resource")
    values = np.random.default_rng(0).integers(3, size=(40, 200, 200), dtype=np.uint8)
    source = tmp_path / f"image{suffix}"
    save(source, values.reshape(-1, 200)) if suffix == ".png" else save_volume(source, values)
    limits, mask = resource.getrlimit(resource.RLIMIT_FSIZE), tmp_path / "out" / f"mask{suffix}"
    with open_raster(source) as image:
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
        try:
            with pytest.raises(OSError, match=mask.name):
                write_mask(mask, [(image.whole, image.read()[..., 0])], image, config.classes)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(mask.parent.iterdir())
