"""Predicting an image of any size with any module."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskwright.kit.activations import Activation, as_logits, ends_in_sigmoid
from maskwright.kit.arguments import device_of, require, require_function, require_module, wrong
from maskwright.kit.batches import has_named_logits, main_tensor, resized, with_background
from maskwright.kit.devices import Precision, autocast, check_precision
from maskwright.kit.freezing import evaluating
from maskwright.support.arrays import argmax, checked

if TYPE_CHECKING:
    from maskwright.schema.window import Window

_BRIGHTEST_BYTE = 255
_MIN_FRACTION_OF_SIDE = 0.5
"""Logits that are smaller than their tile, but not this much, come from convolutions without padding."""


class _Source(NamedTuple):
    read: Callable[["Window"], np.ndarray]
    """float32 [height, width, bands], with NaN where there is no data."""
    size: tuple[int, int]


def predict_tiled(
    model: nn.Module,
    image: Any,
    *,
    tile: int = 512,
    overlap: int = 64,
    multiple: int = 32,
    preprocess: Callable[[Tensor], Tensor] | None = None,
    probabilities: bool = False,
    device: str | torch.device | None = None,
    precision: Precision = "fp32",
    from_logits: bool | None = None,
    multi_label: bool = False,
) -> Tensor:
    """Class ids, int64 [height, width] on the CPU, from blended tiles. They are -1 where the image has no data.

    `image` is a tensor [bands, height, width]; or an array [height, width, bands], a PIL image or a path.
    8-bit values are scaled to 0 to 1, as `ToTensor` does, and all others are left as they are.
    `preprocess` then gets each tile, float32 [1, bands, height, width], padded to a `multiple`.
    With `probabilities`, the result is float32 [classes, height, width]. A one-channel model has two classes.
    `from_logits` is False for a model that ends in a sigmoid or a softmax.
    With `multi_label`, each channel has its own sigmoid, and the result is 0 or 1 for each: [classes, height, width].
    """
    from maskwright.schema.window import window_of
    from maskwright.tiler import Axis, blend, tile_box

    require_module("model", model)
    require_function("preprocess", preprocess, "a function of a tile, such as torchvision's Normalize(mean, std)")
    check_precision(precision)
    _check_sizes(tile, overlap, multiple)
    while isinstance(model, nn.parallel.DistributedDataParallel):
        model = model.module
    found = device_of(model, device)
    activation = Activation(False if from_logits is None and ends_in_sigmoid(model) else from_logits)

    def forward(pixels: np.ndarray) -> Tensor:
        height, width, _ = pixels.shape
        batch = torch.tensor(pixels, device=found).nan_to_num().permute(2, 0, 1)[None]
        batch = F.pad(batch, (0, -width % multiple, 0, -height % multiple), mode="replicate").contiguous()
        with autocast(found, precision):
            output = model(preprocess(batch) if preprocess else batch)
        output = _logits_over(batch, output)
        activation.watch(output, multi_label)
        output = as_logits(output, multi_label) if activation.from_logits is False else output
        return (output if multi_label else with_background(output))[0, :, :height, :width]

    with torch.no_grad(), evaluating(model), _opened(image) as source:
        axes = [Axis(side, tile, overlap) for side in source.size]
        first = source.read(window_of(tile_box(axes, (0, 0))))
        logits = forward(first)
        is_one_tile = first.shape[:2] == source.size
        parts = blend(
            lambda box: source.read(window_of(box)),
            (lambda _: logits) if is_one_tile else forward,
            axes,
            len(logits),
            bands=first.shape[2],
        )
        classes = [len(logits)] if probabilities or multi_label else []
        result = torch.empty(*classes, *source.size, dtype=torch.float32 if probabilities else torch.int64)
        for part in parts:
            values, no_data = torch.from_numpy(checked(argmax(part.sums))), torch.nan if probabilities else -1
            if probabilities:
                values = part.mean().sigmoid() if multi_label else part.mean().softmax(0)
            elif multi_label:
                values = (part.sums > 0).short()
            result[..., *window_of(part.box).slices] = values.cpu().masked_fill(
                torch.tensor(np.isnan(part.pixels[..., 0])), no_data
            )
    activation.require_known()
    return result


def _check_sizes(tile: int, overlap: int, multiple: int) -> None:
    for name, size in (("tile", tile), ("overlap", overlap), ("multiple", multiple)):
        require(name, size, int, "a number of pixels")
    if not 0 <= overlap < tile or multiple < 1:
        raise ValueError(
            f"overlap is {overlap} and multiple {multiple}; they must be from 0 to under {tile}, and above 0"
        )


def _logits_over(batch: Tensor, output: Any) -> Tensor:
    """At the size of the batch."""
    logits = main_tensor(output).float()
    if logits.ndim != batch.ndim:
        raise ValueError(f"the model returned the shape {tuple(logits.shape)}; it must be [1, classes, height, width]")
    fraction = logits.shape[2] / batch.shape[2]
    if _MIN_FRACTION_OF_SIDE < fraction < 1 and not has_named_logits(output):
        raise ValueError(
            f"the model turned a tile of {tuple(batch.shape[2:])} into {tuple(logits.shape[2:])}, which may not cover it; "
            "wrap it in a module that pads its input or resizes its output"
        )
    return resized(logits, batch.shape[2:])


@contextmanager
def _opened(image: Any) -> Iterator[_Source]:
    from PIL import Image

    from maskwright.io.images import read_image
    from maskwright.io.opening import open_raster
    from maskwright.io.pillow import from_pillow
    from maskwright.io.raster import ArrayRaster, Raster

    raster: Raster
    if isinstance(image, str | os.PathLike):
        raster = open_raster(Path(image))
    elif isinstance(image, Image.Image):
        raster = from_pillow(image)
    elif isinstance(image, Tensor):
        raster = ArrayRaster(_bands_last(image))
    elif isinstance(image, np.ndarray):
        raster = ArrayRaster(image)
    else:
        raise wrong("image", image, "a tensor, an array, a PIL image or a path")

    def read(window: "Window") -> np.ndarray:
        stored, missing = read_image(raster, window)
        pixels = stored.astype(np.float32)
        if stored.dtype == np.uint8:
            pixels /= _BRIGHTEST_BYTE
        if missing is not None:
            pixels[missing] = np.nan
        return pixels

    with raster:
        yield _Source(read, (raster.height, raster.width))


def _bands_last(image: Tensor) -> np.ndarray:
    if image.ndim == 4 and len(image) == 1:
        image = image[0]
    if image.ndim not in (2, 3):
        raise ValueError(f"image has the shape {tuple(image.shape)}; pass one image, [bands, height, width]")
    image = image.detach().cpu()
    image = image.float() if image.is_floating_point() else image
    return image.reshape(-1, *image.shape[-2:]).permute(1, 2, 0).numpy()
