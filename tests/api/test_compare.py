"""`compare`."""

import shutil

import numpy as np
import pytest
from helpers import blob_set, cli, save
from scipy.stats import mannwhitneyu

import maskwright
from maskwright import MaskwrightError
from maskwright.schema.counts import ImageCounts, ImageScores, ObjectCounts
from maskwright.schema.results import MetricDifference
from maskwright.schema.run_folder import Run
from maskwright.schema.scores import Scores
from maskwright.scoring.matching import object_scores
from maskwright.scoring.verdict_differences import Judged, verdict_differences


@pytest.mark.slow
def test_compare_tells_a_real_difference_from_none_and_refuses_other_data(trained, tmp_path, capsys):
    blob_set(tmp_path / "data" / "train", 3)
    blob_set(tmp_path / "data" / "test", 8, seed=1)
    good, poor = (maskwright.train(tmp_path / "data", out=tmp_path / str(n), model="tiny", steps=n) for n in (40, 1))
    worse, itself = cli(capsys, "compare", good.run, poor.run, good.run)[1]["differences"]
    assert worse["difference"] == pytest.approx(poor.scores.miou - good.scores.miou)
    assert worse["interval"][0] < worse["difference"] < worse["interval"][1] < 0
    assert worse["clear"] is True
    assert itself["clear"] is False
    assert itself["interval"] == [0, 0]
    assert maskwright.compare(poor, good).best == good.run
    assert good.scores.interval[0] < good.scores.miou < good.scores.interval[1]
    with pytest.raises(MaskwrightError, match=r"scored on different data.*test/images"):
        maskwright.compare(good, trained[1])


def test_models_of_objects_are_compared_by_object_f1_even_where_miou_disagrees(trained, tmp_path):
    def run(name, matched, right):
        found = ObjectCounts(true=10, predicted=10, matched=matched, iou_sum=matched, count_error=0, splits=0, merges=0)
        pixels = {"right": [right] * 3, "true": [100] * 3, "predicted": [100] * 3}
        images = [ImageCounts(name=one, group=one, digest=one, objects=found, **pixels) for one in "abcdef"]
        copy = Run(shutil.copytree(trained[1], tmp_path / name, ignore=shutil.ignore_patterns("model*", "checkpoints")))
        ImageScores.load(copy.images).replace(images=images).save(copy.images)
        Scores.load(copy.scores).replace(objects=object_scores(images)).save(copy.scores)
        return copy.folder

    result = maskwright.compare(run("merging", 4, 95), run("separating", 9, 90))
    (found,) = result.differences
    assert (found.headline.name, found.headline.first, found.headline.value) == ("object F1", 0.4, 0.9)
    assert (found.difference < 0, found.headline.clear, result.best.name) == (True, True, "separating")


def test_one_class_on_a_background_leads_with_its_own_iou(tmp_path):
    for folder, width in (("truth", 4), ("predicted", 1)):
        save(tmp_path / folder / "a.png", np.pad(np.full((4, width), 255, np.uint8), [(8, 8), (8, 12 - width)]))
    scores = maskwright.score(tmp_path / "predicted", tmp_path / "truth")
    unseen = scores.replace(split="train", held_out=True, note="Held out.")
    assert unseen.text.summary == "Foreground IoU 25.0 on 1 held-out image."
    assert "foreground Dice 40.0" in str(scores)


def test_uncorrected_predictions_are_no_labels_to_compare_on(trained, tmp_path):
    run, images = trained[1], shutil.copytree(trained[0] / "test/images", tmp_path / "images")
    first, *_ = maskwright.predict(run, images, out=tmp_path / "predicted").masks
    assert "model-made" in maskwright.evaluate(run, tmp_path, masks="predicted").leak
    with pytest.raises(MaskwrightError, match="uncorrected predictions"):
        maskwright.compare(run, run, data=tmp_path, masks="predicted")
    shutil.copy(trained[0] / "test/masks" / first.name, first)
    assert maskwright.compare(run, run, data=tmp_path, masks="predicted").images == 1


def test_images_that_a_model_trained_on_are_left_out_by_name(trained, tmp_path, capsys):
    run, data = trained[1], shutil.copytree(trained[0] / "test", tmp_path / "data")
    clean = maskwright.compare(run, run, data=data)
    for folder in ("images", "masks"):
        shutil.copy(min((trained[0] / "train" / folder).iterdir()), data / folder / "seen.png")
    assert maskwright.compare(run, run, data=data) == clean
    assert "near-copies included: images/seen.png" in capsys.readouterr().err


def test_verdicts_are_compared_by_misses_false_alarms_and_auroc():
    rng, holds = np.random.default_rng(0), np.arange(120) < 50
    weak, strong = ((rng.normal(size=120) + apart * holds).round(1) for apart in (0.5, 3))
    judged = Judged(weak > 1.5, weak), Judged(strong > 1.5, strong)
    misses, alarms, auroc = verdict_differences(*judged, holds, list(map(str, range(120))))
    assert (misses.first, alarms.value) == ((weak[holds] <= 1.5).mean(), (strong[~holds] > 1.5).mean())
    areas = [mannwhitneyu(one[holds], one[~holds]).statistic / (50 * 70) for one in (weak, strong)]
    assert [auroc.first, auroc.value] == pytest.approx(areas)
    assert auroc.interval[0] < areas[1] - areas[0] < auroc.interval[1]
    assert [one.in_words.split(": ")[-1] for one in (misses, alarms, auroc)] == [
        "better",
        "no clear difference",
        "better",
    ]


@pytest.mark.parametrize(
    ("interval", "words"),
    [((-0.0, -0.0), "the same"), ((-1e-4, 1e-3), "+0.0 (95% CI +0.0 to +0.1): no clear difference")],
)
def test_no_difference_is_printed_as_minus_zero(interval, words):
    assert MetricDifference(name="mIoU", first=0.0, value=-0.0, interval=interval, clear=False).in_words == words
