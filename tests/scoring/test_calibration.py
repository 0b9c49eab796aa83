"""Confidence, scores of whole images, and flags for a miss rate."""

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats
from sklearn.metrics import roc_auc_score
from torchmetrics.functional.classification import multiclass_calibration_error

import maskwright
from maskwright.inference.postprocessing import PostProcessing, Wanted, mask_parts
from maskwright.inference.predictor import Predictor
from maskwright.io.raster import ArrayRaster
from maskwright.schema.counts import ImageCounts
from maskwright.scoring.calibration import BINS, auroc, calibration, fit_temperature, reliability
from maskwright.scoring.verdicts import FINE_THRESHOLDS, at_miss_rate


def drawn(temperature, pixels=40_000):
    """Logits that are so many times too large for the labels."""
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(pixels, 4, generator=generator)
    return temperature * logits, torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0]


@pytest.mark.parametrize("temperature", [0.5, 1, 2.5])
def test_the_temperature_is_found(temperature):
    logits, labels = drawn(temperature)
    assert fit_temperature(logits.T.numpy(), labels.numpy()) == pytest.approx(temperature, rel=0.06)


def test_the_calibration_error_is_that_of_torchmetrics():
    logits, labels = drawn(2)
    confidence, classes = logits.softmax(1).max(1)
    found = calibration(reliability(confidence.numpy(), (classes == labels).numpy()), [])
    assert found.error == pytest.approx(multiclass_calibration_error(logits, labels, 4, BINS).item(), abs=1e-4)


def test_auroc_is_that_of_scikit_learn_with_ties():
    rng = np.random.default_rng(0)
    holds = rng.random(60) < 0.3
    scores = rng.integers(8, size=60) + 2 * holds
    assert auroc(scores, holds) == pytest.approx(roc_auc_score(holds, scores))


def test_a_trained_model_is_calibrated_and_its_probabilities_follow_its_temperature(trained, config):
    model, image = maskwright.load(trained[1]), trained[0] / "test/images/s2n0.png"
    assert config.temperature != 1
    assert maskwright.evaluate(trained[1]).calibration.error < 0.03
    probabilities = model.probabilities(image)
    logits = model.module.eval()(torch.tensor(np.array(Image.open(image))).permute(2, 0, 1)[None])
    np.testing.assert_allclose(
        probabilities, (logits[0] / config.temperature).softmax(0).permute(1, 2, 0).detach(), atol=1e-3
    )


def last_part(config, logits, flags, wanted):
    image = ArrayRaster(np.zeros((*logits.shape[1:], 3), np.uint8))
    config = config.replace(training=None, temperature=None)
    return list(mask_parts(Predictor(config, lambda _: logits).parts(image), image, config, flags, wanted))[-1]


@pytest.mark.parametrize("min_size", [0, 4, 30])
def test_an_image_is_flagged_at_a_threshold_up_to_its_score_and_no_higher(config, min_size):
    logits = np.random.default_rng(min_size).normal(size=(3, 20, 24)).astype(np.float32)
    score = last_part(config, logits, PostProcessing(min_size=min_size), Wanted(evidence=True)).evidence.score(min_size)
    flagged = [
        last_part(config, logits, PostProcessing(at, min_size), Wanted()).indices.any() for at in (score, score + 2e-6)
    ]
    assert flagged == [True, False]


@pytest.mark.parametrize("flags", [PostProcessing(), PostProcessing(0.95), PostProcessing(min_size=6)])
def test_an_images_confidence_is_the_iou_that_it_gets_if_its_probabilities_are_true(config, flags):
    for sharpness in (0.5, 3):
        logits, labels = drawn(1, 100 * 100)
        logits = sharpness * logits[:, :3]
        labels = (
            torch.multinomial(logits.softmax(1), 1, generator=torch.Generator().manual_seed(1)).view(100, 100).numpy()
        )
        part = last_part(config, logits.T.reshape(3, 100, 100).numpy(), flags, Wanted(evidence=True))
        ious = [
            ((part.indices == c) & (labels == c)).sum() / ((part.indices == c) | (labels == c)).sum() for c in (1, 2)
        ]
        assert part.evidence.confidence == pytest.approx(np.mean(ious), abs=0.02)


def part(score, size, *, is_bad):
    sizes = tuple(size * (score >= threshold) for threshold in FINE_THRESHOLDS)
    return ImageCounts(
        name="", group="", digest="", right=(0, 0), true=(9, is_bad), predicted=(9, 0), largest_regions=sizes
    )


def test_the_flags_for_a_miss_rate_have_the_fewest_false_alarms_and_exact_intervals():
    bad = [part(0.9, 60, is_bad=True)] * 95 + [part(0.2, 60, is_bad=True)] * 5
    good = [part(0.99, 8, is_bad=False)] * 10 + [part(0.4, 70, is_bad=False)] * 4 + [part(0.01, 70, is_bad=False)] * 36
    parts = [one.replace(group=str(number)) for number, one in enumerate(bad + good)]
    lenient, strict = (at_miss_rate(parts, 0, rate) for rate in (0.05, 0.01))
    assert at_miss_rate(parts * 4, 0, 0.01) == strict.replace(false_alarms=16)  # Four images of each prove no more.
    assert (lenient.missed, lenient.false_alarms, lenient.min_size, 0.4 < lenient.threshold < 0.9) == (5, 0, 10, True)
    assert (strict.missed, strict.false_alarms, 0.01 < strict.threshold < 0.2) == (0, 4, True)
    assert lenient.miss_interval == pytest.approx(stats.binomtest(5, 100).proportion_ci())
    assert strict.false_alarm_interval == pytest.approx(stats.binomtest(4, 50).proportion_ci())
    assert (lenient.too_few, strict.too_few, "too few bad parts" in str(strict)) == (False, True, True)
    assert (
        stats.binomtest(0, strict.needed).proportion_ci().high
        <= 0.01
        < stats.binomtest(0, strict.needed - 1).proportion_ci().high
    )
