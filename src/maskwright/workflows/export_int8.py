"""`export --int8`: quantising on training images, and what that costs and gains."""

import math
import time
from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch

from maskwright.errors import count
from maskwright.onnx_export.graph import embed_card
from maskwright.onnx_export.quantisation import quantise
from maskwright.prediction.onnx_runtime import forward_of, start_session
from maskwright.prediction.predictor import Predictor
from maskwright.sampling.pixels import PixelStore
from maskwright.sampling.views import labelled_tiles
from maskwright.schema.card import Card
from maskwright.schema.catalog import Catalog
from maskwright.schema.classes import Classes
from maskwright.schema.results import Int8Cost
from maskwright.schema.sample import Sample
from maskwright.scoring.counting import count_samples
from maskwright.support.cache import ArrayCache
from maskwright.support.console import say

_CALIBRATION_TILES = 32
_LARGEST_CALIBRATION_TILE = 512
_MOST_SCORED_IMAGES = 32


class _Trial(NamedTuple):
    miou: float | None
    seconds: float


def calibrate_and_quantise(proto: Any, card: Card, catalog: Catalog) -> Any:
    say("Calibrating on training images.")
    store = PixelStore(catalog, ArrayCache())
    samples = catalog.split("train") or catalog.samples
    side = min(card.model.tile, _LARGEST_CALIBRATION_TILE)
    regions = islice(labelled_tiles(samples, store, side), _CALIBRATION_TILES)
    tiles = (pixels for pixels, _ in map(store.read, regions))
    quantised = quantise(proto, tiles)
    embed_card(quantised, card)
    return quantised


def measure_cost(proto: Any, quantised: Any, card: Card, catalog: Catalog) -> Int8Cost:
    split = next(name for name in ("val", "test", *catalog.splits) if catalog.split(name))
    samples = catalog.split(split)
    samples = samples[:: math.ceil(len(samples) / _MOST_SCORED_IMAGES)]
    before = _score_on_cpu(proto, card, samples, catalog.classes)
    after = _score_on_cpu(quantised, card, samples, catalog.classes)
    speedup = before.seconds / after.seconds
    say(
        f"int8 takes mIoU from {100 * (before.miou or 0):.1f} to {100 * (after.miou or 0):.1f} "
        f"on {count(len(samples), f'{split} image')}, and is {speedup:.2f} times as fast as float32 here."
    )
    return Int8Cost(images=len(samples), split=split, miou_float=before.miou, miou_int8=after.miou, speedup=speedup)


def _score_on_cpu(proto: Any, card: Card, samples: Sequence[Sample], classes: Classes) -> _Trial:
    session = start_session(proto.SerializeToString(), torch.device("cpu"))
    predictor = Predictor(card, forward_of(session))
    started = time.perf_counter()
    miou = count_samples(predictor, samples, classes).scores().miou
    return _Trial(miou, time.perf_counter() - started)
