"""Predicting and scoring slides. The network is a stand-in that tells tumour from the rest by its colour."""

import csv
import io
import json
import shutil
import threading
from itertools import product

import numpy as np
import pytest
import shapely
import tifffile
import zarr
from rasterio import features
from scipy import ndimage
from slide_files import GLASS, STROMA, TUMOUR, write_slide

import maskwright
from maskwright.apps.serve.answers import Answerer
from maskwright.data.infer.pairing import match_names
from maskwright.errors import MaskwrightError
from maskwright.inference import model
from maskwright.inference.measurements import ObjectMeter
from maskwright.inference.postprocessing import PostProcessing
from maskwright.inference.predictor import Predictor
from maskwright.inference.watershed import InstanceFinder
from maskwright.io import scratch, tracing
from maskwright.io.raster import ArrayRaster
from maskwright.schema.classes import Class, Classes, display_color
from maskwright.schema.spec import Bands
from maskwright.schema.window import Window
from maskwright.scoring import slides as scoring

SIDE, SQUARE = 1501, 128


def classes_named(*names):
    items = tuple(Class(name=name, value=value, color=display_color(value)) for value, name in enumerate(names))
    return Classes(items=items, table={value: value for value in range(len(names))})


@pytest.fixture
def stand_in(trained, config, monkeypatch, tmp_path):
    """Gives the run, and the tiles that its network gets."""

    def make(microns=1.0, classes=("background", "Tumor"), bands=3, combinations=None, dark=110):
        tiles = []

        def forward(pixels):
            tiles.append(pixels)
            darkness = (dark - pixels[..., bands // 2].astype(np.float32)) / 10
            return np.stack([-darkness, darkness])

        own = config.replace(
            model=config.model.replace(tile=64, overlap=8, microns=microns),
            classes=classes_named(*classes).replace(combinations=combinations),
            bands=Bands(count=bands, dtype="uint8", chosen=tuple(range(bands))),
            mean=(128.0,) * bands,
            std=(64.0,) * bands,
            training=None,
            temperature=None,
        )
        shutil.copytree(trained[1] / "model", tmp_path / "model", dirs_exist_ok=True)
        own.save(tmp_path / "model/model.json")
        monkeypatch.setattr(model, "_open", lambda *_: model.OpenModel(Predictor(own, forward), None))
        return tmp_path / "model", tiles

    return make


@pytest.fixture
def slide(tmp_path):
    """Its path, and what each pixel is."""
    (tmp_path / "data").mkdir()
    kinds = write_slide(tmp_path / "data/a.svs", SIDE, square=SQUARE, tissue=0.2)
    return tmp_path / "data/a.svs", kinds.repeat(SQUARE, 0).repeat(SQUARE, 1)[:SIDE, :SIDE]


def levels_of(path):
    with tifffile.TiffFile(path) as tiff:
        return [level.asarray() for level in tiff.series[0].levels]


def rows_of(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


def drawn(path, shape, value=lambda properties: 1):
    found = json.loads(path.read_text())["features"]
    assert all(shapely.geometry.shape(one["geometry"]).is_valid for one in found)
    return features.rasterize([(one["geometry"], value(one["properties"])) for one in found], shape), found


def test_a_mask_lines_up_with_each_level_and_only_tissue_is_predicted(stand_in, slide, tmp_path):
    (run, tiles), (path, kinds), out = stand_in(), slide, tmp_path / "out"
    result = maskwright.predict(run, path, out=out, areas=True, confidence=True, overlays=True, summary=True)
    assert result.masks == (out / "a.ome.tif",)
    assert sum(tile[..., 0].size for tile in tiles) < 0.5 * (SIDE / 4) ** 2

    masks = levels_of(out / "a.ome.tif")
    for mask, image in zip(masks, levels_of(path), strict=True):
        np.testing.assert_array_equal(mask, image[..., 1] < 110)
    with tifffile.TiffFile(out / "a.ome.tif") as tiff:
        pixels = tifffile.xml2dict(tiff.ome_metadata)["OME"]["Image"]["Pixels"]
    assert (pixels["PhysicalSizeX"], pixels["PhysicalSizeXUnit"]) == (0.25, "µm")

    polygons, found = drawn(out / "polygons/a.geojson", kinds.shape)
    np.testing.assert_array_equal(polygons, kinds == TUMOUR)
    assert len(found) == ndimage.label(kinds == TUMOUR)[1]
    assert found[0]["properties"]["objectType"] == "annotation"
    assert found[0]["properties"]["classification"]["name"] == "Tumor"
    areas = rows_of(out / "areas.csv")
    assert [int(row["pixels"]) for row in areas] == np.bincount(masks[0].ravel()).tolist()
    assert float(areas[1]["square_microns"]) == masks[0].sum() / 16
    assert levels_of(out / "confidence/a.ome.tif")[0][kinds == GLASS].min() == 100
    assert rows_of(out / "images.csv")[0]["flagged"] == "True"

    tiles.clear()
    assert maskwright.predict(run, path.parent, out=out, areas=True).skipped == 1
    assert not tiles
    np.testing.assert_array_equal(maskwright.load(run).predict(path), masks[0])


def test_objects_are_whole_detections_and_small_ones_go(stand_in, slide, tmp_path, monkeypatch):
    monkeypatch.setattr(scratch, "CELL", 48)
    (run, _), (path, kinds), out = stand_in(), slide, tmp_path / "out"
    maskwright.predict(run, path, out=out, objects=True, overlays=True, min_size=2 * (SQUARE // 4) ** 2 + 1)
    regions = ndimage.label(kinds == TUMOUR, np.ones((3, 3)))[0]
    expected = ndimage.label(regions * (np.bincount(regions.ravel()) > 2 * SQUARE**2)[regions], np.ones((3, 3)))[0]
    assert 0 < expected.max() < regions.max()

    np.testing.assert_array_equal(levels_of(out / "objects/a.ome.tif")[0], expected)
    polygons, found = drawn(out / "polygons/a.geojson", kinds.shape, lambda one: one["measurements"]["Object"])
    np.testing.assert_array_equal(polygons, expected)
    assert [one["properties"]["objectType"] for one in found] == ["detection"] * expected.max()
    for number, row in enumerate(rows_of(out / "objects.csv"), 1):
        assert (float(row["y"]), float(row["x"])) == pytest.approx(ndimage.center_of_mass(expected == number))
        assert (float(row["area"]), row["unit"]) == ((expected == number).sum() / 16, "um")


def test_objects_in_pieces_of_tissue_are_measured_as_in_one_image(monkeypatch):
    monkeypatch.setattr(scratch, "CELL", 8)
    mask = (np.random.default_rng(0).random((60, 70)) < 0.4).astype(np.int16)
    pieces = [Window(0, 0, 16, 24), Window(0, 40, 8, 30), Window(8, 62, 30, 8), Window(40, 8, 20, 24)]
    mask *= features.rasterize([shapely.box(x, y, x + w, y + h) for y, x, h, w in pieces], mask.shape) > 0

    def measured(glass, windows):
        with InstanceFinder(ArrayRaster(mask), 0, glass) as finder:
            for window in windows:
                finder.add(window, mask[window.slices])
            meter = ObjectMeter(mask.shape, finder.find(), 0)
            for window, indices, numbers in finder.strips():
                meter.add(window, numbers, indices, ())
        found = meter.finish()
        return sorted(np.column_stack([found.centres, found.pixels, found.edge_steps]).round(6).tolist())

    assert measured(0, pieces) == measured(None, [Window(0, 0, *mask.shape)])


def test_glass_gets_no_class_from_a_model_without_a_background(stand_in, slide):
    (run, _), (path, kinds) = stand_in(classes=("Stroma", "Tumor")), slide
    mask = maskwright.load(run).predict(path)
    np.testing.assert_array_equal(mask[kinds != GLASS], kinds[kinds != GLASS] - 1)
    assert (mask[kinds == GLASS] == 255).mean() > 0.97


def test_each_of_overlapping_classes_gets_a_pyramid(stand_in, slide, tmp_path):
    (run, _), (path, kinds), out = stand_in(classes=("Stroma", "Tumor"), combinations=((), (1,))), slide, tmp_path / "o"
    maskwright.predict(run, path, out=out, areas=True, overlays=True, objects=True, confidence=True)
    stroma, tumour = (levels_of(out / name / "a.ome.tif")[0] for name in ("Stroma", "Tumor"))
    np.testing.assert_array_equal(tumour, 255 * (kinds == TUMOUR))
    assert ((stroma > 0) == (kinds == STROMA)).mean() > 0.99
    assert [int(row["pixels"]) for row in rows_of(out / "areas.csv")] == [(stroma > 0).sum(), (tumour > 0).sum()]
    polygons, _ = drawn(out / "polygons/a.geojson", kinds.shape, lambda one: len(one["classification"]["name"]))
    np.testing.assert_array_equal(polygons, (stroma > 0) * len("Stroma") + (tumour > 0) * len("Tumor"))
    scored, evaluated = maskwright.score(out, path.parent), maskwright.evaluate(run, path.parent)
    assert [one.iou for one in scored.classes if one.name == "Tumor"] == [1]
    assert scored.classes == evaluated.classes


def test_the_server_answers_for_a_slide_and_paint_refuses_one(stand_in, slide, tmp_path):
    (run, _), (path, kinds) = stand_in(), slide
    answerer = Answerer(model.open_model(run, "cpu", model.ModelOptions()).predictor)

    def answer(kind):
        return answerer.answer(io.BytesIO(path.read_bytes()), path.name, kind, PostProcessing(), (), threading.Event())

    np.testing.assert_array_equal(levels_of(io.BytesIO(answer("mask").content))[0], kinds == TUMOUR)
    assert answer("json").areas[1]["pixels"] == (kinds == TUMOUR).sum()
    with pytest.raises(MaskwrightError, match="cannot be painted"):
        maskwright.paint(path.parent, out=tmp_path / "strokes")


def test_the_masks_of_real_slides_line_up_at_each_level(stand_in, real_data, tmp_path):
    def best_shift(mask, image, dark=110):
        agreement = {
            shift: (np.roll(mask, shift, (0, 1)) == (image < dark)).mean() for shift in product((-1, 0, 1), repeat=2)
        }
        return max(agreement, key=agreement.get)

    slide = real_data / "formats/slides/cmu-1-small-region.svs"
    (written,) = maskwright.predict(stand_in()[0], slide, out=tmp_path / "slides").masks
    green = tifffile.imread(slide)[..., 1]
    assert [best_shift(*pair) for pair in zip(levels_of(written), (green, green[2::4, 2::4]), strict=True)] == [
        (0, 0)
    ] * 2

    folder = real_data / "formats/ome-zarr"
    for written in maskwright.predict(stand_in(0.25, bands=1, dark=25)[0], folder, out=tmp_path / "zarr").masks:
        mask, image = (zarr.open_group(one, mode="r") for one in (written, folder / written.name))
        assert [best_shift(mask[level][0, 0, 0], image[level][0, 0, 0], 25) for level in "012"] == [(0, 0)] * 3


@pytest.mark.parametrize("objects", [False, True])
def test_score_and_evaluate_agree_and_count_the_pixels_of_level_0(stand_in, slide, tmp_path, objects, monkeypatch):
    (run, _), (path, kinds), out = stand_in(microns=2.6), slide, tmp_path / "out"
    maskwright.predict(run, path, out=out, objects=objects)
    mask = (levels_of(out / "a.ome.tif")[0] > 0) & (kinds != GLASS)
    iou = (mask & (kinds == TUMOUR)).sum() / (mask | (kinds == TUMOUR)).sum()
    assert iou < 0.99
    for most, tolerance in ((1 << 26, 1e-6), (1 << 16, 0.02)):
        monkeypatch.setattr(scoring, "_MAX_SCORED_PIXELS", most)
        scored = maskwright.score(out, path.parent, objects=objects)
        evaluated = maskwright.evaluate(run, path.parent, objects=objects)
        assert (scored.classes, scored.objects) == (evaluated.classes, evaluated.objects)
        assert scored.classes[1].iou == pytest.approx(iou, abs=tolerance)
        assert [one.pixels for one in scored.classes] == [(kinds == STROMA).sum(), (kinds == TUMOUR).sum()]


def test_the_polygons_of_a_slide_are_read_back_as_its_labels(stand_in, slide, tmp_path):
    (run, _), (path, _), out = stand_in(microns=2.6), slide, tmp_path / "out"
    maskwright.predict(run, path, out=out)
    shutil.copy(out / "polygons/a.geojson", path.parent)
    assert maskwright.score(out, path.parent, unannotated="background").miou == 1


def test_a_blank_slide_gets_no_verdict(stand_in, tmp_path):
    description = "Aperio Image Library\n600x600|MPP = 0.5"
    tifffile.imwrite(
        tmp_path / "a.svs",
        np.full((600, 600, 3), 240, np.uint8),
        tile=(256, 256),
        description=description,
        metadata=None,
    )
    maskwright.predict(stand_in()[0], tmp_path / "a.svs", out=tmp_path / "out", summary=True, objects=True)
    assert rows_of(tmp_path / "out/images.csv")[0]["flagged"] == ""
    assert [level.any() for level in levels_of(tmp_path / "out/a.ome.tif")] == [False, False]


def test_a_model_without_a_pixel_size_says_what_it_assumes_and_takes_one(stand_in, tmp_path, capsys, monkeypatch):
    write_slide(tmp_path / "a.svs", 1024, square=256, tissue=0.3)
    (run, tiles), out = stand_in(microns=None), tmp_path / "out"
    maskwright.predict(run, tmp_path / "a.svs", out=out)
    assert "full size, 0.25 µm per pixel" in " ".join(capsys.readouterr().err.split())
    full, at_full_size = levels_of(out / "a.ome.tif")[0], len(tiles)
    monkeypatch.setattr("maskwright.inference.slides.MAX_PLAIN_PIXELS", 1000**2)
    with pytest.raises(MaskwrightError, match=r"--mpp 0\.25"):
        maskwright.predict(run, tmp_path / "a.svs", out=out)
    for flags in ({"mpp": 0.7}, {"mpp": 0.7, "spacing": 0.1}):
        tiles.clear()
        maskwright.predict(run, tmp_path / "a.svs", out=out, **flags)
        mask = levels_of(out / "a.ome.tif")[0]
        assert 0 < len(tiles) < at_full_size / 2
        assert (mask == full).mean() > 0.99
        np.testing.assert_array_equal(drawn(out / "polygons/a.geojson", mask.shape)[0], mask)
    with pytest.raises(MaskwrightError, match="--format coco cannot"):
        maskwright.predict(run, tmp_path / "a.svs", out=tmp_path / "other", format="coco", mpp=0.25)


@pytest.mark.parametrize("version", [2, 3])
def test_an_ome_zarr_gets_a_label_image_with_its_scales(stand_in, tmp_path, version):
    image = np.full((1, 701, 530), 200, np.uint8)
    image[:, 100:600, 40:520] = 20
    axes = [{"name": "c", "type": "channel"}, *({"name": one, "type": "space", "unit": "micrometer"} for one in "yx")]
    steps = [[{"type": "scale", "scale": [1, 0.5 * 2**level, 0.5 * 2**level]}] for level in range(3)]
    datasets = [{"path": str(level), "coordinateTransformations": step} for level, step in enumerate(steps)]
    scales = {"multiscales": [{"axes": axes, "datasets": datasets}]}
    attributes = {"ome": scales} if version == 3 else scales
    group = zarr.create_group(tmp_path / "a.ome.zarr", zarr_format=version, attributes=attributes)
    for level in range(3):
        pixels = image[:, :: 2**level, :: 2**level]
        group.create_array(str(level), shape=pixels.shape, dtype=pixels.dtype)[:] = pixels

    run, _ = stand_in(bands=1)
    for overwrite, skipped in ((False, 0), (False, 1), (True, 0)):
        result = maskwright.predict(run, tmp_path / "a.ome.zarr", out=tmp_path / "out", overwrite=overwrite)
        assert result.skipped == skipped
    mask = zarr.open_group(tmp_path / "out/a.ome.zarr", mode="r")
    written = mask.attrs["ome"] if version == 3 else mask.attrs
    assert (written["multiscales"][0]["axes"], written["multiscales"][0]["datasets"]) == (axes, datasets)
    assert written["image-label"]["properties"][1] == {"label-value": 1, "class": "Tumor"}
    for level in "012":
        np.testing.assert_array_equal(mask[level][:], group[level][:] < 110)
    with pytest.raises(MaskwrightError, match="is an input"):
        maskwright.predict(run, tmp_path / "a.ome.zarr", out=tmp_path, overwrite=True)


@pytest.mark.parametrize("smoothing", [0, 1, 3])
def test_polygons_are_valid_and_whole_across_cells(smoothing, monkeypatch):
    monkeypatch.setattr(scratch, "CELL", 16)
    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(70, 90)), smoothing)
    mask = np.digitize(noise / noise.std(), [-1.5, -0.6]).astype(np.int32)
    sparse = scratch.SparseScratch(Window(0, 0, *mask.shape), np.zeros((), np.int32))
    sparse.write(sparse.whole, mask)
    polygons = [(shapely.Polygon(rings[0], rings[1:]), value) for value, rings in tracing.trace(sparse)]
    sparse.close()
    assert all(polygon.is_valid for polygon, _ in polygons)
    assert len(polygons) == sum(ndimage.label(mask == value)[1] for value in (1, 2))
    np.testing.assert_array_equal(features.rasterize(polygons, mask.shape), mask)


@pytest.mark.parametrize("objects", [False, True])
def test_classes_that_overlap_each_get_a_pyramid_and_polygons(stand_in, slide, tmp_path, monkeypatch, objects):
    (run, _), (path, _), out = stand_in(microns=4.0), slide, tmp_path / "out"
    plain = model._open().predictor
    classes = classes_named("background", "tissue", "Tumor")
    classes = classes.replace(items=classes.items[1:], table={}, combinations=((),), nested=True)
    both = Predictor(
        plain.config.replace(classes=classes), lambda pixels: plain.forward(pixels) * [[[0]], [[1]]] + [[[9]], [[0]]]
    )
    monkeypatch.setattr(model, "_open", lambda *_: model.OpenModel(both, None))
    written = maskwright.predict(run, path, out=out, areas=True, overlays=True, objects=objects).masks
    label_map, *masks = (levels_of(one)[0] for one in written)
    assert [one.parent.name for one in written] == ["out", "tissue", "Tumor"]
    assert 0 < masks[1].sum() < masks[0].sum() < masks[0].size * 255
    for value, (mask, row) in enumerate(zip(masks, rows_of(out / "areas.csv"), strict=True), 1):
        np.testing.assert_array_equal(mask, 255 * (label_map >= value))
        assert int(row["pixels"]) == np.count_nonzero(mask)
    polygons, _ = drawn(
        out / "polygons/a.geojson", label_map.shape, lambda one: 1 + (one["classification"]["name"] == "Tumor")
    )
    np.testing.assert_array_equal(polygons, label_map)


def test_an_ome_tiff_pairs_with_the_name_that_qupath_gives_its_objects(tmp_path):
    images, label = [tmp_path / "a.ome.tif", tmp_path / "b.ome.tif"], tmp_path / "a.geojson"
    assert match_names([label], images, tmp_path) == {label: images[:1]}
