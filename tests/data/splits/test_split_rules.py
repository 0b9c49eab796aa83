"""The rules by which names and lists tell splits, and by which images are held out."""

from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from helpers import noise, write

from maskwright.data.infer import duplicates
from maskwright.data.infer import duplicates as named_copies
from maskwright.data.infer import splits as given
from maskwright.data.infer import splits as list_forms
from maskwright.data.infer import splits as lists
from maskwright.data.infer import splits as names
from maskwright.data.infer.splits import ImageLookup, Section
from maskwright.data.splits import holdout
from maskwright.schema.sample import Label

ROOT = Path("/data")


def paired(*images, root=ROOT):
    return {root / image: Label((root / image).with_suffix(".png")) for image in images}


def test_a_hint_is_one_word_for_a_split():
    assert names.split_hint("traincrop") == names.Hint("train", rest="crop")
    assert names.split_hint("DUTS-TE") == names.Hint("test", rest="duts")
    assert names.split_hint("train_val") is None


def test_a_hint_counts_only_beside_a_twin_for_training():
    assert names.splits_of_twins(["traincrop", "testcrop", "valley"]) == {"traincrop": "train", "testcrop": "test"}
    assert names.splits_of_twins(["valcrop", "testcrop"]) == {}


@pytest.mark.parametrize(
    "splits",
    [
        {"train/stage1_train/a.jpg": "train", "test/stage1_train/b.jpg": "test"},
        {"stage1_train/a.jpg": "train", "val/stage1_train/b.jpg": "val"},
        {"train/a.jpg": "train", "train/val/b.jpg": "val"},
        {"test/train/a.jpg": "train", "test/val/b.jpg": "val"},
    ],
)
def test_of_two_folders_that_name_a_split_the_one_that_tells_images_apart_counts(splits):
    assert given.splits_from_folders(paired(*splits), ROOT) == {ROOT / name: split for name, split in splits.items()}


def test_a_file_of_shapes_tells_a_split_by_its_name_and_a_mask_does_not():
    image = ROOT / "a.jpg"
    assert given.splits_from_folders({image: Label(ROOT / "val.json", ())}, ROOT) == {image: "val"}
    assert given.splits_from_folders({image: Label(ROOT / "val.png")}, ROOT) == {}


def test_file_names_tell_splits_only_if_all_do_and_they_differ():
    training, test = Path("01_training.tif"), Path("21_test.tif")
    assert given.splits_from_file_names([training, test]) == {training: "train", test: "test"}
    assert given.splits_from_file_names([training, test, Path("cup.tif")]) == {}
    assert given.splits_from_file_names([test]) == {}


@pytest.mark.parametrize("name", ["a/b/val_ids.txt", "splits.json", "meta/data.csv", "data.yaml"])
def test_what_may_list_splits(name):
    assert lists.may_list_splits(ROOT / name, ROOT)


@pytest.mark.parametrize("name", ["notes.txt", "data.json", "a/b/data.csv", "train.py"])
def test_what_does_not_list_splits(name):
    assert not lists.may_list_splits(ROOT / name, ROOT)


def test_lists_for_segmentation_displace_others_and_a_caption_is_no_list():
    main, segmentation = ROOT / "Main/val.txt", ROOT / "Segmentation/val.txt"
    assert lists.likely_lists({}, [main, segmentation], ROOT) == [segmentation]
    assert lists.likely_lists({}, [ROOT / "test_tube.jpg", ROOT / "test_tube.txt"], ROOT) == []


def test_only_a_file_that_is_named_as_a_list_is_reported(tmp_path, noted):
    contents = {"splits.json": "{", "data.yaml": "[", "val.txt": "z", "data.csv": "z", "train.txt": "id\na\nz"}
    files = [write(tmp_path / name, content) for name, content in contents.items()]
    assert lists.splits_from_lists(paired("a.jpg", root=tmp_path), files) == {tmp_path / "a.jpg": "train"}
    assert [problem.files for problem in noted.problems] == [("splits.json",), ("val.txt",), ("train.txt",)]
    assert noted.problems[-1].message == "No labelled image matches 1 name here: z."


def test_a_line_is_one_name_or_several():
    assert list_forms.cells_of_line("a b.jpg") == ["a b.jpg", "a", "b.jpg"]


def test_a_column_for_each_split():
    rows = [["Title"], ["train", "dev"], ["a", "c"], ["b"]]
    assert list_forms.sections_by_column(rows) == [Section("train", [["a"], ["b"]]), Section("val", [["c"]])]
    assert list_forms.sections_by_column([["a", "train"]]) == []


def test_a_loose_word_is_a_split_only_under_a_title():
    rows = [["a", "train"], ["b", "dev"]]
    assert list_forms.sections_by_row(rows) == [Section("train", [["a", ""]])]
    assert [section.split for section in list_forms.sections_by_row([["file", "split"], *rows])] == ["train", "val"]


@pytest.mark.parametrize(
    "tree",
    [
        {"train": "a"},
        {"a": "train"},
        {"train_files": [{"image": "a"}], "val_size": "8"},
        [{"train": ["a"]}, {"val": []}],
    ],
)
def test_the_forms_of_a_tree(tree):
    assert list_forms.sections_of_tree(tree, None) == [Section("train", [["a"]])]


@pytest.mark.parametrize(
    ("cell", "images"),
    [
        ("7", ["north/007.jpg", "south/007.jpg"]),
        ("C:\\south\\007.JPG", ["south/007.jpg"]),
        ("scan.v2", ["north/scan.v2.jpg"]),
        ("8", []),
    ],
)
def test_the_images_that_a_cell_names(cell, images):
    lookup = ImageLookup(paired("north/007.jpg", "south/007.jpg", "north/scan.v2.jpg"), ROOT)
    assert lookup.named(cell) == [ROOT / image for image in images]


def test_a_folder_of_all_images_is_no_split():
    lookup = ImageLookup(paired("images/north/a.jpg", "images/south/b.jpg"), ROOT)
    assert lookup.in_folder("../images/north") == [ROOT / "images/north/a.jpg"]
    assert lookup.in_folder("images") == []


def test_row_numbers_are_the_last_choice_of_a_column():
    lookup = ImageLookup(paired("01.jpg", "03.jpg"), ROOT)
    assert lookup.best_column([["3", "01.jpg"]])[-1].cell == "01.jpg"
    assert lookup.best_column([["", "id"], ["3", "1"]])[-1].cell == "1"


@pytest.mark.parametrize(
    ("splits", "trained"), [({"test"}, "test"), ({"val", "test"}, "val"), ({"", "test"}, ""), ({"train", "val"}, "")]
)
def test_the_split_that_joins_training(splits, trained):
    assert holdout.split_to_train_on(splits) == trained


def test_a_class_keeps_its_last_training_image():
    assert holdout.can_be_spared(np.array([1, 1]), in_training=np.array([5, 2]))
    assert not holdout.can_be_spared(np.array([1, 1]), in_training=np.array([5, 1]))
    assert not holdout.can_be_spared(np.array([0, 0]), in_training=np.array([5, 2]))


def test_a_rare_class_is_held_out_once():
    rare = {"7.png", "23.png"}
    files = [f"{number}.png" for number in range(40)]
    samples = [
        SimpleNamespace(name=name, group=name, is_model_made=False, pixels=np.array([9, name in rare]))
        for name in files
    ]
    held = holdout.hold_out(samples, fraction=0.1)
    assert len(held) == 4
    assert len(held & rare) == 1


def test_augmented_files_are_known_by_name():
    assert named_copies.families([Path("x/a_flip_aug2.png"), Path("x/a.png")]) == [{"": 1, "_flip": 0}]
    assert named_copies.name_of(Path("x/a.png")) != named_copies.name_of(Path("y/a.png"))
    first, second = Path(f"train/a.rf.{'0' * 32}.jpg"), Path(f"valid/a.rf.{'f' * 32}.jpg")
    assert named_copies.name_of(first) == named_copies.name_of(second)


def thumbnail(seed):
    return cv2.blur(noise(seed)[..., 0].astype(np.float32) / 255, (2, 2))


def test_a_turned_copy_looks_alike_and_flat_pictures_do_not():
    assert duplicates.look_alike(thumbnail(0), np.rot90(thumbnail(0)) / 2)
    assert not duplicates.look_alike(thumbnail(0), thumbnail(1))
    assert not duplicates.look_alike(np.ones((32, 32)), np.ones((32, 32)))


def test_a_copy_of_a_copy_points_to_the_first():
    original, copy = (f"a.rf.{digit * 32}.jpg" for digit in "01")
    pictures = [
        SimpleNamespace(image=Path(name), image_digest=digest, thumbnail=thumbnail(seed))
        for name, digest, seed in [(original, "1", 0), ("b", "2", 1), (copy, "3", 2), ("c", "3", 3), ("d", "4", 3)]
    ]
    assert duplicates.find_copies(pictures) == [0, 1, 0, 0, 0]
