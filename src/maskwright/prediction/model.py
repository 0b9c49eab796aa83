"""A trained model, ready to predict."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from maskwright.errors import MaskwrightError
from maskwright.models.segmenter import Segmenter
from maskwright.prediction.masks import Wanted
from maskwright.prediction.predictor import Predictor
from maskwright.prediction.value_ranges import Remarks, print_warnings
from maskwright.rasters.base import ArrayRaster, Raster
from maskwright.rasters.composed import open_image
from maskwright.rasters.pillow_files import from_pillow
from maskwright.rasters.volume_rasters import ArrayVolume, VolumeRaster
from maskwright.rasters.writing import assemble
from maskwright.schema.card import Card
from maskwright.schema.classes import IGNORE, Class
from maskwright.schema.volume import Spacing, voxel_spacing

ImageInput = str | os.PathLike[str] | Image.Image | np.ndarray


class Model:
    """What `maskwright.load` returns."""

    def __init__(self, predictor: Predictor, module: Segmenter | None) -> None:
        self._predictor, self._module = predictor, module

    @property
    def classes(self) -> tuple[Class, ...]:
        """Each class's `name`, `value` and `color`, in the order of the class indices."""
        return self._predictor.card.classes.items

    @property
    def module(self) -> torch.nn.Module:
        """The network: raw pixels [batch, bands, height, width] to logits [batch, classes, height, width].

        Its weights may be changed, so from now on `predict` runs this very module and not a faster copy.
        """
        if self._module is None:
            raise MaskwrightError("An ONNX file holds no torch module. Load the run that it was exported from.")
        self._predictor.follow(self._module)
        return self._module

    def predict(
        self,
        image: ImageInput,
        *,
        indices: bool = False,
        spacing: Sequence[float] | None = None,
    ) -> np.ndarray:
        """The mask of a file, a PIL image or an array [height, width, bands], in RGB order and the training dtype.

        It is in the training labels' encoding: values [height, width] or colours [height, width, 3].
        With `indices`, it is int16 positions in `classes`, and -1 where the image has no data.

        A volume is a file, a DICOM folder or an array [slices, rows, columns]. Its mask has those axes as the file
        stores them, which is how SimpleITK and tifffile give them, and the transpose of nibabel's. So has `spacing`.
        """
        with self._opened(image, spacing) as (raster, remarks):
            parts = self._predictor.masks(raster, Wanted(), remarks)
            mask = _as_stored(assemble(((part.window, part.indices) for part in parts), raster), raster)
        return mask if indices else self._predictor.card.classes.to_values(mask)

    def probabilities(self, image: ImageInput, *, spacing: Sequence[float] | None = None) -> np.ndarray:
        """float32 [height, width, classes] in the order of `classes`, and NaN where the image has no data.

        It takes what `predict` takes. `threshold` and `min_size` play no part.
        """
        with self._opened(image, spacing) as (raster, remarks):
            whole = np.empty((raster.height, raster.width, len(self.classes)), np.float32)
            for prediction in self._predictor.parts(raster, remarks):
                part = whole[prediction.window.slices]
                part[:] = prediction.probabilities().movedim(0, 2).cpu().numpy()
                part[prediction.indices == IGNORE] = np.nan
            return _as_stored(whole, raster)

    def objects(self, image: ImageInput, *, spacing: Sequence[float] | None = None) -> np.ndarray:
        """int32 [height, width]: 0 for the background, and a number from 1 for each object. It takes what `predict` takes.

        Unless the model has learned from separate objects, each connected region of a class is one.
        """
        with self._opened(image, spacing) as (raster, remarks):
            strips = [part.objects for part in self._predictor.masks(raster, Wanted(objects=True), remarks)]
            return _as_stored(np.concatenate(strips), raster)

    @contextmanager
    def _opened(self, image: ImageInput, spacing: Sequence[float] | None) -> Iterator[tuple[Raster, Remarks]]:
        remarks: Remarks = []
        with _as_raster(image, self._predictor.card, voxel_spacing(spacing)) as raster:
            yield raster, remarks
        print_warnings(remarks, self._predictor.card)


def _as_stored(values: np.ndarray, raster: Raster) -> np.ndarray:
    if not isinstance(raster, VolumeRaster):
        return values
    return np.ascontiguousarray(raster.reorientation.undo(values.reshape(*raster.grid.shape, *values.shape[2:])))


def _as_raster(image: ImageInput, card: Card, spacing: Spacing | None) -> Raster:
    if isinstance(image, str | os.PathLike):
        return open_image([Path(image)], spacing=spacing)
    if isinstance(image, Image.Image):
        return from_pillow(image)
    if card.model.volume is None:
        return ArrayRaster(np.asarray(image))
    volume = VolumeRaster(ArrayVolume(np.asarray(image)))
    if spacing:
        volume.set_spacing(spacing)
    return volume
