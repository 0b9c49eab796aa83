"""What the values in masks mean."""

import cv2
import numpy as np
import pytest
from helpers import COLORS, UTM, noise, problems, save, save_tiff, stripes, understood, values_of, with_masks, write
from PIL import Image

import maskwright
from maskwright import MaskwrightError, check

SCENE = stripes()
OPAQUE = np.full((32, 32), 255, np.uint8)


def disc(soft=False):
    return cv2.circle(np.zeros((64, 64), np.uint8), (32, 32), 20, 255, -1, cv2.LINE_AA if soft else cv2.LINE_8)


def test_palette_masks_keep_their_indices_even_under_a_black_palette(tmp_path):
    with_masks(tmp_path, SCENE, SCENE, palette=COLORS)
    save(tmp_path / "masks" / "1.png", SCENE, np.zeros((3, 3)))
    result, masks = understood(tmp_path)
    assert values_of(result) == [0, 1, 2]
    assert all(np.array_equal(mask, SCENE) for mask in masks.values())


def test_palettes_that_number_the_same_colours_differently_are_read_by_colour(tmp_path):
    with_masks(tmp_path, SCENE, SCENE, palette=COLORS)
    save(tmp_path / "masks" / "1.png", 2 - SCENE, COLORS[2::-1])
    assert all(np.array_equal(mask, COLORS[SCENE]) for mask in understood(tmp_path)[1].values())


def test_random_palettes_over_the_same_indices_are_read_by_index(tmp_path):
    with_masks(tmp_path, *[SCENE] * 3)
    for index in range(3):
        save(tmp_path / "masks" / f"{index}.png", SCENE, noise(index)[0])
    assert values_of(check(tmp_path)) == [0, 1, 2]


@pytest.mark.parametrize(
    ("values", "classes"),
    [
        ((0, 255), [0, 255]),
        ((0, 1, 255), [0, 1]),
        ((0, 5, 15, 255), [0, 5, 15]),
        ((0, 128, 255), [0, 128, 255]),
        ((0, 85, 170, 255), [0, 85, 170, 255]),
    ],
)
def test_255_is_void_beside_small_ids_and_a_class_among_spread_levels(tmp_path, values, classes):
    result = check(with_masks(tmp_path, stripes(values), stripes(values[:-1])))
    assert values_of(result) == classes
    assert result.ignored_pixels == (255 not in classes) * (stripes(values) == 255).sum()


def test_masks_of_0_1_beside_masks_of_0_255_are_a_question(tmp_path):
    data = with_masks(tmp_path / "data", stripes((0, 1)), stripes((0, 255)))
    with pytest.raises(MaskwrightError, match="--ignore 255"):
        check(data)
    assert check(data, ignore=255).ignored_pixels == 512
    assert [item.pixels for item in check(data, classes=write(tmp_path / "map.txt", "255 -> 1")).classes] == [
        1024,
        1024,
    ]


@pytest.mark.parametrize(
    ("mask", "suffix", "cause"), [(disc(), ".jpg", "JPEG"), (disc(soft=True), ".png", "soft edges")]
)
def test_noise_and_soft_edges_are_snapped_by_a_printed_rule(tmp_path, mask, suffix, cause):
    result, masks = understood(with_masks(tmp_path, mask, suffix=suffix))
    assert values_of(result) == [0, 255]
    assert cause in problems(result, "stray-values")[0].message
    np.testing.assert_array_equal(masks["images/0"], np.where(mask >= 128, 255, 0))
    assert result.classes[1].pixels == (mask >= 128).sum()


def test_colour_jpeg_masks_never_get_a_wrong_class(tmp_path):
    truth = np.array([[0, 0, 0], [255, 0, 0], [0, 255, 0], [255, 255, 0]], np.uint8)[stripes((0, 1, 2, 3), (100, 150))]
    result, masks = understood(with_masks(tmp_path, truth, suffix=".jpg", quality=85))
    assert len(result.classes) == 4
    wrong = np.abs(masks["images/0"].astype(int) - truth).max(2) > 8
    assert wrong.sum() == result.ignored_pixels < 0.1 * wrong.size


def test_thin_classes_are_not_taken_for_soft_edges(tmp_path):
    mask = stripes((0, 200), (64, 64))
    mask[5:60:5, :] = np.arange(1, 12)[:, None]
    assert values_of(check(with_masks(tmp_path, mask))) == [*range(12), 200]


def test_jpeg_masks_of_small_ids_are_refused(tmp_path):
    with pytest.raises(MaskwrightError, match="Export them as PNG"):
        check(with_masks(tmp_path, stripes(size=(50, 50)), suffix=".jpg"))


FORMS = {
    "grey": (SCENE, ".png"),
    "grey and alpha": (np.dstack([SCENE, OPAQUE]), ".png"),
    "equal channels": (np.dstack([SCENE] * 3), ".png"),
    "opaque RGBA": (np.dstack([SCENE] * 3 + [OPAQUE]), ".png"),
    "16-bit": (SCENE.astype(np.uint16), ".png"),
    "gif": (SCENE, ".gif"),
    "bmp": (SCENE, ".bmp"),
    "tiff": (SCENE, ".tif"),
    "signed tiff": (SCENE.astype(np.int32), ".tiff"),
    "float tiff": (SCENE.astype(np.float32), ".tif"),
    "npy": (SCENE.astype(np.int64), ".npy"),
    "npy with a channel": (SCENE[..., None].astype(np.float64), ".npy"),
    "npy channel first": (SCENE[None].astype(">i2"), ".npy"),
}


@pytest.mark.parametrize("form", FORMS)
def test_one_scene_gives_the_same_labels_in_every_mask_form(tmp_path, form):
    array, suffix = FORMS[form]
    save(tmp_path / "images" / "0.png", noise())
    save(tmp_path / "masks" / f"0{suffix}", array)
    np.testing.assert_array_equal(understood(tmp_path)[1]["images/0"], SCENE)


def test_a_gif_keeps_its_grey_levels(tmp_path):
    result = check(with_masks(tmp_path, stripes((0, 1, 2, 255)), suffix=".gif"))
    assert (values_of(result), result.ignored_pixels) == ([0, 1, 2], 256)


def test_colours_use_one_table_and_unknown_ones_are_listed(tmp_path):
    data = with_masks(tmp_path / "data", COLORS[SCENE], COLORS[stripes((0, 2))])
    assert values_of(check(data)) == ["#000000", "#008000", "#800000"]
    with pytest.raises(MaskwrightError, match="#008000, which it does not list"):
        check(data, classes=write(tmp_path / "two.csv", "name,color\nground,#000000\nroof,#800000"))


def test_transparency_is_no_label_beside_a_background_and_else_the_background(tmp_path):
    corner = np.dstack([COLORS[SCENE], OPAQUE])
    corner[:4, :4, 3] = 0
    assert check(with_masks(tmp_path / "a", corner)).ignored_pixels == 16
    for name, paint in (("b", 0), ("c", 200)):
        strokes = np.dstack([np.full((32, 32, 3), (paint, 0, 0), np.uint8), stripes((0, 0, 0, 255))])
        assert [item.pixels for item in check(with_masks(tmp_path / name, strokes)).classes] == [768, 256]


@pytest.mark.parametrize("suffix", [".png", ".tif", ".bmp", ".gif"])
def test_one_bit_masks_have_two_classes(tmp_path, suffix):
    result, masks = understood(with_masks(tmp_path, Image.fromarray(stripes((1, 0, 0, 0)) > 0), suffix=suffix))
    assert result.ignored_pixels == 0
    np.testing.assert_array_equal(masks["images/0"], stripes((255, 0, 0, 0)))


@pytest.mark.slow
def test_large_ids_survive_into_predictions(tmp_path):
    mask = stripes((0, 1, 256, 300), dtype=np.uint16)
    for index in range(2):
        save(tmp_path / "data" / "images" / f"{index}.png", (COLORS[stripes((0, 1, 2, 3))] + noise(index) // 8))
        save(tmp_path / "data" / "masks" / f"{index}.png", mask)
    maskwright.train(tmp_path / "data", out=tmp_path / "run", model="tiny", steps=40, score=False)
    written = maskwright.predict(tmp_path / "run", tmp_path / "data" / "images", out=tmp_path / "out").masks[0]
    assert np.unique(Image.open(written)).tolist() == [0, 1, 256, 300]


@pytest.mark.parametrize(
    ("gap", "dtype", "nodata"),
    [(-1, np.int16, None), (np.nan, np.float32, None), (0, np.uint8, 0), (-9999, np.float32, -9999)],
)
def test_sparse_labels_leave_their_gaps_out(tmp_path, gap, dtype, nodata):
    mask = np.full((32, 32), gap, dtype)
    mask[3, 4], mask[20, 21] = 1, 2
    save_tiff(tmp_path / "images" / "a.tif", noise(), **UTM)
    save_tiff(tmp_path / "labels" / "a.tif", mask, nodata=nodata, **UTM)
    result = check(tmp_path)
    assert (values_of(result), result.ignored_pixels) == ([1, 2], 1022)


def test_nodata_beside_a_single_class_is_the_background(tmp_path):
    save_tiff(tmp_path / "images" / "a.tif", noise(), **UTM)
    save_tiff(tmp_path / "labels" / "a.tif", stripes((0, 1)), nodata=0, **UTM)
    assert values_of(check(tmp_path)) == [0, 1]


def test_fractions_are_no_labels(tmp_path):
    with_masks(tmp_path, SCENE.astype(np.float32), SCENE / np.float32(4), suffix=".tif")
    assert "fractions" in problems(check(tmp_path), "unreadable")[0].message


def test_too_many_values_are_refused(tmp_path):
    mask = np.repeat(np.arange(1600, dtype=np.uint16).reshape(40, 40), 8, 1)
    with pytest.raises(MaskwrightError, match="1,024"):
        check(with_masks(tmp_path, mask), objects=False)


def test_renumbering_happens_at_once_and_alike_in_evaluation(tmp_path):
    data = with_masks(tmp_path / "data", stripes((0, 1, 2, 2, 255), (30, 30)))
    mapping = write(tmp_path / "map.yaml", "0: ignore\n1: 2\n2: 1\n")
    result, masks = understood(data, classes=mapping)
    np.testing.assert_array_equal(masks["images/0"], stripes((0, 2, 1, 1, 0), (30, 30)))
    assert ([item.pixels for item in result.classes], result.ignored_pixels) == ([360, 180], 360)
    maskwright.train(data, out=tmp_path / "run", classes=mapping, model="tiny", steps=2, score=False)
    maskwright.predict(tmp_path / "run", data / "images", out=tmp_path / "out")
    evaluated = maskwright.evaluate(tmp_path / "run")
    assert [item.pixels for item in evaluated.classes] == [360, 180]
    assert maskwright.score(tmp_path / "out", data / "masks", classes=mapping).confusion == evaluated.confusion


def test_ignoring_all_but_one_class_is_refused(tmp_path):
    data = with_masks(tmp_path / "data", stripes((0, 1)))
    assert not check(data, ignore=0).ok
    with pytest.raises(MaskwrightError, match="two classes"):
        maskwright.train(data, out=tmp_path / "run", ignore=0, steps=1, skip_bad=True)


def test_a_class_file_saves_thin_classes_from_jpeg_noise(tmp_path):
    truth = np.array([[0, 0, 0], [0, 250, 0]], np.uint8)[stripes((0, 1), (96, 96))]
    truth[:, 20:22] = (255, 0, 0)
    data = with_masks(tmp_path / "data", truth, suffix=".jpg", quality=90)
    result = check(data, classes=write(tmp_path / "c.txt", "0 0 0 soil\n0 250 0 crop\n255 0 0 weed"))
    assert values_of(result) == ["#000000", "#00fa00", "#ff0000"]
    assert check(data).ignored_pixels >= 192  # Without the file they are no label, and never background.


def test_one_mask_that_was_once_a_jpeg_does_not_stop_the_set(tmp_path):
    truth = noise(size=(2, 3)).repeat(45, 0).repeat(45, 1)
    once = np.array(Image.open(save(tmp_path / "once.jpg", truth, quality=95)))
    result, masks = understood(with_masks(tmp_path / "data", truth, truth, once))
    assert len(result.classes) == 6
    assert (masks["images/2"] == truth).all(2).mean() > 0.9


@pytest.mark.parametrize(
    ("paper", "ink", "suffix"), [((0, 0, 0), (255, 0, 0), ".png"), ((255,) * 3, (0, 0, 0), ".jpg")]
)
def test_soft_thin_lines_are_one_class(tmp_path, paper, ink, suffix):
    mask = np.full((96, 96, 3), paper, np.uint8)
    for end in (17, 50, 90):
        cv2.line(mask, (0, 3), (95, end), ink, 1, cv2.LINE_AA)
    assert len(check(with_masks(tmp_path, mask, suffix=suffix)).classes) == 2


def test_nearly_equal_values_are_pointed_out(tmp_path):
    assert problems(check(with_masks(tmp_path, stripes((0, 255)), stripes((0, 254)))), "near-values")
