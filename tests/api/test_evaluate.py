"""`evaluate`."""

import csv
import json

import numpy as np
import pytest
from helpers import blob_set, cli, with_masks, write
from PIL import Image
from sklearn.metrics import confusion_matrix, jaccard_score

import maskwright
from maskwright import MaskwrightError


def test_evaluate_score_and_scikit_learn_agree_count_for_count(trained, tmp_path, capsys):
    data, run = trained
    assert cli(capsys, "predict", run, data / "test" / "images", "--out", tmp_path)[0] == 0
    evaluated = cli(capsys, "evaluate", run, "--split", "test")[1]
    true, predicted = (
        np.stack([Image.open(p) for p in sorted(f.glob("*.png"))]).ravel() for f in (data / "test" / "masks", tmp_path)
    )
    assert evaluated["confusion"] == confusion_matrix(true, predicted).tolist()
    assert evaluated["miou"] > 0.8
    assert evaluated["held_out"] is True
    assert json.loads((run / "scores.json").read_text()) == {"format": 1, **evaluated}
    for truth in ([data / "test" / "masks"], [data / "test"], [data, "--split", "test"]):
        scored = cli(capsys, "score", tmp_path, *truth)[1]
        assert scored["confusion"] == evaluated["confusion"]
        assert scored["classes"] == evaluated["classes"]
        assert scored["images"] == evaluated["images"]


def test_a_run_has_its_files_and_scores_on_training_images_say_so(trained, capsys):
    data, run = trained
    assert {"plan.json", "log.txt", "metrics.jsonl", "tensorboard", "model"} <= {path.name for path in run.iterdir()}
    assert (run / "checkpoints" / "best.pt").exists()
    assert all(text in (run / "log.txt").read_text() for text in ("Command:", "Plan, for", "Saved", "mean Dice"))
    scores = cli(capsys, "evaluate", run, data)[1]
    assert scores["images"] == 11
    assert scores["held_out"] is False


@pytest.mark.slow
def test_a_one_pixel_line_is_scored_at_its_own_size_by_a_coarse_model(tmp_path):
    mask = np.zeros((64, 64), np.uint8)
    mask[:, 30] = 1
    data, run = with_masks(tmp_path / "data", mask), tmp_path / "run"
    maskwright.train(data, out=run, model="dinov2-small", steps=2, set={"model.scale": 0.25})
    scores = maskwright.evaluate(run, data)
    assert np.sum(scores.confusion, 1).tolist() == [4096 - 64, 64]
    maskwright.predict(run, data / "images", out=tmp_path / "out")
    assert maskwright.score(tmp_path / "out", data / "masks").confusion == scores.confusion


def test_evaluate_refuses_unknown_values_and_a_class_absent_everywhere_is_null(trained, tmp_path, capsys):
    run = trained[1]
    data = blob_set(tmp_path / "new", 1, seed=9, values=(0, 3, 5))
    code, _, said = cli(capsys, "evaluate", run, data)
    assert code == 2
    assert "no known class: 5" in said
    assert cli(capsys, "evaluate", run, data, "--ignore", 5)[1]["classes"][2]["iou"] is None


def test_evaluate_aligns_classes_in_another_order(tmp_path):
    write(blob_set(tmp_path / "data", 2) / "classes.txt", "a\nb\nc")
    maskwright.train(tmp_path / "data", out=tmp_path / "run", model="tiny", steps=1, score=False)
    write(blob_set(tmp_path / "other", 2, values=(0, 2, 1)) / "classes.txt", "a\nc\nb")
    expected = maskwright.evaluate(tmp_path / "run", tmp_path / "data").confusion
    assert maskwright.evaluate(tmp_path / "run", tmp_path / "other").confusion == expected


def test_a_class_ignored_only_in_evaluation_has_no_score(trained, tmp_path):
    data, run = trained
    maskwright.predict(run, data / "test" / "images", out=tmp_path)
    evaluated = maskwright.evaluate(run, ignore=3)
    assert evaluated.classes[1].iou is None
    assert evaluated.miou == maskwright.score(tmp_path, data / "test", ignore=3).miou


def test_each_image_gets_a_row_from_evaluate_and_from_score(trained, tmp_path, capsys):
    data, run = trained
    masks = maskwright.predict(run, data / "test" / "images", out=tmp_path / "masks").masks
    scores = cli(capsys, "evaluate", run, "--per-image", tmp_path / "a.csv", "--spacing", "0.5,2")[1]
    maskwright.score(tmp_path / "masks", data, split="test", per_image=tmp_path / "b.csv", spacing=(0.5, 2))
    with_model, without = ((tmp_path / name).read_text().splitlines() for name in ("a.csv", "b.csv"))
    assert [line.rsplit(",", 3)[0] for line in with_model] == without
    rows = list(csv.DictReader((tmp_path / "a.csv").read_text().splitlines()))
    for row, mask in zip(rows, masks, strict=True):
        true, predicted = (np.ravel(Image.open(path)) for path in (data / "test" / "masks" / mask.name, mask))
        assert float(row["miou"]) == pytest.approx(jaccard_score(true, predicted, average="macro"))
    first = scores["classes"][1]
    assert first["boundaries"]["hd95"] == pytest.approx(np.mean([float(row[f"hd95 {first['name']}"]) for row in rows]))
    with pytest.raises(MaskwrightError, match="no table of scores"):
        maskwright.evaluate(run, per_image=masks[0])
