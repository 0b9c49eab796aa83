"""What a model with overlapping classes predicts. Its network is a stand-in, for which each band is a class's probability."""

import numpy as np
import pytest
from scipy import ndimage

from maskwright.inference.postprocessing import PostProcessing, Wanted
from maskwright.inference.predictor import Predictor
from maskwright.io.raster import ArrayRaster
from maskwright.schema.classes import Class, Classes, display_color

NAMES = ("lung", "clavicle", "left/right")
THRESHOLDS = (0.5, 0.4, 0.6)
EIGHT = np.ones((3, 3))


def classes_named(names=NAMES, values=None, nested=False):
    values = values or range(1, len(names) + 1)
    items = [
        Class(name=name, value=value, color=display_color(value)) for name, value in zip(names, values, strict=True)
    ]
    return Classes(items=tuple(items), table={0: 0}, combinations=((),), nested=nested)


def overlapping(config, **named):
    model = config.model.replace(tile=32, overlap=8)
    return config.replace(
        model=model,
        classes=classes_named(**named),
        thresholds=THRESHOLDS,
        training=None,
        temperature=None,
        postprocessing=None,
    )


def forward(pixels):
    chances = (np.moveaxis(np.nan_to_num(pixels), -1, 0).astype(np.float32) + 0.25) / 256
    return np.log(chances / (1 - chances))


def scene(seed=0, shape=(50, 70)):
    """And its probabilities."""
    smooth = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(*shape, 3)), (*[2] * len(shape), 0))
    image = (110 + 50 * smooth / smooth.std()).clip(0, 255).astype(np.uint8)
    return image, (image + 0.25) / 256


def without_small(mask, min_size):
    numbers = ndimage.label(mask, EIGHT)[0]
    return mask & (np.bincount(numbers.ravel())[numbers] >= min_size)


@pytest.mark.parametrize(("threshold", "min_size"), [(None, None), (0.7, 12)])
def test_flags_and_objects_apply_to_each_class_by_itself(config, monkeypatch, threshold, min_size):
    monkeypatch.setattr("maskwright.inference.watershed._STRIP_PIXELS", 700)
    monkeypatch.setattr("maskwright.inference.watershed._IN_MEMORY", 20_000)
    image, chances = scene()
    predictor = Predictor(overlapping(config), forward)
    predictor.postprocessing = PostProcessing(threshold, min_size)
    parts = list(predictor.masks(ArrayRaster(image), Wanted(objects=True, evidence=True)))
    areas = []
    for index, least in enumerate(THRESHOLDS):
        own, mask = (
            [part.of_class(index) for part in parts],
            without_small(chances[..., index] >= (threshold or least), min_size or 0),
        )
        numbers, number = ndimage.label(mask, EIGHT)
        np.testing.assert_array_equal(np.concatenate([part.indices for part in own]), mask)
        np.testing.assert_array_equal(np.concatenate([part.objects for part in own]), numbers)
        percent = 100 * np.where(mask, chances[..., index], 1 - chances[..., index])
        np.testing.assert_allclose(np.concatenate([part.confidence for part in own]), percent, atol=0.51)
        assert own[0].object_count == number > 1
        areas.append(mask.sum())
    evidence = parts[-1].evidence
    assert (evidence.flagged, evidence.main_class) == (True, np.argmax(areas))
    score = evidence.score(min_size or 0)
    for at, is_flagged in ((score - 1e-5, True), (score + 1e-5, False)):
        assert any(without_small(one >= at, min_size or 0).any() for one in np.moveaxis(chances, 2, 0)) == is_flagged
