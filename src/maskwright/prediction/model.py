"""A trained model, ready to predict."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
import torch
from PIL import Image

from maskwright import kit
from maskwright.errors import FileError, MaskwrightError
from maskwright.models.inference import Arithmetic, FastModel, choose_arithmetic
from maskwright.models.segmenter import Segmenter, place
from maskwright.prediction.value_ranges import Doubt, ImageSample, Remarks, Seen, warn_of_other_scale
from maskwright.prediction.volumes import doubts_about, predict_volume, slice_logits
from maskwright.rasters.composed import open_image
from maskwright.rasters.images import read_pixels
from maskwright.rasters.raster import ArrayRaster, Raster, from_pillow
from maskwright.rasters.volume_rasters import AS_CHANNELS, ArrayVolume, VolumeRaster
from maskwright.rasters.writing import assemble
from maskwright.schema.card import Card
from maskwright.schema.classes import Class
from maskwright.schema.plan import PredictionPrecision
from maskwright.schema.volume import Spacing, voxel_spacing
from maskwright.schema.window import most_tile
from maskwright.tiling.tiler import Blended, Forward, Read, blend

_UP_DOWN, _LEFT_RIGHT = -3, -2
_GPU_BATCH_PIXELS = 1 << 20
"""A GPU waits for Python on fewer. This is one tile of the largest usual size, so batches need no more memory."""


def as_batch(pixels: np.ndarray) -> torch.Tensor:
    """[height, width, bands], or a stack of such, as a channels-last batch."""
    return torch.tensor(pixels).reshape(-1, *pixels.shape[-3:]).permute(0, 3, 1, 2)


def _forward_of(network: Callable[[torch.Tensor], torch.Tensor], card: Card) -> Forward:
    def forward(pixels: np.ndarray) -> torch.Tensor:
        if card.model.is_3d:
            return network(torch.tensor(pixels).movedim(-1, 0)[None])[0]
        logits = network(as_batch(pixels))
        return logits[0] if pixels.ndim == 3 else logits

    return forward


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
    """Class indices for any raster. A batch holds tiles of one image only, so no result depends on other images.

    With `tta`, logits are averaged over the flips that the model met in training.
    """

    def __init__(self, card: Card, forward: Forward, *, tta: bool = False, batch_pixels: int = 0) -> None:
        self.card = card
        self.forward = forward
        self._batch_pixels = batch_pixels
        self.arithmetic = Arithmetic(torch.float32)
        self._seen: Remarks = []
        self._flips = _trained_flips(card) if tta else []
        if tta and not self._flips:
            raise MaskwrightError("This model trained without flips, so they would harm it. Leave out --tta.")

    @classmethod
    def of(
        cls, model: Segmenter, device: torch.device, precision: PredictionPrecision = "auto", *, tta: bool = False
    ) -> Self:
        """On the fastest path that the device has, with the weights as they are now."""
        model = place(model, device)
        fast = FastModel(model, choose_arithmetic(model, precision))
        batch_pixels = _GPU_BATCH_PIXELS if device.type == "cuda" else 0
        predictor = cls(model.card, _forward_of(fast, model.card), tta=tta, batch_pixels=batch_pixels)
        predictor.arithmetic = fast.arithmetic
        return predictor

    def follow(self, model: Segmenter) -> None:
        """From now on run the model itself, with its hooks and whatever weights it has then."""

        @torch.no_grad()
        def network(pixels: torch.Tensor) -> torch.Tensor:
            with self.arithmetic.applied(model.device):
                return model.eval()(pixels.to(model.device))

        self.forward = _forward_of(network, self.card)

    def tiles_at_once(self, tile_pixels: int) -> int:
        fitting = most_tile(len(self.card.classes), self.card.channels) ** 2
        return max(1, min(self._batch_pixels, fitting) // tile_pixels)

    def _logits(self, pixels: np.ndarray) -> torch.Tensor:
        total = self.forward(pixels).float()
        for axes in self._flips:
            logits = self.forward(np.flip(pixels, axes).copy())
            total = total + logits.flip([axis + 1 for axis in axes])  # Logits have no bands after their columns.
        return total / (1 + len(self._flips)) if self._flips else total

    def blend(self, read: Read, size: tuple[int, int]) -> Iterator[Blended]:
        spec = self.card.model
        classes, bands = len(self.card.classes), self.card.bands.count
        return blend(read, self._logits, size, classes, spec.tile, spec.overlap, self.tiles_at_once, bands=bands)

    def slices(self, voxels: np.ndarray) -> Iterator[torch.Tensor]:
        """The logits of each slice of a volume that is prepared already."""
        return slice_logits(voxels, self.card, self._logits)

    def parts(self, image: Raster, seen: Remarks | None = None) -> Iterator[tuple[Blended, np.ndarray]]:
        """Each part with its class indices. Remarks on the image go to `seen`, or else are kept for `warn_of_scales`."""
        parts_of = self._parts_of_volume if self.card.model.volume else self._parts_of_picture
        try:
            for part in parts_of(image, self._seen if seen is None else seen):
                yield part, part.indices()
        except FloatingPointError as error:
            raise FileError(
                image.path, f"cannot be predicted: {error}. Use --precision fp32, or train again."
            ) from None

    def _parts_of_picture(self, image: Raster, seen: Remarks) -> Iterator[Blended]:
        if isinstance(image, VolumeRaster):
            raise FileError(image.path, f"is a volume, but the model trained on single pictures. {AS_CHANNELS}")
        sample = ImageSample(image.whole.area)
        for part in self.blend(partial(read_pixels, image, self.card.bands), (image.height, image.width)):
            sample.add(part.pixels)
            yield part
        values = sample.values()
        if values:
            seen.append(Seen(image.path, values))

    def _parts_of_volume(self, image: Raster, seen: Remarks) -> Iterator[Blended]:
        if not isinstance(image, VolumeRaster):
            cause = "is one picture, but the model trained on volumes. Pass a volume, or the folder of a DICOM series."
            raise FileError(image.path, cause)
        yield from predict_volume(image, self.card, self._logits)
        seen += [Doubt(image.path, text) for text in doubts_about(image, self.card)]

    def warn_of_scales(self) -> None:
        """Of images since the last call whose values are unlike those of training. Every process must call."""
        seen, self._seen = self._seen, []
        warn_of_other_scale([one for share in kit.gather(seen) for one in share], self.card)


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
        image: str | os.PathLike[str] | Image.Image | np.ndarray,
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
        seen: Remarks = []
        with _as_raster(image, self._predictor.card, voxel_spacing(spacing)) as raster:
            parts = ((part.window, part_indices) for part, part_indices in self._predictor.parts(raster, seen))
            mask = assemble(parts, raster)
        if isinstance(raster, VolumeRaster):
            mask = np.ascontiguousarray(raster.turning.undo(mask.reshape(raster.grid.shape)))
        warn_of_other_scale(seen, self._predictor.card)
        return mask if indices else self._predictor.card.classes.to_values(mask)


def _as_raster(image: str | os.PathLike[str] | Image.Image | np.ndarray, card: Card, spacing: Spacing | None) -> Raster:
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
