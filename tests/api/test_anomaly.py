"""`train --anomaly`: from good images alone to verdicts, through every command."""

import csv
import shutil

import cv2
import numpy as np
import pytest
import torch
from helpers import cli, problems, same, save, weights
from scipy.spatial.distance import cdist
from sharing import shared_fixture
from starlette.testclient import TestClient

import maskwright
from maskwright.apps.serve.answers import Answerer
from maskwright.apps.serve.app import make_app
from maskwright.errors import MaskwrightError
from maskwright.inference.model import ModelOptions, open_model
from maskwright.models.networks.memory_bank import anomaly_map, squared_distances
from maskwright.training.anomaly import _coreset, _held_out_score

QUICK = {"anomaly": True, "steps": 100, "set": {"model.scale": 2, "model.blocks": 3}}


def part(seed, defect=0):
    rng = np.random.default_rng(seed)
    image = cv2.GaussianBlur(rng.normal(120, 40, (56, 70)), (0, 0), 1).astype(np.uint8)
    mask = np.zeros_like(image)
    if defect:
        cv2.circle(mask, rng.integers(15, 40, 2).tolist(), 8, defect, -1)
    return np.where(mask, 10, image).astype(np.uint8), mask


def name(seed):
    return "".join(np.random.default_rng(seed).choice(list("abcdefghijklmnopqrstuvw"), 8)) + ".png"


def parts(folder, seeds, *, defective=False, labelled=True):
    for seed in seeds:
        image, mask = part(seed, defective * (1 + seed % 2))
        save(folder / "images" / name(seed), image)
        if defective and labelled:
            save(folder / "masks" / name(seed), mask)
    return folder


@shared_fixture
def detector(folder):
    maskwright.train(parts(folder / "data", range(24)), out=folder / "run", **QUICK)
    return folder / "run"


@pytest.fixture
def new(tmp_path):
    return parts(parts(tmp_path / "new", range(100, 110)), range(110, 116), defective=True)


def test_it_finds_defects_of_any_class_that_it_has_never_seen(detector, new):
    scores = maskwright.evaluate(detector, new)
    assert [item.name for item in scores.classes] == ["background", "anomaly"]
    assert (scores.verdicts.auroc, scores.verdicts.as_scored.missed, scores.verdicts.other_images) == (1, 0, 6)
    assert scores.verdicts.as_scored.false_alarms <= 4
    assert scores.classes[1].recall > 0.8
    maskwright.predict(detector, new / "images", out=new.with_name("masks"))
    assert maskwright.score(new.with_name("masks"), new, missing_labels="background").confusion == scores.confusion


def test_confidence_is_that_of_the_mask_as_written(detector, new, tmp_path):
    maskwright.predict(detector, new / "images" / name(110), out=tmp_path / "out", summary=True, threshold=1)
    (row,) = csv.DictReader((tmp_path / "out/images.csv").read_text("utf-8-sig").splitlines())
    assert (row["class"], float(row["confidence"])) == ("", pytest.approx(1 - float(row["score"]), abs=1e-3))


def test_without_a_defect_to_score_the_report_gives_no_grade(detector):
    page = (detector / "report.html").read_text()
    assert "how many it would miss" in page
    assert "match the labels" not in page


@pytest.mark.slow
def test_predict_serve_and_the_onnx_file_agree_and_a_threshold_travels(detector, new, tmp_path):
    def judged(model, out, **flags):
        maskwright.predict(model, new / "images", out=tmp_path / out, summary=True, **flags)
        rows = csv.DictReader((tmp_path / out / "images.csv").read_text("utf-8-sig").splitlines())
        return {row["image"]: (row["flagged"] == "True", float(row["score"])) for row in rows}

    plain = judged(detector, "plain")
    assert all(flagged == (score > 0.5) for flagged, score in plain.values())
    threshold = float(np.median([score for flagged, score in plain.values() if not flagged]))
    maskwright.export(detector, out=tmp_path / "model.onnx", threshold=threshold, min_size=1)
    for image, (flagged, score) in judged(tmp_path / "model.onnx", "onnx").items():
        assert score == pytest.approx(plain[image][1], abs=1e-3)
        assert flagged == (score >= threshold)
    assert maskwright.evaluate(tmp_path / "model.onnx", new).verdicts.as_scored.threshold == threshold

    client = TestClient(
        make_app(Answerer(open_model(detector, "cpu", ModelOptions()).predictor), None), "http://127.0.0.1"
    )
    answer = client.post("/predict?output=json", files={"image": (new / "images" / name(110)).read_bytes()}).json()
    assert (answer["flagged"], answer["class"], answer["score"]) == (True, "anomaly", plain[name(110)][1])


def test_labelled_defects_are_scored_and_never_learned(detector, tmp_path):
    data = parts(shutil.copytree(detector.parent / "data", tmp_path / "data"), range(110, 114), defective=True)
    result = maskwright.train(data, out=tmp_path / "run", **QUICK)
    assert same(weights(tmp_path / "run"), weights(detector))
    assert (result.scores.held_out, result.scores.verdicts.other_images) == (True, 4)


def test_its_plan_and_its_spec_give_the_same_model_and_a_stopped_run_goes_on(detector, tmp_path):
    spec = tmp_path / "data.yaml"
    maskwright.check(detector.parent / "data", anomaly=True, write_spec=spec)
    maskwright.train(spec, out=tmp_path / "run", anomaly=True, plan=detector / "plan.json", score=False)
    shutil.rmtree(tmp_path / "run/model")
    assert maskwright.resume(tmp_path / "run").scores.held_out
    assert same(weights(tmp_path / "run"), weights(detector))


@pytest.mark.parametrize(
    ("good", "other", "is_defective"),
    [
        ("good", "scratch", False),
        ("line_1", "bad", True),
        ("parts/ok", "parts/not_ok", True),
        ("line", "defect_no_1", True),
        ("line", "bad/normal_light", False),
        ("no_defect", "defect", True),
    ],
)
def test_images_that_may_be_defective_are_never_taken_for_good(good, other, is_defective, tmp_path):
    parts(tmp_path / good, range(5))
    parts(tmp_path / other, range(5, 8), defective=True, labelled=False)
    result = maskwright.check(tmp_path, anomaly=True)
    assert (result.ok, result.splits) == (True, {"train": 5, "val": 3} if is_defective else {"train": 5})
    assert [item.pixels for item in result.classes] == [5 * 56 * 70, 0]
    left_out = {file.partition("/images")[0] for one in problems(result, "unlabelled") for file in one.files}
    assert left_out == (set() if is_defective else {other})
    assert maskwright.check(tmp_path, anomaly=True, missing_labels="background").pairs == 8


def test_it_asks_which_of_several_folders_are_good(tmp_path):
    parts(tmp_path / "class_0", range(5))
    parts(tmp_path / "class_1", range(5, 8), defective=True, labelled=False)
    with pytest.raises(MaskwrightError, match="Which of these folders"):
        maskwright.check(tmp_path, anomaly=True)


def test_folders_good_and_bad_give_the_verdicts_of_masks_and_no_pixel_score(detector, new, tmp_path):
    data, spec = tmp_path / "sorted", tmp_path / "data.yaml"
    parts(data / "good", range(100, 110))
    parts(data / "bad", range(110, 116), defective=True, labelled=False)
    maskwright.check(data, anomaly=True, write_spec=spec)
    expected = maskwright.evaluate(detector, new, miss_rate=0.2).verdicts.replace(without_masks=6)
    for source in (data, spec):
        scores = maskwright.evaluate(detector, source, miss_rate=0.2)
        assert (scores.verdicts, scores.calibration) == (expected, None)
        assert [item.pixels for item in scores.classes] == [10 * 56 * 70, 0]
        assert str(scores).startswith("Image AUROC")
        assert "of 6 defective images; false alarms on" in str(scores)
        assert "IoU" not in str(scores)
    (difference,) = maskwright.compare(detector, detector, data=data).differences
    assert (difference.headline.name, difference.headline.value) == ("image AUROC", expected.auroc)
    assert maskwright.evaluate(detector, data, images="bad").verdicts.as_scored.missed == 0


def test_folds_score_each_defective_image_once_and_train_on_none(tmp_path):
    parts(tmp_path / "data/good", range(6))
    parts(tmp_path / "data/bad", range(110, 113), defective=True, labelled=False)
    scores = maskwright.train(tmp_path / "data", out=tmp_path / "run", folds=2, **QUICK).scores
    assert (scores.held_out, scores.verdicts.empty_images, scores.verdicts.other_images) == (True, 6, 3)
    assert maskwright.evaluate(tmp_path / "run").verdicts.as_scored == scores.verdicts.as_scored
    assert maskwright.evaluate(tmp_path / "run", split="val").held_out
    assert "Image AUROC" in (tmp_path / "run/model/README.md").read_text()
    page = (tmp_path / "run/report.html").read_text()
    assert ("<div>Miss rate<b>" in page, "<div>mIoU<b>" in page) == (True, False)


def test_the_layout_of_mvtec(tmp_path):
    for seed in range(14):
        kind = ("train/good", "test/good", "test/crack", "test/hole")[max(0, seed // 2 - 3)]
        image, mask = part(seed, 255 * ("good" not in kind))
        number = seed if "train" in kind else seed % 2
        save(tmp_path / kind / f"{number:03}.png", image)
        if mask.any():
            save(tmp_path / kind.replace("test", "ground_truth") / f"{number:03}_mask.png", mask)
    result = maskwright.check(tmp_path, anomaly=True)
    assert (result.ok, result.splits) == (True, {"train": 8, "test": 6})
    assert result.classes[1].pixels == 4 * np.count_nonzero(mask)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train DATA --out OUT --anomaly --model tiny", "pretrained encoder"),
        ("train DATA --out OUT --anomaly --init RUN", "trained with --anomaly"),
        ("train DATA --out OUT --anomaly --unlabelled DATA", "no --unlabelled"),
        ("distill RUN --out OUT", "trained with --anomaly"),
        ("review RUN", "trained with --anomaly"),
    ],
)
def test_what_cannot_go_with_it_is_refused(arguments, message, detector, tmp_path, capsys):
    places = {"DATA": detector.parent / "data", "RUN": detector, "OUT": tmp_path / "out"}
    code, _, said = cli(capsys, *(places.get(word, word) for word in arguments.split()))
    assert (code != 0, message in said, places["OUT"].exists()) == (True, True, False), said


def test_it_needs_good_images(tmp_path):
    with pytest.raises(MaskwrightError, match="none to train on"):
        maskwright.check(parts(tmp_path, range(4), defective=True), anomaly=True)


def test_the_map_is_the_distance_to_the_nearest_and_peaks_at_the_mean_of_the_worst():
    points, bank = np.random.default_rng(0).normal(size=(2, 50, 8))
    expected = cdist(points, bank).min(1)
    found = anomaly_map(squared_distances(torch.tensor(points), torch.tensor(bank)).amin(1)[None])[0]
    assert found.numpy() == pytest.approx(np.minimum(expected, np.sort(expected)[-4:].mean()))


def test_the_coreset_keeps_rare_tokens_that_a_random_one_would_lose():
    generator = torch.Generator().manual_seed(0)
    tokens = torch.cat([torch.eye(8) * 20, torch.randn(1000, 8, generator=generator)])
    chosen = _coreset(tokens, 100, generator).tolist()
    assert len(chosen) == 100
    assert set(range(8)) <= set(chosen)


@pytest.mark.parametrize("grouped", [1, 3, 6])
def test_a_held_out_score_leaves_out_one_part_whether_or_not_its_images_were_grouped(grouped):
    """Ten parts of six images each, 1 apart. Each token of the tile is nearest to another of a part's images."""
    bank = torch.tensor([[image // 6, image % 6 / 50] for image in range(60)])
    assert _held_out_score(bank[:6], bank, torch.arange(60), torch.arange(60) < grouped) == pytest.approx(1, abs=0.01)
