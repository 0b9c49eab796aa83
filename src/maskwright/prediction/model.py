"""A trained model, ready to predict."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
import torch
from PIL import Image

from maskwright import kit
from maskwright.errors import FileError, MaskwrightError
from maskwright.models.segmenter import Segmenter, place
from maskwright.prediction.tiler import Blended, Forward, Read, blend
from maskwright.prediction.value_ranges import ImageSample, Seen, warn_of_other_scale
from maskwright.rasters.images import read_pixels
from maskwright.rasters.raster import ArrayRaster, Raster, from_pillow, open_raster
from maskwright.rasters.writing import assemble
from maskwright.schema.card import Card
from maskwright.schema.classes import Class
from maskwright.schema.plan import Precision

_UP_DOWN, _LEFT_RIGHT = 0, 1


def as_batch(pixels: np.ndarray) -> torch.Tensor:
    """[height, width, bands] as a channels-last batch of one."""
    return torch.tensor(pixels)[None].permute(0, 3, 1, 2)


def _trained_flips(card: Card) -> list[tuple[int, ...]]:
    """The axes of each flip that the model met in training. Flipping both is half a turn."""
    flips: list[tuple[int, ...]] = []
    if card.mirror:
        flips.append((_LEFT_RIGHT,))
    if card.turn:
        flips.append((_UP_DOWN, _LEFT_RIGHT))
    if card.mirror and card.turn:
        flips.append((_UP_DOWN,))
    return flips


class Predictor:
    """Class indices for any raster. Tiles go through one at a time, so no result depends on a batch.

    With `tta`, logits are averaged over the flips that the model met in training.
    """

    def __init__(self, card: Card, forward: Forward, *, tta: bool = False) -> None:
        self.card = card
        self.forward = forward
        self._seen: list[Seen] = []
        self._flips = _trained_flips(card) if tta else []
        if tta and not self._flips:
            raise MaskwrightError("This model trained without flips, so they would harm it. Leave out --tta.")

    @classmethod
    def of(cls, model: Segmenter, device: torch.device, precision: Precision = "fp32", *, tta: bool = False) -> Self:
        steps = kit.Steps(place(model, device), device=device, precision=precision)
        return cls(model.card, lambda pixels: steps.predict(as_batch(pixels)).output[0], tta=tta)

    def _logits(self, pixels: np.ndarray) -> torch.Tensor:
        total = self.forward(pixels).float()
        for axes in self._flips:
            logits = self.forward(np.flip(pixels, axes).copy())
            total = total + logits.flip([axis + 1 for axis in axes])  # Logits have their classes first.
        return total / (1 + len(self._flips)) if self._flips else total

    def blend(self, read: Read, size: tuple[int, int]) -> Iterator[Blended]:
        spec = self.card.model
        return blend(read, self._logits, size, len(self.card.classes), spec.tile, spec.overlap)

    def parts(self, image: Raster, seen: list[Seen] | None = None) -> Iterator[tuple[Blended, np.ndarray]]:
        """Each part with its class indices. The image's range goes to `seen`, or else is kept for `warn_of_scales`."""
        read = partial(read_pixels, image, self.card.bands)
        sample = ImageSample(image.whole.area)
        try:
            for part in self.blend(read, (image.height, image.width)):
                sample.add(part.pixels)
                yield part, part.indices()
        except FloatingPointError as error:
            raise FileError(
                image.path, f"cannot be predicted: {error}. Use --precision fp32, or train again."
            ) from None
        values = sample.values()
        if values:
            (self._seen if seen is None else seen).append(Seen(image.path, values))

    def warn_of_scales(self) -> None:
        """Of images since the last call whose values are unlike those of training. Every process must call."""
        seen, self._seen = self._seen, []
        warn_of_other_scale([one for share in kit.gather(seen) for one in share], self.card)


class Model:
    """What `maskwright.load` returns."""

    def __init__(self, predictor: Predictor, module: torch.nn.Module | None) -> None:
        self._predictor, self._module = predictor, module

    @property
    def classes(self) -> tuple[Class, ...]:
        """Each class's `name`, `value` and `color`, in the order of the class indices."""
        return self._predictor.card.classes.items

    @property
    def module(self) -> torch.nn.Module:
        """The network: raw pixels [batch, bands, height, width] to logits [batch, classes, height, width]."""
        if self._module is None:
            raise MaskwrightError("An ONNX file holds no torch module. Load the run that it was exported from.")
        return self._module

    def predict(self, image: str | os.PathLike[str] | Image.Image | np.ndarray, *, indices: bool = False) -> np.ndarray:
        """The mask of a file, a PIL image or an array [height, width, bands], in RGB order and the training dtype.

        It is in the training labels' encoding: values [height, width] or colours [height, width, 3].
        With `indices`, it is int16 positions in `classes`, and -1 where the image has no data.
        """
        seen: list[Seen] = []
        with _as_raster(image) as raster:
            parts = ((part.window, part_indices) for part, part_indices in self._predictor.parts(raster, seen))
            mask = assemble(parts, raster)
        warn_of_other_scale(seen, self._predictor.card)
        return mask if indices else self._predictor.card.classes.to_values(mask)


def _as_raster(image: str | os.PathLike[str] | Image.Image | np.ndarray) -> Raster:
    if isinstance(image, str | os.PathLike):
        return open_raster(Path(image))
    if isinstance(image, Image.Image):
        return from_pillow(image)
    return ArrayRaster(np.asarray(image))
