"""Running a trained network over an image or a volume of any size, and timing that. An ONNX file needs no torch."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice, product
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from maskwright import tiler
from maskwright.errors import FileError, MaskwrightError
from maskwright.inference.adaptation import Zoomed
from maskwright.inference.familiarity import Familiarity, Inspected
from maskwright.inference.input_warnings import ImageRange, ImageSample, InputWarning, Remarks, print_warnings
from maskwright.inference.postprocessing import Part, PostProcessing, Prediction, Wanted, mask_parts
from maskwright.inference.slides import Glass, scale_in_words
from maskwright.inference.volumes import predict_volume, volume_warnings
from maskwright.io.images import read_pixels
from maskwright.io.pyramid import Level
from maskwright.io.raster import Raster, Read
from maskwright.io.volume import AS_CHANNELS, VolumeRaster
from maskwright.models.targets import target_of
from maskwright.schema.classes import IGNORE
from maskwright.schema.model_config import ModelConfig
from maskwright.schema.plan import Precision
from maskwright.schema.sample import Sample
from maskwright.schema.window import Window, max_tile, window_of
from maskwright.support.arrays import Array, as_float32, namespace, one_behind, to_device
from maskwright.support.processes import gather
from maskwright.tiler import Axis, Blended, Box, Forward, tile_box

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from maskwright.models.segmenter import Segmenter

T = TypeVar("T")
Needed = Callable[[Window], bool] | None
"""Whether a tile holds a pixel that counts. None if all do."""
NO_DATA = "An image has no data at all: each pixel is transparent, NaN or nodata. It gets no class, count or verdict."
NOTHING_FOUND = "Nothing was found in these volumes, though no training volume was empty. The model may have failed."
_UP_DOWN, _LEFT_RIGHT = -3, -2
_BATCH_PIXELS = 1 << 20
"""One tile of the largest usual size, so that batches need no more memory. A GPU waits for Python on fewer."""
_MAX_BANDS_TOGETHER = 192
"""Of the images in a batch. Each may be a file, two batches are open at a time, and a system may allow only 1,024."""
_USUAL_BANDS = 3
_MAX_SLAB_VALUES = 1 << 28
"""A 3-D network's outputs are held for a whole layer of tiles, so wide slices get thinner tiles."""
_MIN_TILE_SLICES = 8
_ENOUGH_SECONDS = 0.4
_MAX_CALLS = 20
_UNDISTURBED = 0.25
"""This quantile of the times counts. In so short a measurement, a hiccup could decide the mean."""


def network_axes(config: ModelConfig) -> int:
    """How many axes the network's tiles have."""
    return 3 if config.model.is_3d else 2


def as_forward(network: Callable[[Tensor], Tensor], config: ModelConfig) -> Forward:
    """A network of batches [batch, bands, *axes] as the tiler calls it."""
    import torch

    tile_dims = network_axes(config) + 1

    def forward(pixels: np.ndarray) -> Tensor:
        outputs = network(torch.tensor(pixels).reshape(-1, *pixels.shape[-tile_dims:]).movedim(-1, 1))
        return outputs[0] if pixels.ndim == tile_dims else outputs

    return forward


def _trained_flips(config: ModelConfig) -> list[tuple[int, ...]]:
    """The axes of each flip that the model met in training. Flipping both is a rotation by 180 degrees."""
    flips: list[tuple[int, ...]] = []
    if config.mirror:
        flips.append((_LEFT_RIGHT,))
    if config.turn:
        flips.append((_UP_DOWN, _LEFT_RIGHT))
    if config.mirror and config.turn:
        flips.append((_UP_DOWN,))
    return flips


def _in_groups(items: Iterable[T], area_of: Callable[[T], int], pixels: int) -> Iterator[list[T]]:
    """Consecutive items, until they have so many pixels."""
    group, area = [], 0
    for item in items:
        group.append(item)
        area += area_of(item)
        if area >= pixels:
            yield group
            group, area = [], 0
    if group:
        yield group


class Predictor:
    """A model with its tiling and decoding.

    With `tta` (test-time augmentation), outputs are averaged over the flips that the model met in training.
    Only `on_gpu` do images share batches, so that on a CPU no bit of a result depends on other images.
    """

    def __init__(
        self, config: ModelConfig, forward: Forward, *, tta: bool = False, batch_pixels: int = 0, on_gpu: bool = False
    ) -> None:
        self.config, self.target = config, target_of(config)
        self.forward = forward
        self._on_gpu = on_gpu
        self._batch_pixels = min(batch_pixels, max_tile(len(config.classes), config.channels) ** 2)
        self._ready: WeakKeyDictionary[Raster, list[Prediction]] = WeakKeyDictionary()
        self._familiarity = Familiarity(config)
        self._inspected: WeakKeyDictionary[Raster, Inspected] = WeakKeyDictionary()
        self.precision: Precision = "fp32"
        self.postprocessing = PostProcessing()
        self._remarks: Remarks = []
        self._flips = _trained_flips(config) if tta else []
        if tta and not self._flips:
            raise MaskwrightError("This model trained without flips, so they would harm it. Leave out --tta.")

    @classmethod
    def of(cls, model: Segmenter, device: torch.device, precision: Precision = "fp32", *, tta: bool = False) -> Self:
        """On the fastest path that the device has, with the weights as they are now."""
        from maskwright.models.fast_model import CPU_BATCH_TOKENS, FastModel
        from maskwright.models.segmenter import place

        model = place(model, device)
        fast = FastModel(model, precision)
        on_gpu = device.type == "cuda"
        batch_pixels = _BATCH_PIXELS if on_gpu else 0
        if device.type == "cpu" and model.family.has_tokens:
            token_side = model.token_encoder.info.stride / model.config.model.scale
            batch_pixels = min(round(CPU_BATCH_TOKENS * token_side**2), _BATCH_PIXELS)
        predictor = cls(model.config, as_forward(fast, model.config), tta=tta, batch_pixels=batch_pixels, on_gpu=on_gpu)
        predictor.precision = precision
        return predictor

    def follow(self, model: Segmenter) -> None:
        """From now on run the model itself, with its hooks and whatever weights it has then."""
        import torch

        from maskwright.models.backends import computing_in

        @torch.no_grad()
        def network(pixels: Tensor) -> Tensor:
            with computing_in(self.precision, model.device):
                return model.eval()(to_device(pixels, model.device), all_channels=True)

        self.forward = as_forward(network, self.config)

    def axes(self, shape: Sequence[int]) -> list[Axis]:
        """How an input of this shape is cut into tiles."""
        spec = self.config.model
        axes = [Axis(side, spec.tile, spec.overlap) for side in shape[-2:]]
        if spec.volume and len(shape) == 3:
            fitting = _MAX_SLAB_VALUES // (self.target.channels * math.prod(shape[1:]))
            slices = min(spec.volume.depth, max(fitting, _MIN_TILE_SLICES))
            axes.insert(0, Axis(shape[0], slices, min(spec.overlap, slices // 4)))
        return axes

    def batch_size(self, axes: Sequence[Axis]) -> int:
        return max(1, self._batch_pixels // math.prod(axis.size for axis in axes))

    def _outputs(self, pixels: np.ndarray) -> Array:
        total = as_float32(self.forward(pixels))
        for axes in self._flips:
            outputs = self.forward(np.flip(pixels, axes).copy())
            # Outputs have no bands after their columns.
            total = total + namespace(outputs).flip(outputs, [axis + 1 for axis in axes])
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
            bands=self.config.bands.count,
            batch_size=self.batch_size(axes),
            needed=needed,
            in_order=in_order,
        )

    def blend(self, read: Read, size: tuple[int, int], needed: Needed = None) -> Iterator[Prediction]:
        """For an image that is read window by window."""
        is_needed = (lambda box: needed(window_of(box))) if needed else None
        return self._predictions(self._blend(lambda box: read(window_of(box)), size, is_needed), size)

    def blend_array(self, pixels: np.ndarray) -> Iterator[Prediction]:
        """For pixels [*axes, bands] as the network takes them."""
        return self._predictions(self._blend(pixels.__getitem__, pixels.shape[:-1]), pixels.shape[:-1])

    def _predictions(self, regions: Iterator[Blended], shape: Sequence[int]) -> Iterator[Prediction]:
        predictions = (Prediction(one, self.target) for one in regions)
        if not self._on_gpu:
            return predictions
        size = self.batch_size(self.axes(shape))
        return one_behind(iter(lambda: list(islice(predictions, size)), []), Prediction.start_fetching)

    def _blend_together(self, arrays: Sequence[np.ndarray]) -> list[list[Blended]]:
        images = [(pixels, self.axes(pixels.shape[:-1])) for pixels in arrays]
        return tiler.blend_together(images, self._outputs, self.target.channels, self.batch_size)

    def _slabs(self, arrays: Iterable[np.ndarray]) -> Iterator[Iterator[np.ndarray]]:
        for group in _in_groups(arrays, lambda one: one[..., 0].size, self._batch_pixels if self._on_gpu else 0):
            shape = group[0].shape[:-1]
            if len(group) == 1:
                yield tiler.slabs(self._blend(group[0].__getitem__, shape, in_order=True), shape, self.target.channels)
            else:
                yield from (tiler.slabs(one, shape, self.target.channels) for one in self._blend_together(group))

    def ahead(self, items: Iterable[T], image_of: Callable[[T], Raster | None]) -> Iterator[T]:
        """The same items. On a GPU, the small images among them are predicted together first, and `parts` finds them done."""
        if not self._on_gpu or self.config.model.volume:
            return iter(items)

        def area_of(item: T) -> int:
            image = image_of(item)
            area, bands = (image.whole.area, image.bands) if image else (0, 0)
            return max(area, self._batch_pixels * max(bands, _USUAL_BANDS) // _MAX_BANDS_TOGETHER)

        def start(group: Sequence[T]) -> Callable[[], None]:
            pixels = {}
            for image in map(image_of, group):
                if image and not isinstance(image, VolumeRaster | Level) and image.whole.area <= self._batch_pixels:
                    with suppress(FileError):  # It comes again in its own image's turn.
                        pixels[image] = read_pixels(image, self.config.bands)
            ready = [
                [Prediction(one, self.target) for one in own] for own in self._blend_together(list(pixels.values()))
            ]
            self._ready.update(zip(pixels, ready, strict=True))
            return Prediction.start_fetching(list(chain(*ready)))

        return one_behind(_in_groups(items, area_of, self._batch_pixels), start)

    def masks(self, image: Raster, wanted: Wanted, remarks: Remarks | None = None) -> Iterator[Part]:
        """The mask after post-processing."""
        return mask_parts(self.parts(image, remarks), image, self.config, self.postprocessing, wanted)

    def parts(self, image: Raster, remarks: Remarks | None = None, needed: Needed = None) -> Iterator[Prediction]:
        """Predictions that hold each pixel once. Of a slide's `Level`, they leave out most of the glass.

        Remarks on the image go to `remarks`, or else wait for `print_warnings`.
        """
        predict = self._predict_volume if self.config.model.volume else partial(self._predict_image, needed=needed)
        remarks = self._remarks if remarks is None else remarks
        has_data, lacks_class = False, self.config.expects_foreground
        empty = self.config.classes.empty_label
        try:
            inspected = self._inspected.pop(image, None) or self._inspect(image)
            remarks += inspected.remarks
            for prediction in predict(image, inspected, remarks):
                prediction.unfamiliar = inspected.unfamiliar
                indices = prediction.indices  # Decoding is what finds outputs that are not finite.
                has_data = has_data or bool((indices != IGNORE).any())
                lacks_class = lacks_class and not ((indices != empty) & (indices != IGNORE)).any()
                yield prediction
        except FloatingPointError as error:
            raise FileError(
                image.path, f"cannot be predicted: {error}. Use --precision fp32, or train again."
            ) from None
        if not has_data and needed is None and not inspected.margin and not inspected.glass:
            remarks.append(InputWarning(image.path, NO_DATA))
        elif lacks_class and needed is None:
            remarks.append(InputWarning(image.path, NOTHING_FOUND))

    def unfamiliar(self, image: Raster, *, to_predict: bool) -> str | None:
        """As its predictions will have it. Unless the image is `to_predict`, its remarks wait for `print_warnings`."""
        inspected = self._inspected.get(image) or self._inspect(image)
        if to_predict:
            self._inspected[image] = inspected
        else:
            self._remarks += inspected.remarks
        return inspected.unfamiliar

    def area_to_predict(self, image: Raster) -> float:
        """In pixels: of a slide that `unfamiliar` has looked at, about those of its tissue."""
        glass = self._inspected.get(image, Inspected()).glass
        return max(image.whole.area * (glass.tissue_fraction if glass else 1), 1)

    def _inspect(self, image: Raster) -> Inspected:
        if isinstance(image, VolumeRaster) and not self.config.model.volume:
            raise FileError(image.path, f"is a volume, but the model trained on 2-D images. {AS_CHANNELS}")
        if self.config.model.volume and not isinstance(image, VolumeRaster):
            cause = "is a 2-D image, but the model trained on volumes. Pass a volume, or the folder of a DICOM series."
            raise FileError(image.path, cause)
        return self._familiarity.inspect(image)

    def _predict_image(
        self, image: Raster, inspected: Inspected, remarks: Remarks, needed: Needed
    ) -> Iterator[Prediction]:
        sample, as_stored = ImageSample(image.whole.area), partial(read_pixels, image, self.config.bands)
        read = inspected.margin.hiding(as_stored) if inspected.margin else as_stored
        ready = self._ready.pop(image, None)
        parts: Iterable[Prediction]
        if isinstance(image, Level) and inspected.glass:
            scale, is_assumed = scale_in_words(image, self.config)
            remarks += [InputWarning(image.path, scale)] * is_assumed
            parts = self._on_tissue(read, (image.height, image.width), inspected.glass, needed)
        elif inspected.zoom != 1:
            parts = self._resampled(read, Zoomed(read, (image.height, image.width, image.bands), inspected.zoom))
        else:
            parts = ready if ready and not inspected.margin else self.blend(read, (image.height, image.width), needed)
        for part in parts:
            if inspected.margin:  # Its labels still count, as they would against the written mask.
                part.pixels = as_stored(part.window)
            sample.add(part.pixels)
            yield part
        values = sample.values()
        if values:
            remarks.append(ImageRange(image.path, values))

    def _on_tissue(self, read: Read, size: tuple[int, int], glass: Glass, needed: Needed) -> Iterator[Prediction]:
        def is_needed(box: Box) -> bool:
            return glass.is_needed(window_of(box)) and (not needed or needed(window_of(box)))

        regions = self._blend(lambda box: read(window_of(box)), size, is_needed)
        return self._predictions((glass.blanked(one, self.config.classes) for one in regions), size)

    def _resampled(self, read: Read, grid: Zoomed) -> Iterator[Prediction]:
        def outputs_in(window: Window) -> np.ndarray:
            return np.concatenate(list(next(self._slabs([grid.read(window)]))), 1)

        for window, outputs in grid.on_own_grid(outputs_in, self.config):
            weights = np.ones(window.height, np.float32), np.ones(window.width, np.float32)
            yield Prediction(Blended(window.slices, read(window), outputs, weights), self.target)

    def _predict_volume(self, image: Raster, inspected: Inspected, remarks: Remarks) -> Iterator[Prediction]:
        assert isinstance(image, VolumeRaster)
        spec, bands = self.config.model.volume, self.config.bands
        assert spec is not None
        yield from (Prediction(one, self.target) for one in predict_volume(image, spec, bands, self._slabs))
        remarks += [InputWarning(image.path, text) for text in volume_warnings(image, spec, bands)]

    def print_warnings(self, prefix: str = "", samples: Iterable[Sample] = ()) -> None:
        """About the images since the last call. Those of `samples` go by their short names. Every process must call."""
        names = {sample.image: Path(sample.name) for sample in samples}
        remarks, self._remarks = self._remarks, []
        remarks = [one._replace(path=names.get(one.path, one.path)) for own in gather(remarks) for one in own]
        print_warnings(remarks, self.config, prefix)


def seconds_per_image(predictor: Predictor, shape: Sequence[int]) -> float:
    """From an image or a prepared volume in memory to class indices. Its tiles are all of one size, so about a batch is timed."""
    leading = len(shape) - network_axes(predictor.config)  # A 2-D network takes a volume slice by slice.
    axes = predictor.axes(shape[leading:])
    batch = islice(product(*(range(len(axis)) for axis in axes)), predictor.batch_size(axes))
    timed_shape = [side.stop for side in tile_box(axes, np.max(list(batch), 0))]
    pixels = np.random.default_rng(0).integers(256, size=(*timed_shape, predictor.config.channels), dtype=np.uint8)

    def predict() -> float:
        started = time.perf_counter()
        for prediction in predictor.blend_array(pixels):
            _ = prediction.indices
        return time.perf_counter() - started

    predict()  # Kernels are made for each new size.
    times = [predict()]
    while sum(times) < _ENOUGH_SECONDS and len(times) < _MAX_CALLS:
        times.append(predict())
    tiles = math.prod(shape[:leading]) * math.prod(map(len, axes))
    return float(np.quantile(times, _UNDISTURBED)) * tiles / math.prod(map(len, predictor.axes(timed_shape)))
