"""Each rule that decides what a mask's values mean, by itself."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from maskwright.data.align import default_name, void_to_write
from maskwright.data.facts import MaskFacts
from maskwright.data.infer import encoding as noise
from maskwright.data.infer import encoding as reading
from maskwright.data.infer.class_files import Entry
from maskwright.data.infer.class_names import ContradictsMasks, by_place, counts_from_one, gives_values, only_renumbers
from maskwright.data.infer.classes import conventional_void, is_void_marker, moved_values, parse_ignore
from maskwright.data.infer.encoding import Encoding, is_clean

BLACK, RED, GREEN, BLUE = 0, 0xFF0000, 0x00FF00, 0x0000FF


def facts(codes, **fields):
    mask = MaskFacts(Path("mask.png"), **fields)
    mask.add(np.asarray(codes))
    return mask


def histogram(pixels, interior, kind="index"):
    codes = sorted(pixels)
    inside = np.array([interior.get(code, 0) for code in codes])
    return noise.Histogram(
        kind, np.array(codes), np.array([pixels[c] for c in codes]), inside, np.zeros(len(codes), bool)
    )


@pytest.mark.parametrize(
    ("marker", "others", "expected"),
    [
        (255, [0, 1], True),
        (255, [0], False),
        (255, [0, 128], False),
        (255, range(151), True),
        (255, [0, 1, 300], False),
        (65535, [0, 1, 300], True),
    ],
)
def test_a_void_marker_stands_beside_class_numbers(marker, others, expected):
    assert is_void_marker(marker, others) == expected


def test_255_in_a_palette_is_void_beside_any_two_indices():
    assert is_void_marker(255, [0, 128], in_palette=True)


@pytest.mark.parametrize(
    ("codes", "nodata", "void"),
    [([0, 1, 2], 0, [0]), ([0, 1], 0, []), ([-1, 0, 1], None, [-1]), ([-1, 1], None, []), ([-9, 1], None, [-9])],
)
def test_conventions_leave_two_classes(codes, nodata, void):
    encoding = Encoding("index", Counter(codes))
    assert list(conventional_void(encoding, [facts([codes], nodata=nodata)], None)) == void


@pytest.mark.parametrize(
    ("text", "kind", "palette", "code"),
    [
        ("7", "index", {}, 7),
        ("7", "color", {}, 0x070707),
        ("#ff0000", "index", {3: RED}, 3),
        ("#070707", "index", {}, 7),
    ],
)
def test_ignore_takes_a_number_or_a_colour_for_either_kind_of_mask(text, kind, palette, code):
    assert parse_ignore([text, "sky"], kind, palette) == ({code: text}, ["sky"])


def test_written_void_is_the_labels_own_or_a_code_that_no_class_has():
    assert void_to_write({0: 0, 1: 1}, [11], "index") == 11
    assert void_to_write({0: 0, 255: 255}, [], "index") == 128
    assert void_to_write({BLACK: BLACK, RED: RED}, [], "color") == 0xFEFEFE


@pytest.mark.parametrize(
    ("palettes", "packed", "expected"),
    [
        ([{0: BLACK, 1: RED}, {0: BLACK, 2: GREEN}], False, "index"),
        ([{0: BLACK, 1: RED}, {0: RED, 1: BLACK}], False, "color"),
        ([{0: BLACK, 1: BLACK}, {0: RED, 1: BLACK}], False, "index"),
        ([{0: 1, 1: 2}, {0: 3, 1: 4}, {0: 5, 1: 6}], False, "index"),
        ([{0: BLACK, 1: 0xFFFFFF}], True, "grey"),
        ([{0: BLACK, 1: 0xFFFFFF}], False, "index"),
        ([{0: BLACK, 1: 0x020202}], False, "grey"),
    ],
)
def test_palettes_are_read_by_what_their_files_agree_on(palettes, packed, expected):
    assert reading.palette_reading(palettes, may_be_packed=packed) == expected


def test_a_tint_from_compression_is_no_colour():
    tinted = np.full((8, 8), 0x808384)
    assert reading.has_color(facts(tinted, kind="color"))
    assert not reading.has_color(facts(tinted, kind="color", lossy=True))
    assert reading.has_color(facts(np.full((8, 8), RED), kind="color", lossy=True))


def test_a_clean_mask_is_lossless_and_mostly_areas():
    areas = np.kron([[0, 1, 2]], np.ones((5, 5), int))
    assert is_clean(facts(areas))
    assert not is_clean(facts(areas, lossy=True))
    assert not is_clean(facts(np.arange(25).reshape(5, 5)))


def test_only_many_8_bit_codes_can_be_noise():
    assert noise.may_be_noisy(histogram(dict.fromkeys(range(6), 1), {}), lossy=False)
    assert not noise.may_be_noisy(histogram(dict.fromkeys(range(5), 1), {}), lossy=False)
    assert not noise.may_be_noisy(histogram(dict.fromkeys(range(301), 1), {}), lossy=False)


def test_a_small_flat_patch_near_a_class_is_no_anchor():
    levels = histogram({0: 9000, 128: 20, 240: 20, 255: 5000}, {0: 8000, 128: 10, 240: 10, 255: 4000})
    assert sorted(levels.codes[noise.solid_anchors(levels, lossy=True)]) == [0, 128, 255]


def test_a_thin_line_is_the_extreme_level():
    levels = histogram({0: 9000, 90: 20, 170: 20, 255: 50}, {0: 8000})
    assert levels.codes[noise.line_anchors(levels, [0])].tolist() == [255]


def test_class_numbers_are_too_close_for_jpeg():
    assert noise.are_too_close(histogram({0: 1, 1: 1, 2: 1}, {}), [0, 1, 2])
    assert not noise.are_too_close(histogram({0: 1, 255: 1}, {}), [0, 1])


def test_strays_are_noise_if_they_blend_two_anchors():
    strays = np.array([1, 2])
    assert noise.are_noise(histogram(dict.fromkeys([0, 60, 130, 200], 9), {}), [0, 3], strays)
    assert not noise.are_noise(histogram(dict.fromkeys([0, 1, 2, 200], 9), {}), [0, 3], strays)
    assert not noise.are_noise(histogram(dict.fromkeys([BLACK, BLUE, GREEN, RED], 9), {}, "color"), [0, 3], strays)


@pytest.mark.parametrize(
    ("names", "codes", "expected"),
    [
        ("abc", [0, 2], [0, 1, 2]),
        ("abc", [0, 128, 255], [0, 128, 255]),
        ("abc", [1, 3], [1, 2, 3]),
        ("a", [0, 255], [255]),
    ],
)
def test_names_without_values_go_by_their_place(names, codes, expected):
    assert list(by_place([Entry(name) for name in names], codes)) == expected


def test_too_few_names_are_not_placed():
    with pytest.raises(ContradictsMasks):
        by_place([Entry("a"), Entry("b")], [0, 1, 2])


def test_a_list_that_counts_from_one_is_noticed():
    assert counts_from_one({1: Entry("a"), 2: Entry("b"), 3: Entry("c")}, [0, 1, 2])
    assert counts_from_one({1: Entry("background"), 2: Entry("b")}, [0, 1])
    assert not counts_from_one({1: Entry("a"), 2: Entry("b")}, [0, 1, 2])


def test_a_file_of_moves_alone_need_not_list_every_value():
    assert only_renumbers([Entry(value=255, to=1)])
    assert not only_renumbers([Entry("road", value=255, to=1)])


def test_values_for_shapes_start_above_the_background():
    assert gives_values([Entry("background", 0), Entry("bush", 5)])
    assert not gives_values([Entry("bush", 0), Entry("pond", 1)])


def test_moves_happen_at_once_and_names_merge_only_if_asked(noted):
    assert moved_values({1: Entry(to=2), 2: Entry(to=1)}, merge_names=True) == {1: 2, 2: 1}
    twice = {1: Entry("car"), 2: Entry("Car")}
    assert moved_values(twice, merge_names=True) == {1: 1, 2: 1}
    assert moved_values(twice, merge_names=False) == {1: 1, 2: 2}


def test_only_two_classes_get_words_for_names():
    assert default_name(255, [0, 255], "index") == "foreground"
    assert default_name(2, [1, 2], "index") == "2"
    assert default_name(RED, [BLACK, GREEN, RED], "color") == "#ff0000"
