"""Whether an ONNX file that tiles by itself gives the masks of `predict`."""

from typing import Any

import numpy as np
import torch

from maskwright.errors import MaskwrightError
from maskwright.models.segmenter import Segmenter
from maskwright.onnx_export.graph import generated_picture
from maskwright.prediction.onnx_runtime import as_input, start_session
from maskwright.prediction.predictor import Predictor
from maskwright.rasters.sample_reader import SampleReader
from maskwright.schema.card import Card
from maskwright.schema.catalog import Catalog
from maskwright.schema.window import Window
from maskwright.support.console import say

_CHECKED_SHARES_OF_A_TILE = (1.1, 1.3)
_LEAST_AGREEMENT = 0.999


def check_tiling(model: Segmenter, tiled: Any, catalog: Catalog | None) -> float:
    """The share of pixels that ONNX Runtime alone gives the class that `predict` gives them in float32."""
    pixels, source = _larger_than_a_tile(model.card, catalog)
    session = start_session(tiled.SerializeToString(), torch.device("cpu"))
    exported = session.run(["logits"], as_input(pixels))[0][0].argmax(0)

    def agreement(predictor: Predictor) -> float:
        parts = predictor.blend_array(pixels)
        return sum(int((part.logits().argmax(0).numpy() == exported[part.box]).sum()) for part in parts) / exported.size

    exact, usual = (Predictor.of(model, torch.device("cpu"), precision) for precision in ("fp32", "auto"))
    found, (height, width) = agreement(exact), exported.shape
    if found < _LEAST_AGREEMENT:
        raise MaskwrightError(
            f"On {source}, the file agrees with `predict` on only {found:.2%} of pixels, so nothing was written. Try --one-tile."
        )
    say(f"On {source}, at {width} x {height} pixels, it agrees with `predict` in float32 on {found:.3%}.")
    if usual.arithmetic != exact.arithmetic:
        say(
            f"Without --precision fp32, `predict` runs in {usual.arithmetic} here, and agrees on {agreement(usual):.3%}."
        )
    return found


def _larger_than_a_tile(card: Card, catalog: Catalog | None) -> tuple[np.ndarray, str]:
    """A part of the largest image, mirrored at its edges if it is too small; and what that is, in words."""
    height, width = (round(share * card.model.tile) for share in _CHECKED_SHARES_OF_A_TILE)
    if catalog is None:
        return generated_picture(card, height, width), "generated pixels, since the run's data is not at hand"
    sample = max(catalog.samples, key=lambda sample: sample.window.area)
    with SampleReader.of(sample, catalog.classes, card.bands) as reader:
        pixels = reader.pixels(Window(0, 0, min(height, sample.height), min(width, sample.width)))
    return np.pad(pixels, [(0, height - len(pixels)), (0, width - pixels.shape[1]), (0, 0)], "symmetric"), sample.name
