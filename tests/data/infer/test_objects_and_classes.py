"""Whether values are objects or classes, classes that folders and other programs name, and flags that have no use."""

import cv2
import numpy as np
import pytest
from helpers import noise, problems, save, stripes, with_masks, write
from label_forms import Scenes, coco, geojson, index_masks, jpeg_masks, labelme, via

from maskwright import MaskwrightError, check, score


def pixels(result):
    return {item.name: item.pixels for item in result.classes}


def cells(numbers, dtype=np.uint8, across=20, sides=None):
    """A square for each number, in rows. 0 leaves its place empty."""
    mask = np.zeros((10 * -(-len(numbers) // across) + 2, 10 * across + 2), dtype)
    for place, number in enumerate(numbers):
        top, left, side = 1 + place // across * 10, 1 + place % across * 10, sides[place] if sides else 5
        mask[top : top + side, left : left + side] = number
    return mask


@pytest.mark.parametrize("objects", [None, True])
@pytest.mark.parametrize("totals", [(300, 300), (700, 600), (40, 90, 260)])
def test_object_numbers_that_wrap_at_256_stay_apart(tmp_path, totals, objects):
    result = check(with_masks(tmp_path, *[cells(np.arange(1, n + 1) % 256) for n in totals]), objects=objects)
    assert (result.objects, len(result.classes)) == (sum(n - n // 256 for n in totals), 2)


@pytest.mark.parametrize("objects", [None, True])
def test_soft_edges_with_every_level_are_no_objects(tmp_path, objects):
    mask = np.zeros((200, 200), np.uint8)
    for centre in ((45, 50), (150, 47), (53, 150), (148, 152)):
        cv2.circle(mask, centre, 31, 255, -1)
    result = check(with_masks(tmp_path, *[cv2.GaussianBlur(mask, (0, 0), 3)] * 2), objects=objects)
    assert (result.objects, len(result.classes), len(problems(result, "unused-flag"))) == (None, 2, bool(objects))


@pytest.mark.parametrize(("alive", "step"), [(40, 7), (12, 2)])
def test_tracked_cells_keep_their_numbers_and_are_objects(tmp_path, alive, step):
    frames = [cells([n if 0 < n - step * t <= alive else 0 for n in range(1, 101)]) for t in range(9)]
    result = check(with_masks(tmp_path, *frames))
    assert (result.objects, len(result.classes)) == (9 * alive, 2)


def semantic_sets():
    rng = np.random.default_rng(0)
    sides = [3, 9, 4, 8] * 30
    atlas = [*range(2, 30), *range(1001, 1036), *range(2001, 2036)]
    return {
        "teeth": [cells([n * (n != gap) for n in range(1, 33)]) for gap in (0, 5, 32, 17, 9, 2)],
        "scenes": [cells(rng.permutation(150)[: 20 + t] + 1, sides=sides) for t in range(8)],
        "atlas": [cells([n * (0 <= at - 7 * t < 40) for at, n in enumerate(atlas)], np.uint16) for t in range(9)],
    }


@pytest.mark.parametrize("name", ["teeth", "scenes", "atlas"])
def test_many_classes_of_one_region_each_are_no_objects(tmp_path, name):
    assert check(with_masks(tmp_path, *semantic_sets()[name])).objects is None


@pytest.mark.parametrize("numbered", [True, False])
def test_regions_of_binary_truth_are_scored_as_objects(tmp_path, numbered):
    for index in range(3):
        save(tmp_path / "truth" / f"w{index}.png", cells([255] * (9 + index)))
        save(tmp_path / "predicted" / f"w{index}.png", cells(range(1, 11) if numbered else [255] * 10))
    found = score(tmp_path / "predicted", tmp_path / "truth", objects=True).objects
    assert (found.true, found.predicted, found.f1) == (30, 30, pytest.approx(29 / 30))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "label_descriptions.txt",
            '####\n# IDX -R- -G- -B- -A-- VIS MSH LABEL\n    0  0  0  0   0  0  0  "Clear Label"\n'
            '    7  255  0  0   0.5  1  0  "lobe_2"\n    2\t0\t255\t0\t1\t1\t1\t"nodule"\n',
        ),
        ("lungs.ctbl", "# Color table\n0 background 0 0 0 0\n7 lobe_2 255 0 0 255\n2 nodule 0 255 0 255\n"),
    ],
    ids=["ITK-SNAP", "Slicer"],
)
def test_label_tables_of_viewers_name_the_classes(tmp_path, name, text):
    write(with_masks(tmp_path, *[stripes((0, 2, 7, 7))] * 2) / name, text)
    assert pixels(check(tmp_path)) == {"background": 512, "nodule": 512, "lobe_2": 1024}


def defects(folder, image, mask):
    for seed, (kind, squares) in enumerate([("crack", 1), ("dent", 2), ("good", 0)] * 2):
        names = {"kind": kind, "n": seed, "split": "val" if seed > 2 else "train"}
        save(folder / image.format(**names), noise(seed, (12, 202)))
        save(folder / mask.format(**names), cells([255] * squares + [0]))
    return folder


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{kind}/p{n}.png", "{kind}/p{n}_mask.png"),
        ("parts/{split}/{kind}/images/p{n}.png", "parts/{split}/{kind}/masks/p{n}.png"),
        ("images/{kind}/lot{n}/p{n}.png", "ground_truth/{kind}/lot{n}/p{n}.png"),
    ],
)
def test_folders_are_offered_as_classes_and_become_them(tmp_path, image, mask):
    data = defects(tmp_path / "data", image, mask)
    assert any("crack, dent" in line and "--class-field folder" in line for line in check(data).assumptions)
    result = check(data, class_field="folder", write_spec=tmp_path / "spec.yaml")
    assert pixels(result) == {"background": 6 * 12 * 202 - 150, "crack": 50, "dent": 100}
    assert pixels(check(tmp_path / "spec.yaml")) == pixels(result)
    assert not problems(result, "unused-flag")


def test_a_speck_that_is_all_soft_edge_has_its_folders_class(tmp_path):
    speck = cells([0])
    speck[5, :7] = 2, 11, 43, 176, 41, 6, 1
    save(defects(tmp_path, "{kind}/p{n}.png", "{kind}/p{n}_mask.png") / "crack/p0_mask.png", speck)
    assert pixels(check(tmp_path, class_field="folder"))["crack"] == 26


def test_an_ignored_value_that_no_object_has_is_named(tmp_path):
    assert problems(check(with_masks(tmp_path, cells([1, 2]), cells([1])), objects=True, ignore=9), "ignore")


def test_classes_by_folder_need_folders(tmp_path):
    with pytest.raises(MaskwrightError, match="No folder names the class"):
        check(defects(tmp_path, "images/p{n}.png", "masks/p{n}.png"), class_field="folder")


@pytest.mark.parametrize(
    ("form", "flags", "is_unused"),
    [
        (index_masks, {"class_field": "kind"}, True),
        (coco, {"class_field": "none"}, True),
        (via, {"class_field": "file"}, True),
        (jpeg_masks, {"objects": True}, True),
        (geojson, {"class_field": "class"}, False),
        (geojson, {"class_field": "none"}, False),
    ],
)
def test_a_flag_that_has_no_effect_is_named(tmp_path, form, flags, is_unused):
    form(Scenes.random(0, ["cat", "dog"], images=2), tmp_path)
    assert len(problems(check(tmp_path, **flags), "unused-flag")) == is_unused


def photos(folder, truth, labels, number):
    colors = np.array([[120, 90, 60], [40, 160, 50], [150, 190, 40]])
    for seed in range(number):
        save(folder / f"images/p{seed}.png", (colors[truth] + noise(seed, truth.shape) // 6).astype(np.uint8))
        save(folder / f"masks/p{seed}.png", labels)
    return check(folder)


@pytest.mark.parametrize(("height", "number"), [(2, 5), (14, 2)], ids=["thin plants", "two fruit"])
def test_only_a_background_that_looks_like_the_classes_may_be_unpainted(tmp_path, height, number):
    labels = np.zeros((64, 64), np.uint8)
    labels[10 : 10 + height, 5:30], labels[40 : 40 + height, 20:50] = 1, 2
    assert not problems(photos(tmp_path / "whole", labels, labels, number), "sparse-labels")
    assert problems(photos(tmp_path / "sparse", stripes((1, 2), (64, 64)).T, labels, number), "sparse-labels")


def test_class_names_that_differ_by_a_full_stop_are_pointed_out(tmp_path):
    labelme(Scenes.random(0, ["cat", "cat.", "dog"], images=2), tmp_path)
    assert "'cat.' and 'cat' are two classes" in problems(check(tmp_path), "classes")[0].message


def test_a_data_yaml_whose_names_cannot_be_used_is_named(tmp_path):
    write(with_masks(tmp_path, stripes(), stripes()) / "data.yaml", "names:\n  0: soil\n  1: crop\n  2:\n")
    assert problems(check(tmp_path), "classes")[0].files == ("data.yaml",)


def test_the_name_of_dataset_json_has_any_case(tmp_path):
    with_masks(tmp_path, stripes(), stripes())
    write(tmp_path / "Dataset.JSON", {"labels": {"background": 0, "liver": None, "ignore": 2}})
    with pytest.raises(MaskwrightError, match="liver"):
        check(tmp_path)


def test_a_broken_coco_file_is_not_called_another_format(tmp_path):
    coco(Scenes.random(0, ["cat"], images=2), tmp_path)
    [file] = tmp_path.rglob("*.json")
    write(file, file.read_text()[:-1] + ",}")
    with pytest.raises(MaskwrightError, match="not valid JSON") as caught:
        check(tmp_path)
    assert "unknown layout" not in str(caught.value)
