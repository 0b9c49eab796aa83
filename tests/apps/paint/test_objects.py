"""Objects in a painting: loading them, editing them, and how `check` and `train` read them."""

import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import blob_set, noise, problems, save, write
from paint_client import outline_of
from scipy import ndimage

import maskwright
from maskwright import MaskwrightError
from maskwright.api import paint as command
from maskwright.apps.paint import loading
from maskwright.cli import main
from maskwright.data.reading import read_catalog
from maskwright.io.sample_reader import SampleReader
from maskwright.planning.profile import profile_of
from maskwright.schema.catalog import DataOptions
from maskwright.schema.classes import IGNORE

MODEL_OF_OBJECTS = Path(__file__).parents[2] / "promises/format2/objects"


@pytest.fixture
def paint(monkeypatch, tmp_path):
    """`paint`, up to where it would serve."""
    monkeypatch.setattr(command, "_serve", lambda *_: None)
    return lambda images, **options: maskwright.paint(images, out=tmp_path / "painted", port=0, **options)


def square(client, number, left, top, side=6):
    corners = [(left, top), (left + side, top), (left + side, top + side), (left, top + side)]
    return client.stroke(number, *corners, tool="polygon")["made"].get("objects")


def read(client, **options):
    catalog = read_catalog(client.out, DataOptions(**options))
    with SampleReader.of(catalog.samples[0], catalog.classes, catalog.bands) as reader:
        return catalog, reader.labels(), reader.numbers(reader.image.whole, reader.labels())


def are_same_objects(first, second):
    pairs = np.unique(np.stack([first.ravel(), second.ravel()]), axis=1)
    return len(pairs.T) == len(np.unique(first)) == len(np.unique(second)) and ((first > 0) == (second > 0)).all()


def test_numbered_masks_are_corrected_object_by_object(start, paint, tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "_PATCH_SIDE", 25)
    truth = np.zeros((60, 72), np.uint16)
    truth[10:20, 10:20], truth[10:20, 20:30], truth[30:40, 10:40], truth[50:55, 60:65] = 700, 2, 3, 9
    images = save(tmp_path / "cells/a.png", noise(0, truth.shape)).parent
    paint(images, masks=save(tmp_path / "masks/a.png", truth).parent, objects=True)
    client = start(images, classes=0)
    assert are_same_objects(client.objects(), truth)
    left, right, long, speck = (
        client.ask("GET /object", x=x, y=y) for x, y in [(12, 12), (22, 12), (12, 32), (61, 51)]
    )
    assert (long["window"], client.ask("GET /object", x=1, y=1)["object"]) == ([30, 10, 10, 30], 0)

    client.act("merge-objects", objects=[left["object"], right["object"]])
    assert "all the way" in client.act("split-object", object=long["object"], points=[(20, 25), (20, 35)])["detail"]
    client.act("split-object", object=long["object"], points=[(20, 25), (20, 45)])
    assert client.act("delete-object", object=speck["object"])["objects"] == 3
    truth[truth == 2], truth[30:40, 10:20], truth[truth == 9] = 700, 4, 0
    catalog, labels, numbers = read(client)
    assert (catalog.objects, are_same_objects(numbers, truth)) == (3, True)
    np.testing.assert_array_equal(labels, truth > 0)


def test_a_split_gives_two_objects_whatever_crumbs_it_cuts_and_parts_what_was_merged(start):
    client, comb = start(), np.zeros((60, 72), bool)
    comb[10:30, 10:15] = comb[10:20, 10:40] = comb[22, 10:18] = True
    (first,) = client.act("outline", number=1, patch=outline_of(comb))["made"]["objects"]
    state = client.act("split-object", object=first, points=[(16, 0), (16, 40)])
    assert (state["objects"], ((client.objects() > 0) == comb).all()) == (2, True)
    client.act("undo")
    client.act("merge-objects", objects=[first, *square(client, 2, 50, 10)])
    assert client.act("split-object", object=first, points=[(45, 0), (45, 40)])["objects"] == 2
    np.testing.assert_array_equal(client.objects() == first, comb)


def test_a_few_polygons_are_regions_and_many_are_instances_with_the_rest_unlabelled(start, tmp_path):
    client = start()
    client.stroke(1, (5, 50), (60, 50))
    for place in range(3):
        square(client, 2, 6 * place, 10)
    assert (read(client)[0].objects, read(client, objects=True)[0].objects) == (None, 3)
    for place in range(3, 11):
        square(client, 2, 6 * place, 10)
    (warning,) = problems(maskwright.check(client.out), "objects")
    assert "named `background`" in warning.message

    client.act("class", number=1, name="background")
    client.stroke(2, (30, 30))
    assert square(client, 1, 0, 30) is None
    catalog, labels, numbers = read(client)
    assert (catalog.objects, read(client, objects=False)[0].objects) == (11, None)
    assert (labels[0, 0], labels[30, 30], numbers[30, 30], numbers[50, 10]) == (IGNORE, 1, IGNORE, 0)
    assert numbers[12, 3:66:6].tolist() == list(range(1, 12))
    assert profile_of(catalog).is_sparse
    maskwright.check(client.out, write_spec=tmp_path / "spec.yaml")
    assert maskwright.check(tmp_path / "spec.yaml").objects == 11


@pytest.mark.parametrize("folder", ["predicted", "predicted/objects"])
def test_what_predict_wrote_is_loaded_as_its_objects_and_as_model_made(start, paint, tmp_path, folder):
    image = Path(shutil.copy(MODEL_OF_OBJECTS / "image.png", write(tmp_path / "cells/.keep", "").parent))
    maskwright.predict(MODEL_OF_OBJECTS / "model", image, out=tmp_path / "predicted", objects=True)
    paint(image.parent, masks=tmp_path / folder)
    client, model = start(image.parent, classes=0), maskwright.load(MODEL_OF_OBJECTS / "model")
    assert are_same_objects(client.objects(), model.objects(image))
    state = client.ask("GET /state")
    assert state["painted"] == {client.image: ["model"]}
    assert [one["name"] for one in state["classes"]] == [one.name for one in model.classes]


def test_accepting_from_a_model_of_objects_gives_each_once_and_whole(start, tmp_path):
    image = Path(shutil.copy(MODEL_OF_OBJECTS / "image.png", write(tmp_path / "cells/.keep", "").parent))
    model = maskwright.load(MODEL_OF_OBJECTS / "model")
    client, expected = start(image.parent, classes=0, predictor=model._predictor), model.objects(image)
    client.act("accept", window=[0, 0, 64, 64])
    assert are_same_objects(client.objects(), expected)
    client.act("undo")
    client.act("outline", number=2, patch=outline_of(ndimage.binary_erosion(expected == 1)))
    through_one = int(ndimage.center_of_mass(expected == 2)[1])
    assert client.act("accept", window=[0, 0, 64, through_one])["objects"] < expected.max()
    assert client.act("accept", window=[0, 0, 99, 99])["objects"] == expected.max()


def test_a_thin_stroke_shows_on_an_object_however_far_the_view_is_zoomed_out(start):
    client = start()
    square(client, 3, 0, 0, side=50)
    client.stroke(1, (5, 21), (40, 21), width=1)
    assert client.ink(level=3)[1:4, 2].tolist() == [3, 1, 3]


def test_errors_in_the_masks_come_before_any_file_and_their_advice_works(paint, tmp_path):
    data = blob_set(tmp_path / "data", 3)
    write(data / "masks/s0n1.png", "damaged")
    with pytest.raises(MaskwrightError, match="--skip-bad"):
        paint(data, masks="masks")
    assert not (tmp_path / "painted").exists()
    assert paint(data, masks="masks", skip_bad=True).images == 2


def test_advice_on_a_flag_that_paint_lacks_leads_through_a_spec(paint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = blob_set(tmp_path / "data", 3)
    shutil.copytree(data / "images", data / "enhanced")
    with pytest.raises(MaskwrightError, match="Only `check` takes --images") as caught:
        paint(data, masks="masks")
    advised = str(caught.value).partition("add it to `maskwright ")[2].partition("`")[0]
    assert main([*shlex.split(advised), "--images", "images"]) == 0
    assert paint(data, masks="labels.yaml").images == 3
