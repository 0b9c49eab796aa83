"""Labels that have a second reading, each beside a set that looks alike and has only one."""

import cv2
import numpy as np
import pytest
from helpers import noise, problems, save, stripes, understood, with_masks, write

from maskwright import MaskwrightError, check
from maskwright.data.reading import read_catalog
from maskwright.io.sample_reader import SampleReader
from maskwright.schema.catalog import DataOptions
from maskwright.schema.window import Window

SIZE = (96, 96)


def squares(*placed):
    """Each is its top, left, side and value."""
    mask = np.zeros(SIZE, np.uint8)
    for top, left, side, value in placed:
        mask[top : top + side, left : left + side] = value
    return mask


def in_channel(mask, channel=0):
    colors = np.zeros((*mask.shape, 3), np.uint8)
    colors[..., channel] = mask
    return colors


def pixels(result):
    return {item.name: item.pixels for item in result.classes if item.pixels}


def partly_labelled(folder, others, number=5):
    with_masks(folder, *[squares((9, 9, 30, 255))] * 3)
    for index in range(number):
        save(folder / others.format(index), noise(50 + index, SIZE))
    return folder


def test_images_without_a_label_are_a_question_with_both_answers(tmp_path):
    [warning] = problems(check(partly_labelled(tmp_path, "images/x{}.png")), "unlabelled")
    assert "all are empty, pass --missing-labels background" in warning.message
    assert "just not labelled, pass --missing-labels skip" in warning.message


@pytest.mark.parametrize(
    ("others", "number", "warnings"),
    [
        ("images/x{}.png", 5, 1),
        ("images/x{}.png", 2, 0),
        ("images/good/x{}.png", 5, 0),
        ("images/no_dent_x{}.png", 5, 0),
    ],
)
def test_background_for_most_images_is_doubted_unless_names_say_so(tmp_path, others, number, warnings):
    result = check(partly_labelled(tmp_path, others, number), missing_labels="background")
    assert (result.pairs, len(problems(result, "mostly-unlabelled"))) == (3 + number, warnings)


ALONE = [(4, 4, 12, 1), (4, 40, 12, 1), (4, 70, 12, 1), (40, 4, 12, 1), (70, 40, 12, 1)]
TOUCHING = squares(*ALONE, (40, 16, 12, 2), (70, 52, 12, 2), (82, 46, 12, 3))


@pytest.mark.parametrize("mask", [TOUCHING, in_channel(TOUCHING)], ids=["grey", "red"])
def test_values_that_only_part_touching_objects_are_a_question(tmp_path, mask):
    with_masks(tmp_path, *[mask] * 3)
    [warning] = problems(check(tmp_path), "objects")
    assert "--objects" in warning.message
    assert "--no-objects" in warning.message
    assert not problems(check(tmp_path, objects=False), "objects")
    result = check(tmp_path, objects=True)
    assert (result.objects, result.classes[1].pixels, len(result.classes)) == (3 * 8, 3 * 8 * 144, 2)


def test_a_region_keeps_its_number_in_every_window(tmp_path):
    catalog = read_catalog(with_masks(tmp_path, TOUCHING, TOUCHING), DataOptions(objects=True))
    window = Window(44, 10, 40, 50)
    with SampleReader.of(catalog.samples[0], catalog.classes, catalog.bands) as reader:
        part, whole = (reader.numbers(one, reader.labels(one)) for one in (window, reader.image.whole))
        np.testing.assert_array_equal(part, whole[window.slices])


@pytest.mark.parametrize(
    "others",
    [[(40, 40, 12, 2), (40, 70, 12, 2)], [(6, 6, 8, 2), (6, 42, 8, 2)], [(40, 16, 4, 2), (70, 52, 4, 2)]],
    ids=["apart", "cores", "small parts"],
)
def test_classes_among_many_objects_are_no_question(tmp_path, others):
    assert not problems(check(with_masks(tmp_path, *[squares(*ALONE, *others)] * 3)), "objects")


def ring(width, radius=30):
    return cv2.circle(squares(), (48, 48), radius, 255, width)


@pytest.mark.parametrize("mask", [ring(1), ring(3), 255 - ring(2)], ids=["thin", "wider", "black on white"])
def test_closed_outlines_are_warned_of(tmp_path, mask):
    [warning] = problems(check(with_masks(tmp_path, mask, mask)), "outlines")
    assert "fill the outlines" in warning.message


def lines(*places):
    mask = squares()
    mask[places, :] = mask[:, places] = 255
    return mask


@pytest.mark.parametrize(
    "mask",
    [ring(-1), ring(10, 20), lines(40), lines(30, 60), lines(*range(0, 96, 19))],
    ids=["filled", "thick ring", "cross", "loop with branches", "network"],
)
def test_other_thin_or_hollow_labels_are_no_outlines(tmp_path, mask):
    assert not problems(check(with_masks(tmp_path, mask, mask)), "outlines")


@pytest.mark.parametrize("channel", range(3))
@pytest.mark.parametrize("text", ["none\nwall\nfence\nroad\ncar", "0 none\n3 road\n1 wall"])
def test_numbers_in_one_channel_take_the_names_of_numbers(tmp_path, channel, text):
    with_masks(tmp_path, *[in_channel(stripes((0, 1, 3, 3)), channel)] * 2)
    write(tmp_path / "classes.txt", text)
    assert pixels(check(tmp_path)) == {"none": 512, "wall": 512, "road": 1024}
    assert pixels(check(tmp_path, ignore=3)) == {"none": 512, "wall": 512}


def test_numbers_in_one_channel_are_renumbered_and_may_count_from_either(tmp_path):
    data = with_masks(tmp_path / "data", *[in_channel(stripes((1, 2, 3, 3)))] * 2)
    merged = check(data, classes=write(tmp_path / "moves.txt", "2 -> 1"))
    assert pixels(merged) == {"#010000": 1024, "#030000": 1024}
    with pytest.raises(MaskwrightError, match="count from 0"):
        check(data, classes=write(tmp_path / "names.txt", "wall\nfence\nroad\ncar"))


def test_a_bright_colour_is_no_class_number(tmp_path):
    with_masks(tmp_path, *[in_channel(stripes((0, 128)))] * 2)
    write(tmp_path / "classes.txt", "\n".join(f"kind{number}" for number in range(150)))
    assert "gives no colours" in problems(check(tmp_path), "classes")[0].message


ALPHA = squares((9, 9, 50, 100), (12, 12, 44, 200), (15, 15, 38, 255))


def cutouts(folder, name="masks", number=3):
    for index in range(number):
        save(folder / "images" / f"p{index}.png", noise(index, SIZE))
        save(folder / name / f"p{index}.png", np.dstack([noise(index, SIZE), ALPHA]))
    return folder


def test_the_alpha_of_a_cutout_is_its_mask(tmp_path):
    result, masks = understood(cutouts(tmp_path))
    assert any("alpha is the mask" in text for text in result.assumptions)
    np.testing.assert_array_equal(masks["images/p0"], squares((12, 12, 44, 255)))


def test_cutouts_that_are_not_named_as_labels_are_a_question(tmp_path):
    with pytest.raises(MaskwrightError, match=r"people/p0\.png are cut-outs, --masks"):
        check(cutouts(tmp_path, "people"))
    assert pixels(check(tmp_path, masks="people"))["foreground"] == 3 * 44 * 44


def test_flat_colours_on_a_transparent_ground_stay_classes(tmp_path):
    colors = stripes(((200, 0, 0), (0, 200, 0)), SIZE)
    assert len(check(with_masks(tmp_path, *[np.dstack([colors, ALPHA])] * 2)).classes) == 3


def nested(folder, inner, outer):
    for index in range(3):
        save(folder / "images" / f"p{index}.png", noise(index, SIZE))
        save(folder / f"labels-{inner}" / f"p{index}.png", squares((9, 9, 20, 255)))
        save(folder / f"labels-{outer}" / f"p{index}.png", squares((9, 9, 30, 255)))
    return folder


def test_nested_masks_may_be_two_observers(tmp_path):
    with pytest.raises(MaskwrightError, match=r"jb lies in mk.*choose one with --masks.*labels-jb/p0"):
        check(nested(tmp_path, "jb", "mk"))
    assert pixels(check(tmp_path, masks="labels-mk"))["foreground"] == 3 * 900
