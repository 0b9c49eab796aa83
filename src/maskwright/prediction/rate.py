"""A model's throughput on this machine."""

import math
import time
from collections.abc import Sequence
from itertools import islice, product

import numpy as np

from maskwright.prediction.predictor import Predictor, network_axes
from maskwright.tiling.tiler import tile_box

_ENOUGH_SECONDS = 0.4
_MAX_CALLS = 20
_UNDISTURBED = 0.25
"""This quantile of the times counts. In so short a measurement, a hiccup could decide the mean."""


def seconds_per_image(predictor: Predictor, shape: Sequence[int]) -> float:
    """From an image or a prepared volume in memory to class indices. Its tiles are all of one size, so one batch is timed."""
    leading = len(shape) - network_axes(predictor.card)  # A 2-D network takes a volume slice by slice.
    axes = predictor.axes(shape[leading:])
    batch = islice(product(*(range(len(axis)) for axis in axes)), predictor.batch_size(axes))
    timed_shape = [side.stop for side in tile_box(axes, np.max(list(batch), 0))]
    pixels = np.random.default_rng(0).integers(256, size=(*timed_shape, predictor.card.channels), dtype=np.uint8)

    def predict() -> float:
        started = time.perf_counter()
        for prediction in predictor.blend_array(pixels):
            _ = prediction.indices
        return time.perf_counter() - started

    predict()  # Kernels are made for each new size.
    times = [predict()]
    while sum(times) < _ENOUGH_SECONDS and len(times) < _MAX_CALLS:
        times.append(predict())
    tiles = math.prod(shape[:leading]) * math.prod(map(len, axes))
    return float(np.quantile(times, _UNDISTURBED)) * tiles / math.prod(map(len, predictor.axes(timed_shape)))
