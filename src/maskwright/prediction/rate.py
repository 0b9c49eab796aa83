"""How fast a model predicts on this machine."""

import time

import numpy as np

from maskwright.prediction.predictor import Predictor
from maskwright.schema.profile import Size
from maskwright.schema.volume import Shape3
from maskwright.schema.window import spans, tiles

_ENOUGH_SECONDS = 0.4
_MOST_CALLS = 20
_UNDISTURBED = 0.25
"""This quantile of the times counts. In so short a look, a hiccup could decide the mean."""


def seconds_per_image(predictor: Predictor, size: Size) -> float:
    """From pixels in memory to class indices. An image's tiles are all of one size, so only a few are timed."""
    spec = predictor.card.model
    windows = tiles(*size, spec.tile, spec.overlap)
    timed = windows[: predictor.tiles_at_once(windows[0].area)]
    height = max(window.top + window.height for window in timed)
    width = max(window.left + window.width for window in timed)
    shape = (height, width, predictor.card.channels)
    pixels = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)

    def predict() -> float:
        started = time.perf_counter()
        for part in predictor.blend_array(pixels):
            part.indices()
        return time.perf_counter() - started

    predict()  # Kernels are made for each new size.
    times = [predict()]
    while sum(times) < _ENOUGH_SECONDS and len(times) < _MOST_CALLS:
        times.append(predict())
    return float(np.quantile(times, _UNDISTURBED)) * len(windows) / len(tiles(height, width, spec.tile, spec.overlap))


def seconds_per_volume(predictor: Predictor, shape: Shape3) -> float:
    """From a prepared volume to logits. One tile is timed."""
    spec = predictor.card.model
    assert spec.volume is not None
    slices, rows, columns = shape
    if spec.takes_slices:
        return slices * seconds_per_image(predictor, (rows, columns))

    slabs = spans(slices, spec.volume.depth, min(spec.overlap, spec.volume.depth // 4))
    windows = tiles(rows, columns, spec.tile, spec.overlap)
    (_, depth), window = slabs[0], windows[0]
    voxels = np.zeros((depth, window.height, window.width, predictor.card.channels), np.float16)
    times = []
    for _ in range(2):  # Kernels are made for each new size.
        started = time.perf_counter()
        list(predictor.slices(voxels))
        times.append(time.perf_counter() - started)
    return min(times) * len(slabs) * len(windows)
