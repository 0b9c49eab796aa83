"""GeoTIFFs whose stored numbers need a scale and an offset."""

import numpy as np
import pytest
import rasterio
from helpers import UTM, noise, problems, save_tiff, stripes

import maskwright
from maskwright import MaskwrightError, check
from maskwright.data.reading import read_catalog
from maskwright.io.images import read_pixels
from maskwright.io.opening import open_raster
from maskwright.schema.catalog import DataOptions
from maskwright.schema.run_record import DataRecord
from maskwright.schema.spec import Bands

PLAIN, REFLECTANCE, SHIFTED = (1, 0), (1e-4, 0), (1e-4, -0.1)


def scene(path, *scaling, seed=0):
    save_tiff(path, noise(seed, bands=2).astype(np.uint16) * 20, **UTM)
    with rasterio.open(path, "r+") as file:
        file.scales, file.offsets = zip(*(scaling * 2)[:2], strict=True)
    return path


def scenes(folder, *scalings):
    for index, scaling in enumerate(scalings):
        scene(folder / "images" / f"{index}.tif", *scaling, seed=index)
        save_tiff(folder / "masks" / f"{index}.tif", stripes(), **UTM)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(("usual", "odd"), [(REFLECTANCE, SHIFTED), (REFLECTANCE, PLAIN), (PLAIN, REFLECTANCE)])
def test_a_file_that_is_scaled_otherwise_is_named_also_from_the_cache(tmp_path, usual, odd):
    scenes(tmp_path, [odd], [usual], [usual])
    for _ in range(2):
        (problem,) = problems(check(tmp_path), "bands")
        assert problem.files == ("images/0.tif",)
        assert "gdal_translate -unscale" in problem.message


def test_applying_the_scales_mends_the_set(tmp_path):
    for path in (scenes(tmp_path, [SHIFTED], [REFLECTANCE]) / "images").iterdir():
        with rasterio.open(path) as file:
            applied = file.read().transpose(1, 2, 0) * file.scales + file.offsets
        save_tiff(path, applied.astype(np.float32), **UTM)
    assert problems(check(tmp_path), "bands") == []


def test_rounding_and_bands_that_are_not_chosen_do_not_matter(tmp_path):
    scenes(tmp_path, [REFLECTANCE], [(float(np.float32(1e-4)), 0)], [REFLECTANCE, SHIFTED])
    assert problems(check(tmp_path, bands="1"), "bands") == []
    assert problems(check(tmp_path), "bands")[0].files == ("images/2.tif",)


@pytest.mark.slow
@pytest.mark.parametrize("trained_on", [PLAIN, REFLECTANCE])
def test_a_model_refuses_another_scale_than_that_of_training(tmp_path, trained_on):
    data = scenes(tmp_path / "data", [trained_on], [trained_on])
    maskwright.train(data, out=tmp_path / "run", model="tiny", steps=1, score=False)
    model = maskwright.load(tmp_path / "run")
    image = data / "images" / "0.tif"
    np.testing.assert_array_equal(model.predict(image), model.predict(open_raster(image).read()))
    with pytest.raises(MaskwrightError, match=r"new\.tif: has the scale 0.0001 and the offset -0.1"):
        model.predict(scene(tmp_path / "new.tif", SHIFTED))


def test_a_model_that_does_not_know_its_scale_takes_any(tmp_path):
    image = open_raster(scene(tmp_path / "a.tif", SHIFTED))
    np.testing.assert_array_equal(read_pixels(image, Bands(count=2, dtype="uint16", chosen=(0, 1))), image.read())


def test_the_scale_is_no_part_of_the_hash_that_a_run_resumes_by(tmp_path):
    catalogs = [read_catalog(scenes(tmp_path / str(one[0]), [one]), DataOptions()) for one in (PLAIN, REFLECTANCE)]
    plain, scaled = (DataRecord.of(catalog, {}).reading for catalog in catalogs)
    assert plain == scaled
