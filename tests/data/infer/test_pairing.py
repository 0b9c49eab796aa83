"""The rules by which the names of labels meet those of images."""

from pathlib import Path

import pytest

from maskwright.data.infer.pairing import Key, Round, Side, is_guess, match_names

ROOT = Path("/data")


def side(names, *, are_images):
    return Side([ROOT / name for name in names], ROOT, are_images=are_images)


def matched(labels, images):
    found = match_names([ROOT / name for name in labels], [ROOT / name for name in images], ROOT)
    return [[image.relative_to(ROOT).as_posix() for image in fits] for fits in found.values()]


@pytest.mark.parametrize(
    ("round_", "key"),
    [
        (Round.EXACT, Key("t001_mask_anna")),
        (Round.WITHOUT_USUAL_WORDS, Key("t/001/anna")),
        (Round.WITHOUT_MARKERS, Key("t/001/", lost_a_marker=True)),
        (Round.WITHOUT_MARKERS_INSIDE_CHUNKS, Key("/001/", lost_a_marker=True)),
        (Round.WITHOUT_LEADING_ZEROS, Key("/1/", lost_a_marker=True)),
    ],
)
def test_each_round_disregards_more(round_, key):
    labels = side([f"t{number:03}_mask_anna.png" for number in range(1, 7)], are_images=False)
    images = side([f"{number:03}.png" for number in range(1, 7)], are_images=True)
    assert labels.key(labels.files[0], round_, images) == key


def test_a_marker_recurs_on_one_side_alone():
    labels = side(["odd_eye_vessels.png", *(f"{number}_eye_vessels.png" for number in range(6))], are_images=False)
    images = side(["0_eye.png"], are_images=True)
    assert labels.is_marker("vessels", labels.files[0], images)
    assert not labels.is_marker("eye", labels.files[0], images)
    assert not labels.is_marker("odd", labels.files[0], images)


def test_only_images_lose_a_number():
    assert matched(["a.png", "b.png"], ["a_0000.png", "b_0000.png"]) == [["a_0000.png"], ["b_0000.png"]]
    assert matched(["tile2_5.png", "tile2_6.png"], ["x/tile1_7.png", "x/tile1_8.png"]) == [[], []]
    assert matched(["a_7.png", "b_7.png"], ["a.png", "b.png"]) == [[], []]


def test_numbers_do_not_run_together():
    assert matched(["1_23_mask.png"], ["12_3.png"]) == [[]]


def test_leading_zeros_go_only_if_nothing_else_pairs():
    assert matched(["01.png"], ["1.jpg"]) == [["1.jpg"]]
    assert matched(["01.png", "2.png"], ["1.jpg", "2.jpg"]) == [[], ["2.jpg"]]


def test_a_guess_is_two_leftovers_that_both_lost_a_part():
    shortened, whole = Key("/7/", lost_a_marker=True), Key("/7/")
    assert is_guess(shortened, shortened, image_is_taken=False)
    assert not is_guess(shortened, whole, image_is_taken=False)
    assert not is_guess(shortened, shortened, image_is_taken=True)


def test_a_guess_is_refused_only_beside_plain_pairs():
    assert matched(["dog_7.png"], ["cat_7.jpg"]) == [["cat_7.jpg"]]
    assert matched(["dog_7.png", "a.png"], ["cat_7.jpg", "a.jpg"]) == [[], ["a.jpg"]]


def test_a_name_of_usual_words_fits_by_its_place():
    assert matched(["case1/mask.png"], ["case1/image.png", "case2/image.png"]) == [["case1/image.png"]]


def test_where_names_repeat_a_label_stays_in_its_place():
    assert matched(["tile3/a.png"], ["tile1/a.jpg"]) == [["tile1/a.jpg"]]
    assert matched(["tile3/a.png"], ["tile1/a.jpg", "tile2/a.jpg"]) == [[]]


def test_a_label_stays_in_its_split():
    assert matched(["val/a.png"], ["val/a.jpg", "a.jpg"]) == [["val/a.jpg"]]
    assert matched(["val/a.png"], ["train/a.jpg", "a.jpg"]) == [["a.jpg"]]


def test_folders_that_are_named_by_a_hash_are_as_numbered_ones():
    root = Path("/data")
    first, second, third = (root / (start + "e7" * 16) for start in ("a1", "2b", "c3"))
    images = [first / "x.png", first / "y.png", second / "x.png"]
    labels = [second / "x_mask.png", third / "y_mask.png"]
    assert list(match_names(labels, images, root).values()) == [[second / "x.png"], []]
