"""Run lengths in a table."""

import numpy as np
import pytest
from helpers import noise, problems, save, understood, write
from shape_writers import SIZE, mask_of, pixels, runs_of, table, write_images

from maskwright import MaskwrightError, check

MASK = mask_of([("", (2, 13, 12, 30))], [""])
RUNS, OTHER = runs_of(MASK), runs_of(mask_of([("", (20, 1, 25, 5))], [""]))


def with_table(folder, *rows, stems="a"):
    write(write_images(folder, stems) / "train.csv", table(rows))
    return folder


@pytest.mark.parametrize(("order", "words"), [("F", "down the columns"), ("C", "along the rows")])
@pytest.mark.parametrize("size", [SIZE, (32, 33), (32, 64)])
def test_the_order_of_the_runs_is_found_and_stated(tmp_path, order, words, size):
    mask = mask_of([("", (2, 13, 12, 30))], [""], size)
    save(tmp_path / "a.png", noise(size=size))
    write(tmp_path / "train.csv", table([("id", "rle"), ("a", runs_of(mask, order))]))
    result, masks = understood(tmp_path)
    np.testing.assert_array_equal(masks["a"], mask)
    assert any(words in text for text in result.assumptions)


@pytest.mark.parametrize(("order", "word"), [("F", "columns"), ("C", "rows")])
def test_on_square_images_the_order_is_a_question_that_the_spec_or_the_header_settles(tmp_path, order, word):
    mask, data, spec = MASK[:, :32], tmp_path / "data", tmp_path / "spec.yaml"
    save(data / "a.png", noise() // 3 + 100 * mask[..., None])
    write(data / "train.csv", table([("id", "rle"), ("a", runs_of(mask, order))]))
    result = check(data, write_spec=spec, skip_bad=True)
    assert not result.ok
    assert "rle_by_rows" in problems(result, "order")[0].message

    line = spec.read_text().splitlines().index("  run_order: unknown") + 1
    with pytest.raises(MaskwrightError, match=f"line {line}: .*columns, rows"):
        check(spec)
    spec.write_text(spec.read_text().replace("unknown", word))
    np.testing.assert_array_equal(understood(spec)[1]["a"], mask)

    write(data / "train.csv", table([("id", f"rle_by_{word}"), ("a", runs_of(mask, order))]))
    np.testing.assert_array_equal(understood(data)[1]["a"], mask)


@pytest.mark.parametrize(
    "rows",
    [
        [("ImageId_ClassId", "EncodedPixels"), ("a.tif_cat", RUNS), ("a.tif_big_dog", OTHER), ("a.tif_owl", "")],
        [("id", "class", "segmentation"), ("a", "cat", RUNS), ("a", "big_dog", OTHER)],
        [("", "image", "label", "mask"), (0, "a", "cat", f"[{RUNS.replace(' ', ', ')}]"), (1, "a", "big_dog", OTHER)],
    ],
)
def test_the_class_is_a_column_or_joined_to_the_name(tmp_path, rows):
    assert pixels(with_table(tmp_path, *rows)) == {"big_dog": 20, "cat": 170}


@pytest.mark.parametrize("nothing", ["", "-1", " -1", "NaN"])
def test_an_image_with_nothing_in_it_is_labelled(tmp_path, nothing):
    with_table(tmp_path, ("ImageId", " EncodedPixels"), ("a", RUNS), ("a", OTHER), ("b", nothing), stems="ab")
    assert {name: mask.sum() for name, mask in understood(tmp_path)[1].items()} == {"images/a": 190, "images/b": 0}


def test_starts_that_are_gaps_are_read_as_such(tmp_path):
    with_table(tmp_path, ("id", "rle"), ("a", "77 17" + " 15 17" * 9))
    np.testing.assert_array_equal(understood(tmp_path)[1]["images/a"], MASK)


def test_a_start_of_0_shows_that_pixels_count_from_0(tmp_path):
    mask = mask_of([("", (0, 0, 5, 9))], [""])
    with_table(tmp_path, ("id", "rle"), ("a", runs_of(mask, first=0)))
    np.testing.assert_array_equal(understood(tmp_path)[1]["images/a"], mask)


def test_a_very_long_cell_is_read(tmp_path):
    mask = np.zeros((300, 400), np.uint8)
    mask[::2] = 1
    save(tmp_path / "a.png", noise(size=mask.shape))
    write(tmp_path / "train.csv", table([("id", "rle"), ("a", runs_of(mask))]))
    assert pixels(tmp_path) == {"object": 60_000}


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([("id", "rle"), ("a", "1 5 2000 5")], "past the end"),
        ([("id", "rle"), ("a", "1 5 40")], "without a length"),
        ([("id", "rle"), ("a", "PQa03m1")], "no list of whole numbers"),
        ([("id", "rle", "height", "width"), ("a", RUNS, 64, 80)], "64x80"),
    ],
)
def test_runs_that_do_not_fit_are_errors(tmp_path, rows, cause):
    with pytest.raises(MaskwrightError, match=cause):
        check(with_table(tmp_path, *rows))


@pytest.mark.parametrize("cell", ["[2, 3, 12, 3, 12, 20, 2, 20]", "12 9 5 6"])
def test_polygons_and_boxes_in_a_table_are_not_runs(tmp_path, cell):
    with pytest.raises(MaskwrightError, match="no labels"):
        check(with_table(tmp_path, ("id", "segmentation"), ("a", cell)))


def test_a_submission_is_no_label(tmp_path):
    with_table(tmp_path, ("id", "rle"), ("a", RUNS))
    write(tmp_path / "sample_submission.csv", "id,rle\na,1 1")
    assert pixels(tmp_path) == {"object": 170}
