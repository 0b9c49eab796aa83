"""What the words in a path say."""

from pathlib import Path

import pytest

from maskwright.data.infer import path_words

ROOT = Path("/test/data")


def test_chunks_lie_between_separators():
    assert path_words.chunks("a_01 (mask2)") == ("a", "01", "mask2")


@pytest.mark.parametrize(
    ("chunk", "words"),
    [
        ("trainannot", ("train", "annot")),
        ("JPEGImages", ("jpeg", "images")),
        ("roadMask2", ("road", "mask", "2")),
        ("Dubai", ("dubai",)),
        ("McGt", ("mcgt",)),
        ("1st", ()),
    ],
)
def test_a_chunk_comes_apart_only_at_known_words(chunk, words):
    assert path_words.words(chunk) == words


@pytest.mark.parametrize(
    ("name", "split"),
    [("valid_labels", "val"), ("imagesTr", "train"), ("labelsTs", "test"), ("trainval", None), ("labelTrainIds", None)],
)
def test_the_split_that_a_name_stands_for(name, split):
    assert path_words.split_named(name) == split


def test_the_nearest_folder_under_the_root_tells_the_split():
    assert path_words.split_of_folders(ROOT / "train/val/images/a.png", ROOT) == "val"
    assert path_words.split_of_folders(ROOT / "images/a.png", ROOT) is None


def test_a_file_outside_the_root_has_the_folders_past_their_common_start():
    assert path_words.folders(Path("/test/masks/north/a.png"), ROOT) == ("masks", "north")


def test_folders_are_alike_apart_from_numbers_and_splits():
    assert path_words.folder_pattern(ROOT / "train/Tile 1/masks/a.png", ROOT) == ("#", "tile #", "masks")
