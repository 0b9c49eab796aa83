"""Scores of classes that overlap, against torchmetrics and MONAI, and from each command that gives them."""

import csv
import json
import shutil

import numpy as np
import pytest
import tifffile
import torch
from helpers import save, write
from monai.metrics import compute_dice, compute_hausdorff_distance
from PIL import Image
from scipy import ndimage
from sharing import shared_fixture
from torchmetrics.functional import classification as reference
from volume_files import placed, save_volume

import maskwright
from maskwright import MaskwrightError
from maskwright.models.segmenter import load_segmenter

NAMES = ("across", "down", "spot")
COMPARED = {"miou", "mean_dice", "accuracy", "classes", "interval", "accuracy_interval", "unpredicted"}


def smooth(seed, shape):
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(3, *shape)), (0, *[3] * len(shape)))
    return field / field.std()


def save_masks(folder, name, masks, names=NAMES, level=255):
    for class_name, mask in zip(names, masks, strict=True):
        save(folder / class_name / f"{name}.png", mask * np.uint8(level))


def save_pair(folder, seed, masks, names=NAMES):
    """Each class brightens a band. The top rows have no data."""
    image = np.random.default_rng(seed).integers(130, size=(40, 48, 4), dtype=np.uint8)
    image[..., :3] += np.uint8(110) * np.moveaxis(masks, 0, -1)
    image[:3, :, 3], image[3:, :, 3] = 0, 255
    save(folder / "images" / f"{chr(97 + seed) * 4}.png", image)
    save_masks(folder / "masks", chr(97 + seed) * 4, masks[: len(names)], names)


def true_masks(seed):
    return smooth(seed, (40, 48)) > (9 if seed in (1, 9) else 0.3)


@shared_fixture
def overlapping(folder):
    for seed in range(16):
        save_pair(folder / "data" / ("test" if seed < 6 else "val" if seed < 8 else "train"), seed, true_masks(seed))
    maskwright.train(folder / "data", out=folder / "run", overlapping=True, model="tiny", steps=40)
    maskwright.predict(folder / "run", folder / "data/test/images", out=folder / "masks")
    return folder


def assert_same(ours, theirs):
    assert ours.model_dump(include=COMPARED) == theirs.model_dump(include=COMPARED)


def test_class_masks_of_both_1_and_255_are_refused(tmp_path):
    for seed, level in {0: 1, 2: 255}.items():
        save_pair(tmp_path / "data", seed, true_masks(seed))
        save_masks(tmp_path / "found", chr(97 + seed) * 4, true_masks(seed), level=level)
    with pytest.raises(MaskwrightError, match="both 1 and 255"):
        maskwright.score(tmp_path / "found", tmp_path / "data", overlapping=True)


def test_scores_of_masks_from_another_tool_equal_torchmetrics(tmp_path):
    truth = np.array([true_masks(seed) for seed in range(6)])
    predicted = np.array([smooth(seed, (40, 48)) + 0.5 * smooth(seed + 9, (40, 48)) > 0.3 for seed in range(6)])
    for seed in range(6):
        save_pair(tmp_path / "data", seed, truth[seed])
        save_masks(tmp_path / "found", chr(97 + seed) * 4, predicted[seed], level=1)
    table = tmp_path / "scores.csv"
    scores = maskwright.score(tmp_path / "found", tmp_path / "data", overlapping=True, per_image=table)

    target = torch.tensor(truth).long()
    target[:, :, :3] = 255
    given = {"preds": torch.tensor(predicted), "target": target, "num_labels": 3, "ignore_index": 255}
    for name, theirs in {
        "iou": "jaccard_index",
        "dice": "f1_score",
        "precision": "precision",
        "recall": "recall",
    }.items():
        expected = getattr(reference, f"multilabel_{theirs}")(**given, average="none").tolist()
        assert [getattr(item, name) for item in scores.classes] == pytest.approx(expected)
    means = reference.multilabel_jaccard_index, reference.multilabel_f1_score, reference.multilabel_accuracy
    assert [scores.miou, scores.mean_dice, scores.accuracy] == pytest.approx([mean(**given).item() for mean in means])
    assert np.mean(scores.accuracy_interval) == pytest.approx(scores.accuracy)
    assert (scores.multi_label, scores.confusion, scores.verdicts.as_scored.false_alarms) == (True, (), 1)
    assert "pixel accuracy" not in str(scores)
    rows = list(csv.DictReader(table.open()))
    assert {row["pixels"] for row in rows} == {str(37 * 48)}
    assert np.mean([float(row["multi-label accuracy"]) for row in rows]) == pytest.approx(scores.accuracy)

    lone = maskwright.score(tmp_path / "found", tmp_path / "data/masks", overlapping=True, per_image=table)
    assert lone.miou == pytest.approx(reference.multilabel_jaccard_index(given["preds"], torch.tensor(truth), 3).item())
    (tmp_path / "found/down/aaaa.png").unlink()
    with pytest.raises(MaskwrightError, match="folder of down has no such mask"):
        maskwright.score(tmp_path / "found", tmp_path / "data", overlapping=True)


def test_planes_that_overlap_are_never_flattened_in_silence(tmp_path):
    (tmp_path / "truth").mkdir()
    for seed in (2, 3):
        tifffile.imwrite(tmp_path / "truth" / f"{seed}.tif", true_masks(seed)[:2] * np.uint8(255))
        save(tmp_path / "found" / f"{seed}.png", true_masks(seed)[0].astype(np.uint8))
    with pytest.raises(MaskwrightError, match=r"Classes overlap: .* pass --overlapping"):
        maskwright.score(tmp_path / "found", tmp_path / "truth")
    with pytest.raises(MaskwrightError, match="a folder of masks for each"):
        maskwright.score(tmp_path / "found", tmp_path / "truth", overlapping=True)


def test_label_maps_of_regions_get_monais_dice_and_distances_by_case(tmp_path):
    truth = np.array([np.digitize(smooth(seed, (12, 16, 20))[0], (-0.3, 0.3, 0.8)) for seed in range(3)], np.uint8)
    predicted = np.roll(truth, 1, 2)
    for name, maps in (("truth", truth), ("found", predicted)):
        for case, one in enumerate(maps):
            save_volume(tmp_path / name / f"case{case}.nii.gz", placed(one, (2, 1, 1)))
    regions = {"background": 0, "whole": [1, 2, 3], "core": [2, 3], "enhancing": 3}
    write(tmp_path / "truth/dataset.json", json.dumps({"labels": regions, "regions_class_order": [1, 2, 3]}))
    scores = maskwright.score(tmp_path / "found", tmp_path / "truth", boundaries=True)

    masks = [torch.tensor(np.stack([maps >= least for least in (1, 2, 3)], 1)) for maps in (predicted, truth)]
    assert [item.name for item in scores.classes] == ["whole", "core", "enhancing"]
    assert [item.case_dice for item in scores.classes] == pytest.approx(compute_dice(*masks).mean(0).tolist())
    assert scores.case_dice == pytest.approx(compute_dice(*masks).mean().item())
    hd95 = compute_hausdorff_distance(*masks, include_background=True, percentile=95, spacing=(2, 1, 1))
    assert [item.boundaries.hd95 for item in scores.classes] == pytest.approx(hd95.mean(0).tolist())


def test_label_maps_of_regions_may_lie_in_a_folder_for_each_case(tmp_path):
    for case in range(3):
        truth = np.digitize(smooth(case, (20, 24))[0], (-0.3, 0.5)).astype(np.uint8)
        save(tmp_path / "truth" / f"case{case}" / "seg.png", truth)
        save(tmp_path / "found" / f"case{case}" / "seg.png", truth.clip(max=1))
    regions = {"background": 0, "whole": [1, 2], "core": 2}
    write(tmp_path / "truth/dataset.json", {"labels": regions, "regions_class_order": [1, 2]})
    scores = maskwright.score(tmp_path / "found", tmp_path / "truth")
    assert ([(item.name, item.iou) for item in scores.classes], scores.images) == ([("whole", 1), ("core", 0)], 3)


@pytest.mark.parametrize("flags", [{"boundaries": True}, {"ignore": ["down"]}])
def test_score_of_predicts_folders_equals_evaluate(overlapping, flags):
    data = overlapping / "data/test"
    scores = maskwright.evaluate(overlapping / "run", data, **flags)
    assert 0.5 < scores.miou < 1
    assert (scores.classes[1].iou is None) == ("ignore" in flags)
    assert_same(maskwright.score(overlapping / "masks", data, **flags), scores)


def test_the_folder_of_one_class_is_scored_as_ordinary_masks(overlapping):
    whole = maskwright.score(overlapping / "masks", overlapping / "data/test/masks")
    alone = maskwright.score(overlapping / "masks/down", overlapping / "data/test/masks/down")
    assert (alone.multi_label, alone.classes[1].iou) == (False, whole.classes[1].iou)


def test_the_report_has_a_row_for_each_class_and_no_confusion_matrix(overlapping):
    page = (overlapping / "run/report.html").read_text()
    assert all(page.count(f"<b>{name}</b>: IoU") >= 5 for name in NAMES)
    assert "Confusion matrix" not in page
    assert "Pixel accuracy" not in page
    assert "| Class | Threshold |" in (overlapping / "run/model/README.md").read_text()
    assert maskwright.evaluate(overlapping / "run", miss_rate=0.1).verdicts.at_miss_rate.missed == 0


def test_compare_pairs_the_shared_classes_and_refuses_a_model_of_another_kind(overlapping, trained, tmp_path):
    for seed in range(8, 14):
        save_pair(tmp_path / "two", seed, true_masks(seed), NAMES[::-1][:2])
    other = maskwright.train(
        tmp_path / "two", out=tmp_path / "run", overlapping=True, model="tiny", steps=2, score=False
    )
    run, data = overlapping / "run", overlapping / "data/test"
    result = maskwright.compare(run, other, data=data, report=tmp_path / "page.html")
    ious = {item.name: item.iou for item in maskwright.evaluate(run, data).classes}
    others = {item.name: item.iou for item in maskwright.evaluate(other, data).classes}
    compared = {one.name: (one.first, one.iou) for one in result.differences[0].classes}
    assert compared == {name: (ious[name], others[name]) for name in ("down", "spot")}
    assert result.unshared == {"across": (ious["across"], None)}
    with pytest.raises(MaskwrightError, match="Only some of these models"):
        maskwright.compare(run, trained[1])


def test_folds_are_pooled_and_review_finds_the_class_that_a_label_lacks(overlapping, tmp_path, monkeypatch):
    shutil.copytree(overlapping / "data/train", tmp_path / "data")
    save(tmp_path / "data/masks/spot/kkkk.png", np.zeros((40, 48), np.uint8))
    run = maskwright.train(tmp_path / "data", out=tmp_path / "run", overlapping=True, model="tiny", steps=2, folds=2)
    assert len(run.scores.folds) == 2
    assert_same(maskwright.evaluate(run), run.scores)

    model = load_segmenter(overlapping / "run/model")
    monkeypatch.setattr(
        "maskwright.api.review.train_folds", lambda _, __, data, *___: [(data.samples, (), model, None)]
    )
    first = maskwright.review(run).suspects[0]
    assert first.image == "images/kkkk.png"
    assert "has no spot, where the model is sure of spot" in first.reason


def test_a_nested_models_label_map_scores_as_its_masks_do(tmp_path):
    for seed in range(5):
        labels = np.digitize(smooth(seed, (40, 48))[0], (0.0, 0.1, 0.2)).astype(np.uint8)
        image = np.random.default_rng(seed).integers(150, size=labels.shape, dtype=np.uint8) + 30 * labels
        save(tmp_path / "data/imagesTr" / f"case_{seed}_0000.png", image)
        save(tmp_path / "data/labelsTr" / f"case_{seed}.png", labels)
    regions = {"background": 0, "whole": [1, 2, 3], "core": [2, 3], "enhancing": 3}
    write(tmp_path / "data/dataset.json", json.dumps({"labels": regions, "regions_class_order": [1, 2, 3]}))
    run = maskwright.train(tmp_path / "data", out=tmp_path / "run", model="tiny", steps=8, score=False)
    maskwright.predict(run, tmp_path / "data/imagesTr", out=tmp_path / "masks")
    scores = maskwright.evaluate(run, tmp_path / "data")
    assert_same(maskwright.score(tmp_path / "masks", tmp_path / "data"), scores)
    for name in ("whole", "core", "enhancing"):
        shutil.rmtree(tmp_path / "masks" / name)
    assert len(np.unique(Image.open(next((tmp_path / "masks").glob("*.png"))))) > 1
    assert_same(maskwright.score(tmp_path / "masks", tmp_path / "data"), scores)
