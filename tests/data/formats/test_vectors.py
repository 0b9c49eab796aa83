"""Shapefiles, GeoPackages and GeoJSON: their class columns, their CRSs and their faults."""

import struct
import sys
from dataclasses import replace

import numpy as np
import pytest
import rasterio
from helpers import UTM, noise, problems, save, save_tiff, understood, write
from rasterio.control import GroundControlPoint
from rasterio.warp import transform_geom
from shape_writers import SIZE, corners, feature, mask_of, on_map, pixels, polygon_wkb, ring_on_map, write_layer

from maskwright import MaskwrightError, check
from maskwright.data.formats.features import fit_to_image
from maskwright.data.infer.class_field import could_be_classes
from maskwright.data.infer.shapes import read_drawings
from maskwright.io.opening import open_raster
from maskwright.schema.sample import Label

RINGS = [ring_on_map((2, 2, 18, 14)), ring_on_map((18, 20, 38, 30))]
POLYGONS = [polygon_wkb(ring) for ring in RINGS]
CLASSES = {"class": ["pool", "court"]}
PIXELS = {"pool": 192, "court": 200}
LOCAL_CRS = rasterio.CRS.from_proj4("+proj=laea +lat_0=45 +lon_0=15.1 +datum=WGS84").to_wkt()


@pytest.fixture
def scene(tmp_path):
    save_tiff(tmp_path / "scene.tif", noise(size=SIZE), **UTM)
    return tmp_path


def moved(ring, crs):
    return transform_geom(UTM["crs"], crs, {"type": "Polygon", "coordinates": [ring]})["coordinates"][0]


@pytest.mark.parametrize("suffix", [".shp", ".gpkg"])
@pytest.mark.parametrize("crs", ["EPSG:4326", "EPSG:3035", LOCAL_CRS], ids=["degrees", "north first", "wkt"])
def test_features_in_any_crs_land_on_their_pixels(scene, suffix, crs):
    write_layer(scene / f"survey{suffix}", [polygon_wkb(moved(ring, crs)) for ring in RINGS], CLASSES, crs)
    assert pixels(scene) == PIXELS


@pytest.mark.parametrize("suffix", [".shp", ".gpkg"])
def test_heights_and_a_missing_crs_do_no_harm(scene, suffix):
    geometries = [polygon_wkb(ring, heights=True) for ring in RINGS]
    write_layer(scene / f"survey{suffix}", geometries, CLASSES, None, "Polygon Z")
    assert pixels(scene) == PIXELS
    assert any("no CRS" in text for text in check(scene).assumptions)


def test_a_shapefile_is_read_under_any_name_and_its_parts_are_accounted_for(scene, noted):
    write_layer(scene / "x.shp", POLYGONS, CLASSES)
    for part in list(scene.glob("x.*")):
        part.rename(scene / f"new! #1{part.suffix.upper()}")
    assert pixels(scene, masks="*.SHP") == PIXELS
    read_drawings([scene / "new! #1.SHP"])
    assert {path.suffix for path in noted.consulted} == {".SHX", ".DBF", ".PRJ", ".CPG"}


@pytest.mark.parametrize(
    ("name", "encoding", "is_stated"), [("лес", "cp1251", True), ("лес", "UTF-8", False), ("forêt", "cp1252", False)]
)
def test_names_survive_the_encoding_of_a_shapefile(scene, name, encoding, is_stated):
    write_layer(scene / "survey.shp", POLYGONS[:1], {"class": [name]}, encoding=encoding)
    if not is_stated:
        (scene / "survey.cpg").unlink()
    assert pixels(scene) == {name: 192}


@pytest.mark.parametrize("name", ["survey.shp", "survey.dbf", "survey.shx", "survey.prj", "survey.gpkg"])
def test_a_vector_file_that_is_cut_short_is_an_error(scene, name):
    write_layer(scene / ("survey.gpkg" if name.endswith("gpkg") else "survey.shp"), POLYGONS, CLASSES)
    content = (scene / name).read_bytes()
    write(scene / name, content[: len(content) * 9 // 10 - 5])
    with pytest.raises(MaskwrightError, match="xport it again"):
        check(scene)


def test_another_format_under_the_name_of_a_geopackage_is_not_opened(scene):
    write(scene / "survey.gpkg", {"type": "FeatureCollection", "features": [feature({}, RINGS[0])]})
    with pytest.raises(MaskwrightError, match=r"not a sound \.gpkg"):
        check(scene)


def test_a_shapefile_gives_way_to_the_mask_that_was_made_from_it(scene):
    write_layer(scene / "plots.shp", POLYGONS, CLASSES)
    save_tiff(scene / "plots.tif", mask_of([("pool", (2, 2, 18, 14))], ["pool"]), **UTM)
    assert list(pixels(scene).values()) == [192]
    assert pixels(scene, masks="*.shp") == PIXELS


def test_layers_are_read_together_each_in_its_crs(scene):
    write_layer(scene / "survey.gpkg", POLYGONS[:1], {"class": ["pool"]}, layer="north")
    in_degrees = [polygon_wkb(moved(RINGS[1], "EPSG:4326"))]
    write_layer(scene / "survey.gpkg", in_degrees, {"Label": ["court"]}, "EPSG:4326", layer="south")
    assert pixels(scene) == PIXELS


def test_layers_without_classes_are_asked_about(scene):
    for name, polygon in zip(PIXELS, POLYGONS, strict=True):
        write_layer(scene / "survey.gpkg", [polygon], {}, layer=name)
    with pytest.raises(MaskwrightError, match="--class-field layer for pool, court"):
        check(scene)
    assert pixels(scene, class_field="layer") == PIXELS


def test_an_unusual_class_column_is_asked_about_and_each_answer_works(scene):
    write_layer(scene / "survey.shp", POLYGONS, {"id": [1, 2], "surface_type": ["pool", "court"], "size": [1.5, 2.0]})
    with pytest.raises(MaskwrightError, match=r"Pass --class-field surface_ty for pool, court; or.*--class-field none"):
        check(scene)
    assert pixels(scene, class_field="surface_ty") == PIXELS
    assert pixels(scene, class_field="Surface_Type") == PIXELS
    assert pixels(scene, class_field="none") == {"object": 392}
    with pytest.raises(MaskwrightError, match=r"field 'kind'.*surface_ty \(pool, court\)"):
        check(scene, class_field="kind")


def test_the_name_of_a_file_is_left_to_be_its_class(scene, noted):
    path = write_layer(scene / "survey.shp", POLYGONS, CLASSES)
    assert {shape.name for shape in read_drawings([path], "file").by_file[path].shapes} == {"object"}


def test_of_two_class_columns_the_usual_one_is_taken_and_the_other_named(scene):
    write_layer(scene / "survey.gpkg", POLYGONS, {"Type": ["pool", "court"], "Class": [4, 7]})
    assert pixels(scene) == {"4": 192, "7": 200}
    assert any("'Class'" in text and "Type (pool, court)" in text for text in check(scene).assumptions)


@pytest.mark.parametrize(
    ("column", "values", "expected"),
    [
        ("type", ["pool court"], True),
        ("type", ["pool", "court"], True),
        ("id", ["1 1 2 2"], True),
        ("DN", ["1 2"], True),
        ("water", ["0 1 1"], True),
        ("id", ["1 2 3"], False),
        ("osm_id", ["7 8", "7 8", "7"], False),
        ("name", ["plot1 plot2"], False),
        ("name", ["shadow shadow"], False),
        ("truncated", ["0 1 1 1"], False),
        ("share", ["1 1 1 0.4"], False),
        ("seen", ["2020-01-01 2020-01-01 2021-01-01"], False),
    ],
)
def test_which_columns_could_be_classes(column, values, expected):
    assert could_be_classes(column, [text.split() for text in values]) is expected


def test_a_missing_class_number_is_no_label(scene):
    write_layer(scene / "survey.gpkg", POLYGONS, {"class": [3, np.nan]})
    assert pixels(scene) == {"3": 192}
    assert check(scene).ignored_pixels == 200


def test_a_feature_without_a_geometry_is_mentioned_and_lines_and_points_are_drawn(scene):
    line = struct.pack("<BII4d", 1, 2, 2, *on_map(0.5, 0.5), *on_map(9.5, 0.5))
    point = struct.pack("<BI2d", 1, 1, *on_map(5.5, 5.5))
    both = struct.pack("<BII", 1, 7, 2) + line + point
    write_layer(scene / "survey.gpkg", [both, None], {"class": ["wall", "wall"]}, geometry_type="Unknown")
    assert pixels(scene) == {"wall": 11}
    assert "1 empty feature" in problems(check(scene), "shapes")[0].message


def test_an_open_ring_is_closed_and_a_surface_is_refused(scene):
    ring = np.array(RINGS[0][:4], "<f8")
    write_layer(scene / "survey.gpkg", [struct.pack("<BIII", 1, 3, 1, 4) + ring.tobytes()], {"class": ["pool"]})
    assert pixels(scene) == {"pool": 192}
    surface = struct.pack("<BII", 1, 15, 1) + POLYGONS[0]
    write_layer(scene / "survey.gpkg", [surface], {"class": ["pool"]}, geometry_type="Unknown")
    with pytest.raises(MaskwrightError, match="surface in three dimensions"):
        check(scene)


def test_only_shapefiles_and_geopackages_need_the_extra(scene, monkeypatch):
    write(scene / "survey.geojson", feature({"class": "pool"}, RINGS[0]))
    write_layer(scene / "survey.gpkg", POLYGONS, CLASSES)
    monkeypatch.setitem(sys.modules, "pyogrio", None)
    assert pixels(scene, masks="*.geojson") == {"pool": 192}
    with pytest.raises(MaskwrightError, match=r"need pyogrio.*\[geo\]"):
        check(scene, masks="*.gpkg")


def test_a_road_across_a_field_stays_on_top(tmp_path):
    road = [[0, 0], [2, 0], [32, 30], [32, 32], [30, 32], [0, 2]]
    save(tmp_path / "a.png", noise())
    write(
        tmp_path / "a.geojson", [feature({"class": "road"}, road), feature({"class": "field"}, corners((1, 1, 31, 31)))]
    )
    assert pixels(tmp_path)["road"] > 100


def test_holes_do_not_count_as_area(tmp_path):
    fence = feature({"class": "fence"}, corners((0, 0, 30, 30)))
    fence["geometry"]["coordinates"].append(corners((1, 1, 29, 29)))
    save(tmp_path / "a.png", noise())
    write(tmp_path / "a.geojson", [fence, feature({"class": "field"}, corners((0, 0, 20, 20)))])
    assert pixels(tmp_path) == {"fence": 116, "field": 361}


def test_a_corner_that_is_no_number_is_an_error(tmp_path):
    save(tmp_path / "a.png", noise())
    write(tmp_path / "a.geojson", feature({}, [[np.nan, 0], [9, 0], [9, 9]]))
    with pytest.raises(MaskwrightError, match="not a finite number"):
        check(tmp_path)


def test_features_of_several_files_and_crss_are_ordered_together(scene, noted):
    small = write_layer(scene / "small.shp", [polygon_wkb(ring_on_map((4, 4, 6, 6)))], {})
    large = write_layer(scene / "large.gpkg", [polygon_wkb(moved(RINGS[0], "EPSG:4326"))], {}, "EPSG:4326")
    labels = read_drawings([small, large]).by_file
    shapes = tuple(replace(shape, name=path.stem) for path, label in labels.items() for shape in label.shapes)
    with open_raster(scene / "scene.tif") as image:
        assert [shape.name for shape in fit_to_image(Label(small, shapes), image).shapes] == ["large", "small"]


def test_degrees_are_never_drawn_as_pixels(tmp_path):
    points = [GroundControlPoint(y, x, 15 + x / 4, 20 - y / 4) for x, y in corners((0, 0, 32, 32))]
    save_tiff(tmp_path / "radar" / "a.tif", noise(), gcps=points, crs="EPSG:4326")
    write(tmp_path / "radar" / "a.geojson", feature({}, corners((16, 13, 20, 18))))
    with pytest.raises(MaskwrightError, match="only control points"):
        check(tmp_path / "radar")
    save(tmp_path / "photo" / "a.png", noise())
    write(tmp_path / "photo" / "a.geojson", feature({}, corners((15.1, 20.1, 15.2, 20.2))))
    with pytest.raises(MaskwrightError, match="seems to be in degrees"):
        check(tmp_path / "photo")


@pytest.mark.slow
@pytest.mark.lowest
@pytest.mark.parametrize(
    ("name", "image", "raster", "labelled"),
    [
        ("landsat", "LE70220492002106EDC00_stack.gtif", "training_data.gtif", 718),
        ("landsat-bands", "lsat7_2000_10.tif", "landsat96_labelled_pixels.tif", 2121),
    ],
)
def test_real_shapefiles_agree_with_their_rasters(real_data, name, image, raster, labelled):
    folder = real_data / "formats" / name
    (ours,) = understood(folder, images=image, masks="*.shp", class_field="id")[1].values()
    with rasterio.open(folder / raster) as file:
        theirs = file.read(1, masked=True).filled(0)
    drawn = (ours > 0) & (ours < 255)
    assert drawn.sum() == labelled
    np.testing.assert_array_equal(ours[drawn], theirs[drawn])


def test_a_real_geopackage_has_its_polygons_and_classes(real_data, noted):
    folder = real_data / "formats" / "geopackage"
    (label,) = read_drawings([folder / "train.gpkg"]).by_file.values()
    assert len(label.shapes) == 17
    assert list(pixels(folder)) == ["1", "2", "3", "4", "5"]
