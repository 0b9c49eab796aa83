"""Labels of whole slides: QuPath's GeoJSON, masks and OME-Zarr's own, and training on them."""

import json

import numpy as np
import pytest
import shapely
from helpers import noise, save
from shapely import box
from slide_files import GLASS, TUMOUR, annotation, write_slide
from spec_checks import assert_spec_reads_as_folder
from zarr_files import write_zarr

import maskwright
from maskwright.data.reading import read_catalog
from maskwright.io.sample_reader import SampleReader
from maskwright.schema.catalog import DataError, DataOptions
from maskwright.schema.classes import IGNORE
from maskwright.training.slides import in_pieces

REGION, TUMOR = annotation(box(100, 100, 400, 400), "Region*"), annotation(box(150, 150, 250, 250), "Tumor")


def slide_with(folder, *features, name="a"):
    write_slide(folder / f"{name}.svs", 512, square=64, tissue=1, seed=ord(name))
    (folder / f"{name}.geojson").write_text(json.dumps(features))
    return folder


def pixels(folder, **flags):
    result = maskwright.check(folder, **flags)
    assert result.ok
    return {one.name: one.pixels for one in result.classes}


def test_a_region_bounds_what_is_labelled(tmp_path):
    ring = box(150, 150, 250, 250).difference(box(180, 180, 200, 200))
    across_the_edge = shapely.MultiPolygon([ring, box(380, 100, 450, 110)])
    features = REGION, annotation(across_the_edge, "Tumor"), annotation(box(300, 300, 350, 350), "Ignore*")
    cell = annotation(box(110, 110, 120, 120), "Positive", "cell")
    tumor = 100**2 - 20**2 + 200
    folder = tmp_path / "data"
    folder.mkdir()
    assert pixels(slide_with(folder, *features, cell)) == {"background": 300**2 - 50**2 - tumor, "Tumor": tumor}
    assert read_catalog(folder, DataOptions()).classes.items[1].color == "#c80000"
    assert_spec_reads_as_folder(folder, tmp_path / "spec.yaml")


def test_an_unclassified_rectangle_around_annotations_of_qupath_0_2_is_asked_about(tmp_path):
    def old(feature, **properties):
        return feature | {"id": "PathAnnotationObject", "properties": {"isLocked": False, **properties}}

    tumor = old(TUMOR, classification={"name": "Tumor", "colorRGB": -3670016})
    slide_with(tmp_path, old(REGION), tumor, annotation(box(300, 300, 350, 350), "Stroma"))
    with pytest.raises(DataError, match="unclassified rectangles"):
        maskwright.check(tmp_path)
    drawn = {"Stroma": 50**2, "Tumor": 100**2}
    assert pixels(tmp_path, unannotated="skip") == drawn
    assert pixels(tmp_path, unannotated="background") == {"background": 300**2 - 100**2 - 50**2, **drawn}


def test_detections_are_the_labels_of_the_annotation_around_them(tmp_path):
    cells = [annotation(box(left, 120, left + 10, 130), None, "detection") for left in (110, 200)]
    slide_with(tmp_path, annotation(box(100, 100, 400, 400), None), *cells)
    assert pixels(tmp_path) == {"background": 300**2 - 200, "object": 200}


def test_without_a_region_the_rest_of_a_slide_is_asked_about(tmp_path):
    slide_with(tmp_path, TUMOR, annotation(box(300, 300, 350, 350), "Stroma"))
    with pytest.raises(DataError, match="--unannotated background"):
        maskwright.check(tmp_path)
    drawn = {"Stroma": 50**2, "Tumor": 100**2}
    assert pixels(tmp_path, unannotated="skip") == drawn
    assert pixels(tmp_path, unannotated="background") == {"background": 512**2 - 12_500, **drawn}
    slide_with(tmp_path, REGION, name="b")
    assert pixels(tmp_path, unannotated="skip") == {"background": 300**2, **drawn}


def test_annotations_of_a_larger_slide_are_refused(tmp_path):
    slide_with(tmp_path, annotation(box(0, 0, 2000, 2000), "Region*"), annotation(box(400, 400, 1500, 900), "Tumor"))
    with pytest.raises(DataError, match="its slide is 512x512"):
        maskwright.check(tmp_path)


def test_the_labels_inside_an_ome_zarr_are_its_own(tmp_path):
    mask = np.zeros((40, 40, 1), np.uint8)
    mask[:10] = 3
    named = {"image-label": {"properties": [{"label-value": 3, "class": "nucleus"}]}}
    for seed, name in enumerate("ab"):
        write_zarr(tmp_path / f"{name}.ome.zarr", noise(seed, (40, 40)))
        write_zarr(tmp_path / f"{name}.ome.zarr/labels/nuclei", mask, **named)
    assert pixels(tmp_path) == {"background": 2400, "nucleus": 800}


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slide")
    return folder, write_slide(folder / "a.svs", 8192, square=256, tissue=0.25)


def test_the_counts_of_a_large_slide_are_close_from_shapes_and_from_a_small_mask(large, tmp_path, monkeypatch):
    monkeypatch.setattr("maskwright.data.survey.MAX_EXACT_PIXELS", 1 << 20)
    folder, kinds = large
    tumor = (kinds == TUMOUR).sum() * 256**2
    assert pixels(folder) == pytest.approx({"background": 4096**2 - tumor, "Tumor": tumor}, rel=0.01)
    (tmp_path / "a.svs").write_bytes((folder / "a.svs").read_bytes())
    save(tmp_path / "a_mask.png", (kinds == TUMOUR).astype(np.uint8).repeat(4, 0).repeat(4, 1))
    assert list(pixels(tmp_path).values()) == pytest.approx([8192**2 - tumor, tumor], rel=0.01)


def test_pieces_hold_each_label_once_on_its_pixels_and_little_glass(large):
    folder, kinds = large
    catalog = read_catalog(folder, DataOptions())
    seen = {split: np.zeros((1024, 1024), bool) for split in ("train", "val", "gap")}
    for piece in in_pieces(catalog, 2.0, None).samples:
        with SampleReader.of(piece, catalog.classes, catalog.bands) as reader:
            colours, labels = reader.read()
        assert ((colours[..., 0] < 175) == (labels == 1))[labels != IGNORE].mean() > 0.99
        assert (kinds.repeat(32, 0).repeat(32, 1)[piece.window.slices] == GLASS).mean() < 0.5
        seen[piece.split][piece.window.slices] |= labels != IGNORE
    assert np.array_equal(sum(seen.values()), (kinds != GLASS).repeat(32, 0).repeat(32, 1))
    assert seen["train"].sum() > seen["val"].sum() > 0


@pytest.mark.slow
def test_the_level_follows_the_structures_and_can_be_set(tmp_path, large):
    def planned(folder, **changes):
        return maskwright.train(folder, model="tiny", steps=1000, dry_run=True, set=changes).plan

    write_slide(tmp_path / "a.svs", 3072, square=32, tissue=0.9)
    assert planned(tmp_path).model.microns == 0.25
    plan = planned(large[0])
    assert (plan.model.microns, plan.model.downsample) == (0.5, 2)
    assert "0.5 microns a pixel" in plan.reasons["level"]
    assert planned(large[0], **{"model.microns": "4"}).model.downsample == 16


@pytest.mark.slow
def test_slides_of_two_magnifications_train_together(tmp_path):
    (tmp_path / "data").mkdir()
    write_slide(tmp_path / "data/a.svs", 2048, square=256, tissue=0.6)
    write_slide(tmp_path / "data/b.svs", 1024, square=128, tissue=0.6, microns=0.5, seed=1)
    small = {"model.microns": 2, "stages.detail.crop": 32}
    result = maskwright.train(tmp_path / "data", out=tmp_path / "run", model="tiny", steps=80, set=small)
    assert result.scores.held_out
    assert result.scores.miou > 0.8


def test_qupaths_coordinates_are_not_said_to_be_on_a_map(tmp_path):
    assert "CRS" not in str(maskwright.check(slide_with(tmp_path, REGION, TUMOR)))
