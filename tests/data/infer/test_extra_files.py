"""Folders that hold more than one image and one mask for each name."""

import re

import numpy as np
import pytest
from helpers import noise, problems, save, stripes, write

from maskwright import MaskwrightError, check

SIZE = (48, 48)
IMAGES = 4


def square(start, side):
    mask = np.zeros(SIZE, np.uint8)
    mask[start : start + side, start : start + side] = 255
    return mask


def lay_out(folder, images, masks):
    for index in range(IMAGES):
        for place, pattern in enumerate(images):
            save(folder / pattern.format(index), noise(10 * place + index, SIZE))
        for pattern, mask in masks.items():
            save(folder / pattern.format(index), mask)
    return folder


def pixels(result):
    return {item.name: item.pixels // IMAGES for item in result.classes if item.value != 0}


def suggested_masks(folder):
    with pytest.raises(MaskwrightError, match="Several sets of labels") as stop:
        check(folder)
    return re.findall(r"--masks '([^']+)'", str(stop.value))


@pytest.mark.parametrize("label", ["manual1/p{}.png", "1st_manual/p{}_manual1.gif"])
def test_a_field_of_view_is_not_one_more_object(tmp_path, label):
    lay_out(tmp_path, ["images/p{}.png"], {"mask/p{}_mask.png": square(2, 44), label: square(9, 10)})
    [glob] = [glob for glob in suggested_masks(tmp_path) if "manual" in glob]
    assert pixels(check(tmp_path, masks=glob)) == {"foreground": 100}


@pytest.mark.parametrize("aid", ["bbox", "scribbles", "nodata"])
def test_an_aid_to_the_label_is_not_taken_for_a_class(tmp_path, aid):
    masks = {"polyp_masks/p{}.png": square(9, 10), aid + "_masks/p{}.png": square(2, 30)}
    assert "polyp_masks/p*.png" in suggested_masks(lay_out(tmp_path, ["images/p{}.png"], masks))


def test_the_number_of_a_mask_folder_is_not_that_of_a_case(tmp_path):
    masks = {f"case-{{}}/part-0/mask-{rater}/slice.png": square(9, 10 + rater) for rater in (0, 1)}
    lay_out(tmp_path, ["case-{}/part-0/images/slice.png"], masks)
    results = [check(tmp_path, masks=glob) for glob in suggested_masks(tmp_path)]
    assert [pixels(result) for result in results] == [{"foreground": 100}, {"foreground": 121}]


def test_a_suggested_glob_covers_every_case(tmp_path):
    masks = {"case{0}/case{0}_gold/p{0}.png": square(9, 10), "case{0}/case{0}_silver/p{0}.png": square(9, 11)}
    lay_out(tmp_path, ["case{0}/images/p{0}.png"], masks)
    assert [check(tmp_path, masks=glob).pairs for glob in suggested_masks(tmp_path)] == [IMAGES, IMAGES]


def test_a_class_whose_name_has_a_word_for_instances_is_kept(tmp_path):
    masks = {"masks/car/p{}.png": square(0, 10), "masks/foreign_object/p{}.png": square(20, 5)}
    assert pixels(check(lay_out(tmp_path, ["images/p{}.png"], masks))) == {"car": 100, "foreign_object": 25}


def test_an_edge_among_classes_gives_way_with_advice_that_keeps_it(tmp_path):
    masks = {f"masks/{name}/p{{}}.png": square(15 * at, 10) for at, name in enumerate(("car", "road", "road_edge"))}
    result = check(lay_out(tmp_path, ["images/p{}.png"], masks))
    assert pixels(result) == {"car": 100, "road": 100}
    assert "--class-field file" in problems(result, "unused-labels")[0].message
    assert pixels(check(tmp_path, class_field="file")) == {"car": 100, "road": 100, "road_edge": 100}


def test_of_two_words_for_a_band_the_one_that_varies_counts(tmp_path):
    for index in range(IMAGES):
        for place, band in enumerate(("red", "nir")):
            save(tmp_path / band / f"{band}_p{index}_T1.png", noise(10 * place + index, SIZE)[..., 0])
        save(tmp_path / "gt" / f"gt_p{index}_T1.png", square(9, 10))
    result = check(tmp_path)
    assert (result.pairs, result.bands) == (IMAGES, 2)


@pytest.mark.parametrize("other", ["test/q{}.png", "train/p{}_flows.png"])
def test_withheld_and_derived_images_are_never_background(tmp_path, other):
    lay_out(tmp_path, ["train/p{}.png", "train/clean{}.png", other], {"train/p{}_mask.png": square(9, 10)})
    [advice] = [problem for problem in check(tmp_path).problems if "--missing-labels" in problem.message]
    assert all("clean" in name for name in advice.files)
    assert check(tmp_path, missing_labels="background").pairs == 2 * IMAGES


def test_a_training_folder_of_flawless_parts_is_no_split(tmp_path):
    lay_out(tmp_path, ["train/good/g{}.png", "test/dent/p{}.png"], {"ground_truth/dent/p{}_mask.png": square(9, 10)})
    result = check(tmp_path, missing_labels="background")
    assert result.pairs == 2 * IMAGES
    assert "test" not in result.splits


def test_photos_among_the_labels_are_previews_and_colours_name_the_greys(tmp_path):
    lay_out(tmp_path, ["img/p{}.jpg", "masks_human/p{}.png"], {"masks_machine/p{}.png": stripes((0, 1, 2, 2), SIZE)})
    write(tmp_path / "class_to_color.json", {"dog": [2, 2, 2], "cat": [1, 1, 1], "bird": [3, 3, 3]})
    assert pixels(check(tmp_path)) == {"cat": 576, "dog": 1152}
