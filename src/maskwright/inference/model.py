"""A trained model, ready to predict."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from maskwright import kit
from maskwright.errors import FileError
from maskwright.inference.tiler import predict_strips
from maskwright.models.segmenter import Segmenter
from maskwright.rasters.images import read_pixels
from maskwright.rasters.raster import ArrayRaster, Raster, from_pillow, open_raster
from maskwright.rasters.writing import assemble
from maskwright.schema.classes import Class
from maskwright.schema.plan import Precision
from maskwright.schema.window import Window


def as_batch(pixels: np.ndarray) -> torch.Tensor:
    """[height, width, bands] as a channels-last batch of one."""
    return torch.tensor(pixels)[None].permute(0, 3, 1, 2)


class Predictor:
    """Class indices for any raster. Tiles go through one at a time, so no result depends on a batch."""

    def __init__(self, segmenter: Segmenter, device: torch.device, precision: Precision = "fp32") -> None:
        self.segmenter = segmenter.to(device)
        self.card = segmenter.card
        self._steps = kit.Steps(segmenter, device=device, precision=precision)

    def _forward(self, pixels: np.ndarray) -> torch.Tensor:
        return self._steps.predict(as_batch(pixels)).output[0]

    def strips(self, image: Raster) -> Iterator[tuple[Window, np.ndarray]]:
        card = self.card
        try:
            yield from predict_strips(
                lambda window: read_pixels(image, card.bands, window),
                self._forward,
                (image.height, image.width),
                len(card.classes),
                card.model.tile,
                card.model.overlap,
            )
        except FloatingPointError as error:
            raise FileError(
                image.path, f"cannot be predicted: {error}. Use --precision fp32, or train again."
            ) from None


class Model:
    """What `maskwright.load` returns."""

    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor

    @property
    def classes(self) -> tuple[Class, ...]:
        """Each class's `name`, `value` and `color`, in the order of the class indices."""
        return self._predictor.card.classes.items

    @property
    def module(self) -> torch.nn.Module:
        """The network: raw pixels [batch, bands, height, width] to logits [batch, classes, height, width]."""
        return self._predictor.segmenter

    def predict(self, image: str | os.PathLike[str] | Image.Image | np.ndarray, *, indices: bool = False) -> np.ndarray:
        """The mask of a file, a PIL image or an array [height, width, bands], in RGB order and the training dtype.

        It is in the training labels' encoding: values [height, width] or colours [height, width, 3].
        With `indices`, it is int16 positions in `classes`, and -1 where the image has no data.
        """
        if isinstance(image, str | os.PathLike):
            raster = open_raster(Path(image))
        else:
            raster = from_pillow(image) if isinstance(image, Image.Image) else ArrayRaster(np.asarray(image))
        with raster:
            found = assemble(self._predictor.strips(raster), raster)
        return found if indices else self._predictor.card.classes.to_values(found)
