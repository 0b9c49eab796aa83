"""Warnings about inputs, such as images on another scale than the training images: 0 to 255 for 0 to 1."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from maskwright.errors import count, some, without_numbers
from maskwright.io.images import ValueRange, band_ranges, on_grid
from maskwright.schema.model_config import ModelConfig
from maskwright.support.console import say

_FAR = 5
"""Clouds and snow are up to four times as bright as the brightest clear land. 16 bits are 16 times 12 bits."""
_SLIVER = 8
_FRACTIONS_END = 1.05
"""Resampling overshoots 1 a little."""
_MIN_SPAN_OF_FRACTIONS = 0.05
_MIN_BEYOND_FRACTIONS = 16
_ENDS_OF_BIT_DEPTHS = (255, 4095)
_MAX_DARK_BY_CHANCE = 7
"""So many images may all be dark ones. More than that are on another scale."""


def is_far_outside(found: ValueRange, trained: ValueRange) -> bool:
    """As 0 to 255 is for a model of 0 to 1."""
    return found.magnitude > _FAR * trained.magnitude


def looks_like_fractions(found: ValueRange, trained: ValueRange) -> bool:
    """0.02 to 0.9 for a model of 0 to 255. A black frame that holds only the levels 0 and 1 is no such image."""
    has_fractions = bool(found.low % 1 or found.high % 1)
    fills_unit = found.magnitude <= _FRACTIONS_END and found.span >= _MIN_SPAN_OF_FRACTIONS
    return has_fractions and fills_unit and trained.magnitude >= _MIN_BEYOND_FRACTIONS


def is_sliver(found: ValueRange, trained: ValueRange, images: int) -> bool:
    """Whether the range of all `images` together is too small to be darkness.

    For a model of 0 to 65535, an image of 40 to 4000 fills 12 bits. One of 100 to 900 may be dark, but not a hundred.
    """
    if found.magnitude * _SLIVER > trained.magnitude:
        return False
    fills_fewer_bits = any(found.high <= end < 2 * found.span for end in _ENDS_OF_BIT_DEPTHS)
    return fills_fewer_bits or images > _MAX_DARK_BY_CHANCE


class ImageRange(NamedTuple):
    """The range of an image's values."""

    path: Path
    values: ValueRange


class InputWarning(NamedTuple):
    """Why an image's prediction may be wrong."""

    path: Path
    text: str


Remarks = list[ImageRange | InputWarning]
"""What was noticed about the images of a call. Ranges are judged together, at its end."""


class ImageSample:
    """A grid of an image's pixels, gathered part by part."""

    def __init__(self, area: int) -> None:
        self._area = area
        self._grids: list[np.ndarray] = []

    def add(self, pixels: np.ndarray) -> None:
        """8-bit images have only one scale, so nothing is kept of them."""
        if pixels.dtype != np.uint8:
            self._grids.append(pixels[on_grid(self._area)].reshape(-1, pixels.shape[2]).copy())

    def values(self) -> ValueRange | None:
        """None for a blank image too, which is blank on any scale."""
        if not self._grids:
            return None
        lows, highs = band_ranges(np.concatenate(self._grids))
        if not (highs > lows).any():
            return None
        return ValueRange(float(np.nanmin(lows)), float(np.nanmax(highs)))


def images_on_other_scale(ranges: list[ImageRange], trained: ValueRange) -> list[ImageRange]:
    """Small numbers beside images of the usual range are darkness, unless they are fractions."""
    odd = [one for one in ranges if is_far_outside(one.values, trained) or looks_like_fractions(one.values, trained)]
    if odd or not ranges:
        return odd
    together = ValueRange(min(one.values.low for one in ranges), max(one.values.high for one in ranges))
    return ranges if is_sliver(together, trained, len(ranges)) else []


def print_warnings(remarks: Remarks, config: ModelConfig, prefix: str = "") -> None:
    for text in remarks_in_words(remarks, config):
        say(f"  warning: {prefix}{text}")


def remarks_in_words(remarks: Remarks, config: ModelConfig) -> Iterator[str]:
    """One warning of a kind for all the images of a call, with the numbers of the first."""
    warnings = [remark for remark in remarks if isinstance(remark, InputWarning)]
    for kind in dict.fromkeys(without_numbers(warning.text) for warning in warnings):
        alike = [warning for warning in warnings if without_numbers(warning.text) == kind]
        yield f"{alike[0].text} [{some((warning.path for warning in alike), 2)}]"

    ranges = [remark for remark in remarks if isinstance(remark, ImageRange)]
    if config.value_range is None or config.bands.dtype == "uint8":
        return
    trained = ValueRange(*config.value_range)
    odd = images_on_other_scale(ranges, trained)
    if not odd:
        return
    others = f" The same goes for {count(len(odd) - 1, 'other image')}." if len(odd) > 1 else ""
    yield (
        f"{odd[0].path} contains values from {odd[0].values}, but the model trained on {trained}."
        f"{others} The prediction is probably wrong. Scale the images as the training images were."
    )
