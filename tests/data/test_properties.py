"""What must hold for generated sets in every form of label."""

import itertools
import re
import shlex

import label_forms
import numpy as np
import pytest
from helpers import cli, save, write
from label_forms import NAMED_FORMS, UNNAMED_BINARY_FORMS, Scenes

import maskwright
from maskwright import MaskwrightError
from maskwright.data.reading import read_catalog
from maskwright.schema.catalog import DataOptions
from maskwright.support.cache import ArrayCache
from maskwright.training.store import PixelStore, whole_blocks

pytestmark = pytest.mark.slow

NAMES = ["pond", "bush", "roof"]
ORDERS = list(itertools.permutations(NAMES))


def name_of(form):
    return form.__name__


def plain(name):
    return name.strip("_")


def written(folder, form, scenes):
    form(scenes, folder)
    return folder


@pytest.fixture(scope="module")
def named_sets(tmp_path_factory):
    """The same scenes in each form, each of which numbers the classes in an order of its own."""
    scenes = Scenes.random(1, NAMES)
    orders = zip(NAMED_FORMS, itertools.cycle(ORDERS))
    return scenes, {form: written(tmp_path_factory.mktemp("set"), form, scenes.in_order(o)) for form, o in orders}


@pytest.fixture(scope="module")
def binary_sets(tmp_path_factory):
    scenes = Scenes.random(2, ["pond"])
    forms = [*UNNAMED_BINARY_FORMS, label_forms.index_masks, label_forms.labelme, label_forms.yolo]
    return scenes, {form: written(tmp_path_factory.mktemp("set"), form, scenes) for form in forms}


def trained_on(data, out):
    small = {"validations": 0, "model.detail": [8, 16], "stages.detail.batch": 2}
    return maskwright.train(data, out=out, model="tiny", steps=3, score=False, set=small)


@pytest.mark.parametrize("form", NAMED_FORMS, ids=name_of)
def test_a_model_of_one_form_gets_the_same_matrix_from_every_other(named_sets, form, tmp_path):
    scenes, folders = named_sets
    run = trained_on(folders[form], tmp_path / "run")
    expected = maskwright.evaluate(run, folders[form])
    assert {plain(item.name): item.pixels for item in expected.classes} == scenes.pixels()
    maskwright.predict(run, folders[label_forms.index_masks] / "images", out=tmp_path / "predicted")
    for other, folder in folders.items():
        assert maskwright.evaluate(run, folder).confusion == expected.confusion, other
    for other in (label_forms.index_masks, label_forms.color_masks, label_forms.coco, label_forms.planes):
        scored = maskwright.score(tmp_path / "predicted", folders[other])
        assert {plain(c.name): c.iou for c in scored.classes} == {plain(c.name): c.iou for c in expected.classes}


@pytest.mark.parametrize("form", [*UNNAMED_BINARY_FORMS, label_forms.labelme], ids=name_of)
def test_every_way_to_write_one_object_gets_the_same_matrix(binary_sets, form, tmp_path):
    scenes, folders = binary_sets
    run = trained_on(folders[form], tmp_path / "run")
    expected = maskwright.evaluate(run, folders[form])
    assert [item.pixels for item in expected.classes] == list(scenes.pixels().values())
    for other, folder in folders.items():
        assert maskwright.evaluate(run, folder).confusion == expected.confusion, other
        assert maskwright.score(folders[UNNAMED_BINARY_FORMS[2]] / "masks", folder).miou == 1


def test_a_model_without_names_gets_the_same_matrix_or_a_stop(named_sets, tmp_path):
    scenes = named_sets[0]
    (written(tmp_path / "data", label_forms.index_masks, scenes) / "classes.txt").unlink()
    run = trained_on(tmp_path / "data", tmp_path / "run")
    expected = maskwright.evaluate(run, tmp_path / "data").confusion
    outcomes = set()
    for form in NAMED_FORMS:
        try:
            confusion = maskwright.evaluate(run, written(tmp_path / name_of(form), form, scenes)).confusion
        except MaskwrightError as error:
            confusion = "stop" if "Classes of the model" in str(error) else error
        outcomes.add(confusion)
    assert outcomes == {expected, "stop"}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("form", NAMED_FORMS, ids=name_of)
def test_training_reads_what_check_accepts_with_the_same_counts(form, seed, tmp_path):
    scenes = Scenes.random(10 + seed, [*NAMES, "path"][: 2 + seed], images=2 + 2 * seed)
    result = maskwright.check(written(tmp_path, form, scenes))
    assert result.ok
    assert {plain(item.name): item.pixels for item in result.classes} == scenes.pixels()
    assert result.left_out == ()
    catalog = read_catalog(tmp_path, DataOptions())
    store = PixelStore(catalog, ArrayCache())
    labels = np.concatenate([store.read(block)[1].ravel() for block in whole_blocks(catalog.samples)])
    assert np.bincount(labels).tolist() == [item.pixels for item in result.classes]


def two_copies_of_the_labels(scenes, folder):
    label_forms.index_masks(scenes, folder)
    label_forms.labelme(scenes, folder)


def two_copies_of_the_images(scenes, folder):
    label_forms.index_masks(scenes, folder)
    list(scenes.each(folder, "photos/p{}.jpg"))


def classes_in_an_unusual_column(scenes, folder):
    label_forms.geojson(scenes, folder, "kind")


def a_class_in_each_files_name(scenes, folder):
    scenes.boxes = [[box._replace(name=scenes.names[at % 2]) for box in boxes] for at, boxes in enumerate(scenes.boxes)]
    del scenes.names[2:]
    label_forms.file_for_each_class_present(scenes, folder)


def classes_whose_numbers_could_be_objects(scenes, folder):
    for stem, boxes in scenes.each(folder):
        for value in (1, 2, 3):
            save(folder / "masks" / f"{stem}_{value}.png", scenes.mask(boxes) == value)


def images_with_nothing_in_them(scenes, folder):
    scenes.boxes += [[], []]
    label_forms.labelme(scenes, folder)
    for index in (-1, -2):
        (folder / "images" / f"p{len(scenes.boxes) + index}.json").unlink()


def objects_with_few_numbers(scenes, folder):
    scenes.boxes = [[box._replace(name="pond") for box in boxes] for boxes in scenes.boxes]
    scenes.names = ["pond"]
    label_forms.numbered_objects(scenes, folder)


def a_stray_split_list(scenes, folder):
    label_forms.index_masks(scenes, folder)
    for name, text in {
        "a/train.txt": "p0\np1\np2",
        "a/val.txt": "p3",
        "b/train.txt": "p3\np1\np2",
        "b/val.txt": "p0",
    }.items():
        write(folder / name, text)


UNCLEAR = {
    two_copies_of_the_labels: "--masks",
    two_copies_of_the_images: "--images",
    classes_in_an_unusual_column: "--class-field",
    a_class_in_each_files_name: "--class-field",
    classes_whose_numbers_could_be_objects: "--no-objects",
    images_with_nothing_in_them: "--missing-labels",
    objects_with_few_numbers: "--objects",
    a_stray_split_list: "--split-lists",
}
OTHER_READINGS = {
    classes_in_an_unusual_column: [["--class-field", "none"]],
    classes_whose_numbers_could_be_objects: [["--objects"]],
    images_with_nothing_in_them: [["--missing-labels", "skip"]],
    objects_with_few_numbers: [["--no-objects"]],
}
"""Where the files allow two readings, the message says which flag is for which. These are for the untrue one."""
SUGGESTION = re.compile(
    r"--(?:masks|images) '[^']+'|--(?:class-field|missing-labels|ignore) (?!NAME)'?[\w#]+'?|--(?:no-)?objects|--split-lists none"
)


def suggested_flags(result):
    messages = " ".join(problem["message"] for problem in result["problems"])
    return [shlex.split(flag) for flag in dict.fromkeys(SUGGESTION.findall(messages))]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("form", [*UNCLEAR, *NAMED_FORMS], ids=name_of)
def test_following_a_suggested_flag_gives_the_labels_or_a_further_question(form, seed, tmp_path, capsys):
    scenes = Scenes.random(20 + seed, NAMES, images=4)
    form(scenes, tmp_path)
    expected = sorted(scenes.pixels().values())
    suggestions = suggested_flags(cli(capsys, "check", tmp_path)[1])
    right = []
    for flag in suggestions:
        code, result, _ = cli(capsys, "check", tmp_path, *flag)
        again = suggested_flags(result)
        assert flag not in again
        if code == 0 and sorted(item["pixels"] for item in result["classes"]) == expected:
            right.append(flag[0])
        elif flag not in OTHER_READINGS.get(form, []):
            assert code == 2, flag
            assert again, flag
    assert set(right) == ({UNCLEAR[form]} if form in UNCLEAR else set())
