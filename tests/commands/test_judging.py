"""Scores by image, `compare` and `review`."""

import csv
import shutil

import numpy as np
import pytest
from helpers import blob_set, blobs, cli, save, write
from PIL import Image
from sklearn.metrics import jaccard_score

import maskwright
from maskwright import MaskwrightError
from maskwright.scoring.label_review import rank_for_labelling


def test_each_image_gets_a_row_from_evaluate_and_from_score(trained, tmp_path, capsys):
    data, run = trained
    masks = maskwright.predict(run, data / "test" / "images", out=tmp_path / "masks").masks
    scores = cli(capsys, "evaluate", run, "--per-image", tmp_path / "a.csv", "--spacing", "0.5,2")[1]
    maskwright.score(tmp_path / "masks", data, split="test", per_image=tmp_path / "b.csv", spacing=(0.5, 2))
    assert (tmp_path / "a.csv").read_text() == (tmp_path / "b.csv").read_text()
    rows = list(csv.DictReader((tmp_path / "a.csv").read_text().splitlines()))
    for row, mask in zip(rows, masks, strict=True):
        true, predicted = (np.ravel(Image.open(path)) for path in (data / "test" / "masks" / mask.name, mask))
        assert float(row["miou"]) == pytest.approx(jaccard_score(true, predicted, average="macro"))
    first = scores["classes"][1]
    assert first["boundaries"]["hd95"] == pytest.approx(np.mean([float(row[f"hd95 {first['name']}"]) for row in rows]))
    with pytest.raises(MaskwrightError, match="no table of scores"):
        maskwright.evaluate(run, per_image=masks[0])


def test_compare_tells_a_real_difference_from_none_and_refuses_other_data(trained, tmp_path, capsys):
    blob_set(tmp_path / "data" / "train", 3)
    blob_set(tmp_path / "data" / "test", 8, seed=1)
    good, poor = (maskwright.train(tmp_path / "data", out=tmp_path / str(n), model="tiny", steps=n) for n in (40, 1))
    worse, itself = cli(capsys, "compare", good.run, poor.run, good.run)[1]["differences"]
    assert worse["difference"] == pytest.approx(poor.scores.miou - good.scores.miou)
    assert worse["interval"][0] < worse["difference"] < worse["interval"][1] < 0
    assert (worse["clear"], itself["clear"], itself["interval"]) == (True, False, [0, 0])
    assert good.scores.interval[0] < good.scores.miou < good.scores.interval[1]
    with pytest.raises(MaskwrightError, match=r"scored on different data.*test/images"):
        maskwright.compare(good, trained[1])


@pytest.mark.parametrize("model", ["tiny", "dinov2-small"])
def test_review_finds_the_spoiled_label_and_the_strange_image(tmp_path, capsys, model):
    data = blob_set(tmp_path / "data", 9)
    run = maskwright.train(data, out=tmp_path / "run", model=model, steps=50, set={"model.scale": 2}, score=False)
    labels = np.array(Image.open(data / "masks" / "s0n4.png"))
    save(data / "masks" / "s0n4.png", labels * (labels != 2))
    for seed in range(4):
        save(tmp_path / "new" / f"{seed}.png", blobs(50 + seed)[0])
    save(tmp_path / "new" / "sub" / "strange.png", blobs(3)[0] // 2 + blobs(4)[0][::-1, ::-1] // 2)
    shutil.copy(data / "images" / "s0n0.png", tmp_path / "new")
    mine = write(run.run / "review" / "notes.txt", "mine")
    code, found, _ = cli(capsys, "review", run.run, tmp_path / "new", "--folds", 2)
    first, (rows, columns) = found["suspects"][0], np.nonzero(labels == 2)
    assert (code, first["image"], len(found["suspects"])) == (0, "images/s0n4.png", 9)
    np.testing.assert_allclose(first["box"], (rows.min(), columns.min(), 16, 14), atol=5)
    assert (found["label_next"][0]["image"], len(found["label_next"])) == ("sub/strange.png", 5)
    assert ((run.run / first["picture"]).is_file(), mine.exists()) == (True, True)
    assert "Labels to check" in (run.run / "report.html").read_text()


def test_a_pick_makes_its_twin_less_urgent():
    new = np.array([[5, 0], [5, 0.01], [0, 5], [0, 0.01]])
    assert [at for at, _ in rank_for_labelling(np.array([[1], [0.9], [0.5], [1]]), new, np.zeros((1, 2)))][:2] == [0, 2]
