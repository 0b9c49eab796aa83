"""Masks and predictions must lie where their images and labels do."""

import pytest
import rasterio
from helpers import UTM, noise, problems, save, save_tiff, stripes
from rasterio.control import GroundControlPoint

from maskwright import MaskwrightError, check, score
from maskwright.io.geo import shift_on_map
from maskwright.io.opening import open_raster

BESIDE = rasterio.Affine(2, 0, 500064, 0, -2, 5000000)
ELSEWHERE = {
    "beside": UTM | {"transform": BESIDE},
    "beside, without a CRS": {"transform": BESIDE},
    "in the next zone": UTM | {"crs": "EPSG:32634"},
    "upside down": UTM | {"transform": rasterio.Affine(2, 0, 500000, 0, 2, 4999936)},
}
CAROLINA = rasterio.Affine(0.1, 0, 630534, 0, -0.1, 228114)


def shift(folder, first, second):
    files = save_tiff(folder / "1.tif", stripes(), **first), save_tiff(folder / "2.tif", stripes(), **second)
    return shift_on_map(*map(open_raster, files))


@pytest.mark.parametrize("where", ELSEWHERE)
@pytest.mark.parametrize("placed", ["label", "image", "label beside a plain image"])
def test_a_prediction_elsewhere_on_the_map_is_not_scored(tmp_path, placed, where):
    data = tmp_path / "data"
    save_tiff(data / "masks" / "a.tif", stripes(), **({} if placed == "image" else UTM))
    if placed != "label":
        save_tiff(data / "images" / "a.tif", noise(), **(UTM if placed == "image" else {}))
    save_tiff(tmp_path / "here" / "a.tif", stripes(), **UTM)
    save_tiff(tmp_path / "there" / "a.tif", stripes(), **ELSEWHERE[where])
    save(tmp_path / "nowhere" / "a.png", stripes())
    assert score(tmp_path / "here", data).miou == 1
    assert score(tmp_path / "nowhere", data).miou == 1
    with pytest.raises(MaskwrightError, match=r"pixels from its (label|image) on the map.*there.a\.tif"):
        score(tmp_path / "there", data)


def test_a_mask_with_the_same_numbers_in_another_zone_is_an_error(tmp_path):
    for name, place in (("a", UTM), ("b", ELSEWHERE["in the next zone"])):
        save_tiff(tmp_path / "images" / f"{name}.tif", noise(), **UTM)
        save_tiff(tmp_path / "masks" / f"{name}.tif", stripes(), **place)
    (problem,) = problems(check(tmp_path), "size")
    assert "masks/b.tif" in problem.files
    assert "EPSG:32634" in problem.message


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"crs": "EPSG:32119", "transform": CAROLINA}, {"crs": "EPSG:3358", "transform": CAROLINA}),
        (UTM, {"crs": "EPSG:32733", "transform": rasterio.Affine(2, 0, 500000, 0, -2, 15000000)}),
        (UTM, UTM | {"crs": 'LOCAL_CS["unnamed",UNIT["metre",1]]'}),
        (UTM, {"transform": rasterio.Affine(1, 0, 0, 0, -1, 32)}),
    ],
    ids=["editions of a datum", "other numbers for the same ground", "a local CRS", "only flipped"],
)
def test_the_same_ground_in_other_words_fits(tmp_path, first, second):
    assert shift(tmp_path, first, second) < 0.01


def test_control_points_are_a_place(tmp_path):
    def by_points(east):
        points = [GroundControlPoint(row, column, east + column, -row) for row, column in ((0, 0), (0, 32), (32, 0))]
        return {"crs": UTM["crs"], "gcps": points}

    assert shift(tmp_path, by_points(500000), by_points(500000)) < 0.01
    assert shift(tmp_path, by_points(500000), by_points(500040)) == pytest.approx(40)
