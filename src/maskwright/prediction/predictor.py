"""Running a trained network over an image or a volume of any size."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from maskwright import kit
from maskwright.errors import FileError, MaskwrightError
from maskwright.models.inference import Arithmetic, FastModel, choose_arithmetic
from maskwright.models.segmenter import Segmenter, place
from maskwright.models.targets import target_of
from maskwright.prediction.caution import Caution
from maskwright.prediction.masks import Part, Prediction, Wanted, mask_parts
from maskwright.prediction.value_ranges import ImageRange, ImageSample, InputWarning, Remarks, print_warnings
from maskwright.prediction.volumes import predict_volume, volume_warnings
from maskwright.rasters.base import Raster
from maskwright.rasters.images import read_pixels
from maskwright.rasters.volume_rasters import AS_CHANNELS, VolumeRaster
from maskwright.schema.card import Card
from maskwright.schema.classes import IGNORE
from maskwright.schema.plan import PredictionPrecision
from maskwright.schema.window import Window, most_tile
from maskwright.tiling import tiler
from maskwright.tiling.tiler import Axis, Blended, Box, Forward, window_of

Needed = Callable[[Window], bool] | None
"""Whether a tile holds a pixel that counts. None if all do."""

NO_DATA = "An image has no data at all: each pixel is transparent, NaN or nodata. It gets no class, count or verdict."
_UP_DOWN, _LEFT_RIGHT = -3, -2
_GPU_BATCH_PIXELS = 1 << 20
"""A GPU waits for Python on fewer. This is one tile of the largest usual size, so batches need no more memory."""
_MAX_SLAB_VALUES = 1 << 28
"""A 3-D network's outputs are held for a whole layer of tiles, so wide slices get thinner tiles."""
_MIN_TILE_SLICES = 8


def network_axes(card: Card) -> int:
    """How many axes the network's tiles have."""
    return 3 if card.model.is_3d else 2


def as_forward(network: Callable[[Tensor], Tensor], card: Card) -> Forward:
    """A network of batches [batch, bands, *axes] as the tiler calls it."""
    tile_dims = network_axes(card) + 1

    def forward(pixels: np.ndarray) -> Tensor:
        outputs = network(torch.tensor(pixels).reshape(-1, *pixels.shape[-tile_dims:]).movedim(-1, 1))
        return outputs[0] if pixels.ndim == tile_dims else outputs

    return forward


def _trained_flips(card: Card) -> list[tuple[int, ...]]:
    """The axes of each flip that the model met in training. Flipping both is a rotation by 180 degrees."""
    flips: list[tuple[int, ...]] = []
    if card.mirror:
        flips.append((_LEFT_RIGHT,))
    if card.turn:
        flips.append((_UP_DOWN, _LEFT_RIGHT))
    if card.mirror and card.turn:
        flips.append((_UP_DOWN,))
    return flips


class Predictor:
    """A model with its tiling and decoding. A batch holds tiles of one image only, so no result depends on other images.

    With `tta` (test-time augmentation), outputs are averaged over the flips that the model met in training.
    """

    def __init__(self, card: Card, forward: Forward, *, tta: bool = False, batch_pixels: int = 0) -> None:
        self.card, self.target = card, target_of(card)
        self.forward = forward
        self._batch_pixels = batch_pixels
        self.arithmetic = Arithmetic(torch.float32)
        self.postprocessing = Caution()
        self._remarks: Remarks = []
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
        predictor = cls(model.card, as_forward(fast, model.card), tta=tta, batch_pixels=batch_pixels)
        predictor.arithmetic = fast.arithmetic
        return predictor

    def follow(self, model: Segmenter) -> None:
        """From now on run the model itself, with its hooks and whatever weights it has then."""

        @torch.no_grad()
        def network(pixels: Tensor) -> Tensor:
            with self.arithmetic.applied(model.device):
                return model.eval()(pixels.to(model.device), with_depth=True)

        self.forward = as_forward(network, self.card)

    def axes(self, shape: Sequence[int]) -> list[Axis]:
        """How an input of this shape is cut into tiles."""
        spec = self.card.model
        axes = [Axis(side, spec.tile, spec.overlap) for side in shape[-2:]]
        if spec.volume and len(shape) == 3:
            fitting = _MAX_SLAB_VALUES // (self.target.channels * math.prod(shape[1:]))
            slices = min(spec.volume.depth, max(fitting, _MIN_TILE_SLICES))
            axes.insert(0, Axis(shape[0], slices, min(spec.overlap, slices // 4)))
        return axes

    def batch_size(self, axes: Sequence[Axis]) -> int:
        fitting = most_tile(len(self.card.classes), self.card.channels) ** 2
        return max(1, min(self._batch_pixels, fitting) // math.prod(axis.size for axis in axes))

    def _outputs(self, pixels: np.ndarray) -> Tensor:
        total = self.forward(pixels).float()
        for axes in self._flips:
            outputs = self.forward(np.flip(pixels, axes).copy())
            total = total + outputs.flip([axis + 1 for axis in axes])  # Outputs have no bands after their columns.
        return total / (1 + len(self._flips)) if self._flips else total

    def _blend(
        self,
        read: tiler.Read,
        shape: Sequence[int],
        needed: Callable[[Box], bool] | None = None,
        *,
        in_order: bool = False,
    ) -> Iterator[Blended]:
        axes = self.axes(shape)
        return tiler.blend(
            read,
            self._outputs,
            axes,
            self.target.channels,
            bands=self.card.bands.count,
            batch_size=self.batch_size(axes),
            needed=needed,
            in_order=in_order,
        )

    def blend(
        self, read: Callable[[Window], np.ndarray], size: tuple[int, int], needed: Needed = None
    ) -> Iterator[Prediction]:
        """For an image that is read window by window."""
        is_needed = (lambda box: needed(window_of(box))) if needed else None
        return (Prediction(one, self.target) for one in self._blend(lambda box: read(window_of(box)), size, is_needed))

    def blend_array(self, pixels: np.ndarray) -> Iterator[Prediction]:
        """For pixels [*axes, bands] as the network takes them."""
        return (Prediction(one, self.target) for one in self._blend(pixels.__getitem__, pixels.shape[:-1]))

    def _slabs(self, voxels: np.ndarray) -> Iterator[Tensor]:
        shape = voxels.shape[:-1]
        return tiler.slabs(self._blend(voxels.__getitem__, shape, in_order=True), shape, self.target.channels)

    def masks(self, image: Raster, wanted: Wanted, remarks: Remarks | None = None) -> Iterator[Part]:
        """The mask after post-processing."""
        return mask_parts(self.parts(image, remarks), image, self.card, self.postprocessing, wanted)

    def parts(self, image: Raster, remarks: Remarks | None = None, needed: Needed = None) -> Iterator[Prediction]:
        """Predictions that hold each pixel once. Remarks on the image go to `remarks`, or else wait for `print_warnings`."""
        predict = self._predict_volume if self.card.model.volume else partial(self._predict_image, needed=needed)
        remarks = self._remarks if remarks is None else remarks
        has_data = False
        try:
            for prediction in predict(image, remarks):
                indices = prediction.indices  # Decoding is what finds outputs that are not finite.
                has_data = has_data or bool((indices != IGNORE).any())
                yield prediction
        except FloatingPointError as error:
            raise FileError(
                image.path, f"cannot be predicted: {error}. Use --precision fp32, or train again."
            ) from None
        if not has_data and needed is None:
            remarks.append(InputWarning(image.path, NO_DATA))

    def _predict_image(self, image: Raster, remarks: Remarks, needed: Needed) -> Iterator[Prediction]:
        if isinstance(image, VolumeRaster):
            raise FileError(image.path, f"is a volume, but the model trained on single pictures. {AS_CHANNELS}")
        sample = ImageSample(image.whole.area)
        for part in self.blend(partial(read_pixels, image, self.card.bands), (image.height, image.width), needed):
            sample.add(part.pixels)
            yield part
        values = sample.values()
        if values:
            remarks.append(ImageRange(image.path, values))

    def _predict_volume(self, image: Raster, remarks: Remarks) -> Iterator[Prediction]:
        if not isinstance(image, VolumeRaster):
            cause = "is one picture, but the model trained on volumes. Pass a volume, or the folder of a DICOM series."
            raise FileError(image.path, cause)
        spec, bands = self.card.model.volume, self.card.bands
        assert spec is not None
        yield from (Prediction(one, self.target) for one in predict_volume(image, spec, bands, self._slabs))
        remarks += [InputWarning(image.path, text) for text in volume_warnings(image, spec, bands)]

    def print_warnings(self) -> None:
        """About the images since the last call. Every process must call."""
        remarks, self._remarks = self._remarks, []
        print_warnings([one for share in kit.gather(remarks) for one in share], self.card)
