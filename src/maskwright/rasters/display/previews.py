"""Small images of large rasters, for people to look at."""

import math
from pathlib import Path

import numpy as np
from PIL import Image

from maskwright.rasters.base import Raster
from maskwright.rasters.display.three_planes import ThreePlanes
from maskwright.rasters.sample_reader import SampleReader
from maskwright.rasters.volume_rasters import VolumeRaster
from maskwright.schema.bands import shown_bands
from maskwright.schema.card import Card
from maskwright.schema.sample import Sample
from maskwright.schema.window import Window
from maskwright.support.files import atomic

PREVIEW_SIDE = 520
"""The longest side of an image on a page."""
_MOST_SIDE_OF_PLANES = 1024
_MID_GREY = 128
_LEVELS_PER_STD = 51
"""So that 2.5 standard deviations on either side of the mean fill the 256 levels."""
_MOST_PHOTO_BANDS = 4
_JPEG_QUALITY = 90


class Preview:
    """Every n-th pixel of some layers, collected window by window, with at most `side` pixels on the longer side."""

    def __init__(self, height: int, width: int, side: int) -> None:
        self.stride = math.ceil(max(height, width) / side)
        self._shape = math.ceil(height / self.stride), math.ceil(width / self.stride)
        self.layers: dict[str, np.ndarray] = {}

    def add(self, window: Window, **layers: np.ndarray) -> None:
        stride = self.stride
        top, left = math.ceil(window.top / stride), math.ceil(window.left / stride)
        first_row, first_column = top * stride - window.top, left * stride - window.left
        for name, layer in layers.items():
            part = layer[first_row::stride, first_column::stride]
            height, width = part.shape[:2]
            if name not in self.layers:
                self.layers[name] = np.zeros((*self._shape, *layer.shape[2:]), layer.dtype)
            self.layers[name][top : top + height, left : left + width] = part


def start_preview(image: Raster, card: Card, side: int = PREVIEW_SIDE) -> Preview | ThreePlanes:
    if isinstance(image, VolumeRaster):
        return ThreePlanes(image.grid.shape, image.spacing, card.classes.background, min(side, _MOST_SIDE_OF_PLANES))
    return Preview(image.height, image.width, side)


def photo_for(preview: Preview | ThreePlanes, pixels: np.ndarray, card: Card) -> np.ndarray:
    """Of a volume, the first band as it is, since its range is known only at the end."""
    return pixels[..., 0] if isinstance(preview, ThreePlanes) else as_photo(pixels, card)


def as_photo(pixels: np.ndarray, card: Card) -> np.ndarray:
    """uint8 RGB. Anything but an 8-bit image is stretched by the training images' spread. No data is black."""
    bands = len(card.bands.chosen)
    shown = shown_bands(card.bands.chosen_names, bands)
    values = pixels if shown == list(range(bands)) else pixels[..., shown]
    if card.bands.dtype != "uint8" or bands > _MOST_PHOTO_BANDS:
        mean, std = np.take(card.mean, shown), np.take(card.std, shown)
        values = _MID_GREY + _LEVELS_PER_STD * (values - mean) / std
    return np.nan_to_num(values).clip(0, 255).astype(np.uint8)


def preview_of(sample: Sample, card: Card) -> dict[str, np.ndarray]:
    """The layers `photo` and `truth`."""
    with SampleReader.of(sample, card.classes, card.bands) as reader:
        preview = start_preview(reader.image, card, PREVIEW_SIDE)
        for window in reader.blocks():
            pixels, truth = reader.read(window)
            preview.add(window, photo=photo_for(preview, pixels, card), truth=truth)
    return preview.layers


def write_picture(path: Path, rgb: np.ndarray) -> None:
    with atomic(path, durable=False) as temporary:
        Image.fromarray(rgb).save(temporary, "JPEG", quality=_JPEG_QUALITY)
