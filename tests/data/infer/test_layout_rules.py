"""Each rule about files and their roles, by itself."""

from pathlib import Path

import numpy as np
import pytest
from helpers import noise, stripes, write

from maskwright.data.infer.globs import common_glob, select
from maskwright.data.infer.label_parts import preferred
from maskwright.data.infer.roles import appearance_of_codes, role_by_name
from maskwright.data.listing import is_litter, list_files
from maskwright.schema.sample import Label

ROOT = Path("/data")


@pytest.mark.parametrize(
    ("name", "role"),
    [("images/a_mask.png", "label"), ("images/gt/a.png", "label"), ("gt/images/a.png", "image"), ("x/a.png", None)],
)
def test_the_name_or_the_nearest_folder_gives_the_role(name, role):
    assert role_by_name(ROOT / name, ROOT) == role


def test_masks_are_flat_and_photos_are_not():
    assert appearance_of_codes(np.zeros((9, 9), np.uint8)) == "blank"
    assert appearance_of_codes(stripes()) == "mask"
    assert appearance_of_codes(stripes(range(50), (8, 500))) == "mask"
    assert appearance_of_codes(noise()[..., 0]) == "photo"


def test_litter_is_known_by_its_name():
    assert all(map(is_litter, [".DS_Store", "Thumbs.db", "a.tif.ovr", "~$list.csv"]))
    assert not is_litter("thumbs.png")


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*_M.png", ["a/b/y_m.png", "a/x_m.png"]),
        ("a/*_m.png", ["a/x_m.png"]),
        ("a/**/y*", ["a/b/y_m.png"]),
        ("b*", ["a/b/y_m.png"]),
        ("a\\b\\*.png", ["a/b/y_m.png"]),
    ],
)
def test_a_glob_matches_a_name_a_path_or_a_folder_above(tmp_path, pattern, expected):
    for name in ("a/x_m.png", "a/b/y_m.png", "c/x.png"):
        write(tmp_path / name, "")
    assert select(tmp_path, list_files(tmp_path), pattern, "--masks") == [tmp_path / name for name in expected]


def test_a_suggested_glob_keeps_what_the_names_share():
    assert common_glob(["a/e10_1st.png", "a/e12_1st.png"]) == "a/e*_1st.png"
    assert common_glob(["a/1_m.png", "a/b/2_m.png"]) == "**/*_m.png"


@pytest.mark.parametrize(
    ("names", "kept"),
    [
        (["a_labels.png", "a_instances.png"], ["a_labels.png"]),
        (["a_gt.png", "a_gt_color.png"], ["a_gt.png"]),
        (["a_mask.png", "a_labels_color.png"], ["a_mask.png", "a_labels_color.png"]),
        (["a_edges.png", "a_instances.png"], ["a_edges.png", "a_instances.png"]),
    ],
)
def test_secondary_masks_give_way(names, kept):
    labels = [Label(ROOT / name) for name in names]
    assert [label.path.name for label in preferred(labels, ROOT / "a.png", ROOT)] == kept
