"""Running a trained network over a raster of any size."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Self

import numpy as np
import torch

from maskwright import kit
from maskwright.errors import FileError, MaskwrightError
from maskwright.models.inference import Arithmetic, FastModel, choose_arithmetic
from maskwright.models.inputs import as_batch
from maskwright.models.segmenter import Segmenter, place
from maskwright.prediction.caution import Caution
from maskwright.prediction.masks import Part, Wanted, mask_parts
from maskwright.prediction.value_ranges import Doubt, ImageSample, Remarks, Seen, warn_of_other_scale
from maskwright.prediction.volumes import doubts_about, predict_volume, slice_logits
from maskwright.rasters.images import read_pixels
from maskwright.rasters.raster import Raster
from maskwright.rasters.volume_rasters import AS_CHANNELS, VolumeRaster
from maskwright.schema.card import Card
from maskwright.schema.classes import IGNORE
from maskwright.schema.plan import PredictionPrecision
from maskwright.schema.window import most_tile
from maskwright.tiling.tiler import Blended, Forward, Needed, Read, blend, everywhere

NO_DATA = "An image has no data at all: each pixel is transparent, NaN or nodata. It gets no class, count or verdict."
_UP_DOWN, _LEFT_RIGHT = -3, -2
_GPU_BATCH_PIXELS = 1 << 20
"""A GPU waits for Python on fewer. This is one tile of the largest usual size, so batches need no more memory."""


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
        self.caution = Caution()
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
                return model.eval()(pixels.to(model.device), with_depth=True)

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

    def blend(self, read: Read, size: tuple[int, int], needed: Needed = everywhere) -> Iterator[Blended]:
        spec, outputs, bands = self.card.model, self.card.outputs, self.card.bands.count
        for part in blend(
            read, self._logits, size, outputs, spec.tile, spec.overlap, self.tiles_at_once, bands=bands, needed=needed
        ):
            yield part.with_depth_apart(len(self.card.classes))

    def blend_array(self, pixels: np.ndarray) -> Iterator[Blended]:
        height, width, _ = pixels.shape
        return self.blend(lambda window: pixels[window.slices], (height, width))

    def slices(self, voxels: np.ndarray) -> Iterator[torch.Tensor]:
        """The logits of each slice of a volume that is prepared already."""
        return slice_logits(voxels, self.card, self._logits)

    def masks(self, image: Raster, wanted: Wanted, seen: Remarks | None = None) -> Iterator[Part]:
        """The mask as `caution` has it."""
        return mask_parts(self.parts(image, seen), image, self.card, self.caution, wanted)

    def parts(
        self, image: Raster, seen: Remarks | None = None, needed: Needed = everywhere
    ) -> Iterator[tuple[Blended, np.ndarray]]:
        """Each part with its likeliest classes. Remarks on the image go to `seen`, or else are kept for `warn_of_scales`."""
        parts_of = self._parts_of_volume if self.card.model.volume else partial(self._parts_of_picture, needed=needed)
        seen = self._seen if seen is None else seen
        has_data = False
        try:
            for part in parts_of(image, seen):
                indices = part.indices()
                has_data = has_data or bool((indices != IGNORE).any())
                yield part, indices
        except FloatingPointError as error:
            raise FileError(
                image.path, f"cannot be predicted: {error}. Use --precision fp32, or train again."
            ) from None
        if not has_data and needed is everywhere:
            seen.append(Doubt(image.path, NO_DATA))

    def _parts_of_picture(self, image: Raster, seen: Remarks, needed: Needed) -> Iterator[Blended]:
        if isinstance(image, VolumeRaster):
            raise FileError(image.path, f"is a volume, but the model trained on single pictures. {AS_CHANNELS}")
        sample = ImageSample(image.whole.area)
        for part in self.blend(partial(read_pixels, image, self.card.bands), (image.height, image.width), needed):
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
