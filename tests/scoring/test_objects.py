"""Matching objects, against torchmetrics and MONAI; and the verdicts on images."""

import numpy as np
import pytest
import torch
from helpers import noise, save, write
from hypothesis import given
from hypothesis import strategies as st
from monai.metrics import compute_panoptic_quality
from object_files import cells, clouds
from skimage import measure
from torchmetrics.functional.detection import panoptic_quality

import maskwright
from maskwright.schema.classes import IGNORE
from maskwright.schema.counts import Fate, ImageCounts
from maskwright.scoring.matching import InstanceMatcher, Numbers
from maskwright.scoring.verdicts import verdicts


def matching(truth, predicted, true_classes=None, predicted_classes=None):
    sides = [(truth, true_classes), (predicted, predicted_classes)]
    sides = [(numbers, (numbers > 0).astype(np.int16) if classes is None else classes) for numbers, classes in sides]
    matcher = InstanceMatcher()
    for rows in np.array_split(np.arange(len(truth)), 3):
        matcher.add(*(Numbers(numbers[rows], classes[rows]) for numbers, classes in sides))
    return matcher.match()


def nearly_alike(seed):
    truth, other = clouds(seed, (40, 40))[0], clouds(seed + 1, (40, 40))
    return truth, np.where(other[1] > 220, other[0], np.roll(truth, seed % 2, 0))


@given(st.integers(0, 10**6))
def test_matches_are_those_of_monai(seed):
    truth, predicted = (measure.label(indices == 1) for indices in nearly_alike(seed))
    counts = matching(truth, predicted).counts()
    expected = compute_panoptic_quality(torch.tensor(predicted), torch.tensor(truth), output_confusion_matrix=True)
    found = counts.matched, counts.predicted - counts.matched, counts.true - counts.matched, counts.iou_sum
    assert found == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@given(st.integers(0, 10**6))
def test_with_classes_and_unlabelled_pixels_the_quality_is_that_of_torchmetrics(seed):
    true_classes, classes = nearly_alike(seed)
    true_classes[5:14, 8:30] = IGNORE
    truth, predicted = measure.label(true_classes.clip(min=0)), measure.label(classes)
    counts = matching(truth, predicted, true_classes, classes).counts()

    sides = (torch.tensor(np.dstack(side))[None] for side in ((classes, predicted), (true_classes, truth)))
    by_class = panoptic_quality(*sides, things={1, 2}, stuffs={0}, return_per_class=True)[0]
    for index in (1, 2):
        one = matching(truth * (true_classes == index), predicted * (classes == index), true_classes, classes).counts()
        assert 2 * one.iou_sum / (one.true + one.predicted) == pytest.approx(by_class[index - 1].item(), abs=1e-5)
        counts = counts.replace(iou_sum=counts.iou_sum - one.iou_sum)
    assert counts.iou_sum == pytest.approx(0, abs=1e-9)


def test_each_kind_of_error_is_counted_and_pictured():
    truth = np.array([[1, 1, 0, 2, 2, 2, 2, 0, 3, 3, 4, 4, 0, 5, 0, 0]] * 3)
    found = np.array([[9, 9, 0, 1, 1, 2, 2, 0, 3, 3, 3, 3, 0, 0, 0, 4]] * 3)
    matched = matching(truth, found)
    counts = matched.counts()
    assert (counts.true, counts.predicted, counts.matched, counts.splits, counts.merges) == (5, 5, 1, 1, 1)
    fates = matched.fates(truth, found)[0, [0, 2, 3, 8, 13, 15]]
    assert fates.tolist() == [Fate.MATCHED, Fate.NONE, Fate.SPLIT, Fate.MERGED, Fate.MISSED, Fate.SPURIOUS]


def test_an_object_of_the_wrong_class_is_no_match_and_spoils_both_counts():
    numbers = np.array([[1, 1, 0, 2, 2]] * 3)
    counts = matching(numbers, numbers, np.sign(numbers), numbers).counts()
    assert (counts.matched, counts.count_error) == (1, 2)


@pytest.mark.parametrize("is_numbered", [True, False])
def test_score_takes_numbered_predictions_as_they_are_and_plain_ones_by_region(tmp_path, is_numbered):
    regions = 0
    for seed in range(6):
        numbers = cells(seed)[1]
        regions += measure.label(numbers > 0).max()
        save(tmp_path / "truth" / f"{seed}.png", numbers)
        save(tmp_path / "found" / f"{seed}.png", (9 - numbers if is_numbered else np.uint8(255)) * (numbers > 0))
    scores = maskwright.score(tmp_path / "found", tmp_path / "truth", objects=True)
    found = scores.objects
    assert (scores.miou, found.true, found.predicted) == (1, 48, 48 if is_numbered else regions)
    assert found.count_error == pytest.approx(1 - found.predicted / 48)
    assert (found.panoptic_quality == 1) == is_numbered


def test_images_are_missed_or_falsely_flagged_class_by_class(tmp_path):
    pairs = [(0, 0), (0, 1), (0, 1), (1, 0), (1, 1), (1, 2), (2, 2)]
    for index, pair in enumerate(pairs):
        for name, value in zip(("truth", "found"), pair, strict=True):
            save(tmp_path / name / f"{index}.png", np.pad(np.full((4, 4), value, np.uint8), (3, 3 + index)))
    scores = maskwright.score(tmp_path / "found", tmp_path / "truth")
    rows = [(item.missed_images, item.false_alarm_images, item.precision, item.recall) for item in scores.classes[1:]]
    assert rows == [(2, 2, 1 / 3, 1 / 3), (0, 1, 1 / 2, 1)]
    assert "Missed 1 of 4 positive images; false alarms on 2 of 3 empty images" in str(scores)


def test_the_curve_holds_the_mildest_flags_that_no_others_beat():
    def image(is_bad, largest, up_to):
        sizes = [largest * (threshold <= up_to) for threshold in (0.5, 0.7, 0.3, 0.9, 0.1, 0.97, 0.99, 0.999)]
        counts = {"right": (90, 0), "true": (90, 10 * is_bad), "predicted": (90, largest)}
        return ImageCounts(name="", group="", digest="", largest_regions=sizes, **counts)

    bad, good = [image(True, 300, 1), image(True, 30, 0.7)], [image(False, 7, 1), image(False, 60, 0.8)]
    found = verdicts([*bad, *good], background=0)
    assert (found.as_scored.missed, found.as_scored.false_alarms) == (0, 2)
    curve = [(point.flags, point.missed, point.false_alarms) for point in found.curve]
    assert curve == [("--threshold 0.5 --min-size 10", 0, 1), ("--threshold 0.9 --min-size 10", 1, 0)]


def test_objects_in_a_coco_crowd_are_neither_right_nor_wrong(tmp_path):
    def square(left, right, crowd):
        return {
            "image_id": 1,
            "category_id": 1,
            "iscrowd": crowd,
            "segmentation": [[left, 2, right, 2, right, 9, left, 9]],
        }

    save(tmp_path / "truth" / "a.png", noise())
    listed = {"images": [{"id": 1, "file_name": "a.png"}], "categories": [{"id": 1, "name": "cell"}]}
    write(tmp_path / "truth" / "coco.json", listed | {"annotations": [square(1, 8, 0), square(12, 30, 1)]})
    found = np.zeros((32, 32), np.uint8)
    found[2:9, 1:8], found[2:9, 12:20], found[2:9, 21:30] = 1, 2, 3
    save(tmp_path / "found" / "a.png", found)
    objects = maskwright.score(tmp_path / "found", tmp_path / "truth", objects=True).objects
    assert (objects.true, objects.predicted, objects.f1) == (1, 1, 1)
