"""Opening a run, a model folder or an ONNX file, and the Model that `maskwright.load` returns."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

import numpy as np
from PIL import Image

from maskwright.errors import MaskwrightError, TooLarge
from maskwright.inference.input_warnings import Remarks, print_warnings
from maskwright.inference.onnx_runtime import open_onnx
from maskwright.inference.postprocessing import PostProcessing, Wanted
from maskwright.inference.predictor import Predictor
from maskwright.inference.slides import for_model, glass_index, glass_probabilities
from maskwright.io.codes import to_values
from maskwright.io.images import open_image
from maskwright.io.pillow import from_pillow
from maskwright.io.pyramid import Level
from maskwright.io.raster import ArrayRaster, Raster
from maskwright.io.volume import ArrayVolume, VolumeRaster
from maskwright.io.writing import Parts
from maskwright.models.hub import find_model, on_this_machine
from maskwright.schema.classes import IGNORE, Class
from maskwright.schema.model_config import CONFIG_FILE, WEIGHTS_FILE, ModelConfig
from maskwright.schema.plan import MAX_MICRONS, MIN_MICRONS, PRECISION_NAMES, PredictionPrecision, resolve_precision
from maskwright.schema.volume import Spacing, voxel_spacing
from maskwright.support.arrays import on_host
from maskwright.support.console import say
from maskwright.support.files import digest
from maskwright.support.threads import describe_cpu

if TYPE_CHECKING:
    import torch

    from maskwright.models.segmenter import Segmenter

Device: TypeAlias = 'torch.device | Literal["cpu"]'
"""The text is for an ONNX file that runs without torch."""
ImageInput = str | os.PathLike[str] | Image.Image | np.ndarray
_MAX_SLIDE_VALUES = 1 << 28


@dataclass(frozen=True)
class ModelOptions:
    """How a saved model is run."""

    precision: PredictionPrecision = "auto"
    tta: bool = False
    module: torch.nn.Module | None = None
    """A fresh copy of the user's own module, if the run trained one."""
    postprocessing: PostProcessing = field(default_factory=PostProcessing)
    mpp: float | None = None
    """The microns per pixel at which it sees slides, in place of its own."""

    def __post_init__(self) -> None:
        if self.mpp is not None and not (isinstance(self.mpp, Real) and MIN_MICRONS <= self.mpp <= MAX_MICRONS):
            raise MaskwrightError(f"--mpp is the side of a pixel in microns, such as 0.5, and not {self.mpp!r}.")

    def applied_to(self, config: ModelConfig) -> ModelConfig:
        return config.replace(model=config.model.replace(microns=float(self.mpp))) if self.mpp else config


class OpenModel(NamedTuple):
    predictor: Predictor
    module: Segmenter | None
    """The network behind it. An ONNX file has none."""


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx" and not on_this_machine(path).is_dir()


def open_model(path: Path, device: Device, options: ModelOptions) -> OpenModel:
    opened = _open(path, device, options)
    options.postprocessing.check(opened.predictor.config)
    opened.predictor.postprocessing = options.postprocessing
    opened.predictor.config = options.applied_to(opened.predictor.config)
    return opened


def _open(path: Path, device: Device, options: ModelOptions) -> OpenModel:
    precision = resolve_precision(options.precision)
    if is_onnx(path):
        if precision != "fp32":
            raise MaskwrightError("An ONNX file has the precision that it was exported with. Leave out --precision.")
        config, forward = open_onnx(path, str(device))
        return OpenModel(Predictor(config, forward, tta=options.tta), None)
    import torch

    from maskwright.models.segmenter import load_segmenter

    model = load_segmenter(path, options.module)
    return OpenModel(Predictor.of(model, torch.device(device), precision, tta=options.tta), model)


def say_device(predictor: Predictor, device: Device) -> None:
    say(f"Predicting on {_describe(device)}, in {PRECISION_NAMES[predictor.precision]}.")


def _describe(device: Device) -> str:
    if isinstance(device, str):
        return describe_cpu()
    from maskwright.models.backends import describe_device

    return describe_device(device)


def model_digest(path: Path) -> str:
    if is_onnx(path):
        return digest(path)
    folder = find_model(path)
    return digest(folder / CONFIG_FILE, folder / WEIGHTS_FILE)


def prediction_identity(path: Path, config: ModelConfig, options: ModelOptions) -> str:
    """Differs whenever the same image could get another mask. Ledgers store it."""
    flips, mpp = "tta" if options.tta else "", f" --mpp {float(options.mpp)}" if options.mpp else ""
    return (
        model_digest(path)
        + resolve_precision(options.precision)
        + flips
        + options.postprocessing.identity(config)
        + mpp
    )


class Model:
    """What `maskwright.load` returns."""

    def __init__(self, predictor: Predictor, module: Segmenter | None) -> None:
        self._predictor, self._module = predictor, module

    @property
    def classes(self) -> tuple[Class, ...]:
        """Each class's `name`, `value` and `color`, in the order of the class indices."""
        return self._predictor.config.classes.items

    @property
    def module(self) -> torch.nn.Module:
        """The network: raw pixels [batch, bands, height, width] to logits [batch, classes, height, width].

        Its weights may be changed, so from now on `predict` runs this very module and not a faster copy.
        """
        if self._module is None:
            raise MaskwrightError("An ONNX file contains no torch module. Load the run that it was exported from.")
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
        Where classes overlap, it is bool [height, width, classes], and False where the image has no data.

        A volume is a file, a DICOM folder or an array [slices, rows, columns]. Its mask has those axes as the file
        stores them, which is how SimpleITK and tifffile give them, and the transpose of nibabel's. So has `spacing`.
        """
        classes = self._predictor.config.classes
        if classes.overlap and indices:
            raise MaskwrightError("This model's classes overlap, so a pixel has no one index. Leave out `indices`.")
        with self._opened(image, spacing) as (raster, remarks):
            parts = self._predictor.masks(raster, Wanted(), remarks)
            if classes.overlap:
                return _assembled(((part.window, part.indices > 0) for part in parts), raster)
            mask = _assembled(((part.window, part.indices) for part in parts), raster, glass_index(classes))
        return mask if indices else to_values(classes, mask)

    def probabilities(self, image: ImageInput, *, spacing: Sequence[float] | None = None) -> np.ndarray:
        """float32 [height, width, classes] in the order of `classes`, and NaN where the image has no data.

        It takes what `predict` takes. `threshold` and `min_size` play no part.
        """
        with self._opened(image, spacing, len(self.classes)) as (raster, remarks):
            parts = (
                (one.window, np.where(one.indices == IGNORE, np.float32(np.nan), on_host(one.probabilities())))
                for one in self._predictor.parts(raster, remarks)
            )
            return _assembled(parts, raster, glass_probabilities(self._predictor.config.classes))

    def objects(self, image: ImageInput, *, spacing: Sequence[float] | None = None) -> np.ndarray:
        """int32 [height, width]: 0 for the background, and a number from 1 for each object. It takes what `predict` takes.

        Unless the model has learned from separate objects, each connected region of a class is one.
        Where classes overlap, it is [height, width, classes], and each class numbers its own objects.
        """
        with self._opened(image, spacing) as (raster, remarks):
            parts = self._predictor.masks(raster, Wanted(objects=True), remarks)
            return _assembled(((part.window, part.objects) for part in parts), raster)

    @contextmanager
    def _opened(
        self, image: ImageInput, spacing: Sequence[float] | None, layers: int = 0
    ) -> Iterator[tuple[Raster, Remarks]]:
        remarks: Remarks = []
        layers = layers or (len(self.classes) if self._predictor.config.classes.overlap else 1)
        with _as_raster(image, self._predictor.config, voxel_spacing(spacing)) as raster:
            seen = for_model(raster, self._predictor.config)
            if isinstance(seen, Level) and max(raster.whole.area, seen.whole.area) * layers > _MAX_SLIDE_VALUES:
                limit = f"is a slide that gives over {_MAX_SLIDE_VALUES:,} values, the limit for an array."
                raise TooLarge(raster.path, f"{limit} `maskwright.predict` writes its mask as a pyramid.")
            yield seen, remarks
        print_warnings(remarks, self._predictor.config)


def _assembled(parts: Parts, raster: Raster, glass: np.ndarray | int = 0) -> np.ndarray:
    """With any axis of classes last. A slide is at full size, and a volume's axes are as its file stores them."""
    values = np.zeros(0)
    for window, part in parts:
        if not values.size:
            values = np.full((raster.height, raster.width, *part.shape[:-2]), glass, part.dtype)
        values[window.slices] = np.moveaxis(part, (-2, -1), (0, 1))
    if isinstance(raster, Level):
        rows, columns = raster.under_centres()
        return values[rows][:, columns]
    return raster.as_stored(values) if isinstance(raster, VolumeRaster) else values


def _as_raster(image: ImageInput, config: ModelConfig, spacing: Spacing | None) -> Raster:
    if isinstance(image, str | os.PathLike):
        return open_image([Path(image)], spacing=spacing)
    if isinstance(image, Image.Image):
        return from_pillow(image)
    if config.model.volume is None:
        return ArrayRaster(np.asarray(image))
    volume = VolumeRaster(ArrayVolume(np.asarray(image)))
    if spacing:
        volume.set_spacing(spacing)
    return volume
