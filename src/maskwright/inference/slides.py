"""A slide as a model must see it: at the model's pixel size, and only where it is not blank glass."""

import math

import cv2
import numpy as np

from maskwright.errors import FileError
from maskwright.inference.adaptation import zoom_for
from maskwright.io.pyramid import CoarseMask, Level, Pyramid, tissue_of
from maskwright.io.raster import PixelSize, Raster
from maskwright.io.slides import MAX_PLAIN_PIXELS
from maskwright.io.volume import MICRON
from maskwright.schema.classes import IGNORE, Classes
from maskwright.schema.model_config import ModelConfig
from maskwright.schema.plan import MAX_DOWNSAMPLE, MIN_DOWNSAMPLE
from maskwright.schema.sample import USUAL_MICRONS
from maskwright.schema.window import Window, window_of
from maskwright.support.arrays import beside, namespace
from maskwright.tiler import Blended

_MAX_GAP = 120
"""In microns, as wide as a fat cell. A narrower gap in the tissue is part of it."""
_MAX_LUMEN = 2000**2
"""In square microns. So is a hole that is no larger."""
_MAX_SPECK = 50**2
"""Specks are predicted, but the glass between them is no gap."""
_INSIDE = 0.9
_CERTAIN = 1e4
"""A logit."""


def for_model(image: Raster, config: ModelConfig, given: PixelSize | None = None) -> Raster:
    """A slide at the model's pixel size, and any other image as it is. The size that is `given` replaces its own."""
    if given:
        image.pixel_size = given._replace(unit=MICRON) if isinstance(image, Pyramid) else given
    if not isinstance(image, Pyramid) or config.model.volume:
        return image
    spec, zoom = config.model, zoom_for(image, config)
    if not spec.microns and image.microns and zoom != 1:  # Its training images stated their pixel size.
        spec = spec.model_copy(update={"microns": image.microns / zoom})
    if image.microns and image.whole.area > MAX_PLAIN_PIXELS and not (spec.downsample or _has_pixel_size(config)):
        raise FileError(
            image.path,
            "is a whole slide, and the model does not know the pixel size of its training images. Pass their microns "
            f"per pixel as --mpp to `predict`, `evaluate` or `serve`. For this slide's full size: --mpp {image.microns:.3g}",
        )
    downsample = image.downsample_for(spec)
    if not MIN_DOWNSAMPLE <= downsample <= MAX_DOWNSAMPLE:
        raise FileError(
            image.path,
            f"has pixels of {image.microns:.3g} µm, and the model's are {spec.microns:.3g} µm. If one is wrong, "
            "pass the slide's as --spacing to `predict`, or the model's as --mpp.",
        )
    return image.at(downsample)


def _has_pixel_size(config: ModelConfig) -> bool:
    return bool(
        config.model.microns or (config.training and config.training.pixel_sizes and not config.model.downsample)
    )


def scale_in_words(level: Level, config: ModelConfig) -> tuple[str, bool]:
    """At what size it is predicted, and whether that is only assumed."""
    microns, downsample = level.pyramid.microns, level.downsample
    size = "full size" if downsample == 1 else f"a downsample of {downsample:.3g}"
    size += f", {microns * downsample:.3g} µm per pixel" if microns else ""
    if _has_pixel_size(config):
        if microns:
            return f"Slides are predicted at {size}, to match the model.", False
        return (
            f"A slide states no pixel size, and is predicted at {size}. Give `predict` its microns as --spacing.",
            True,
        )
    if config.model.downsample:
        return f"The model's slides stated no pixel size, so slides are predicted as they were: at {size}.", False
    return (
        f"The model's training images stated no pixel size, so slides are predicted at {size}. "
        "If those had another, pass their microns per pixel as --mpp."
    ), True


def glass_index(classes: Classes) -> int:
    """What blank glass gets: the background, and never a class such as `tumour` that only has the value 0."""
    return 0 if classes.overlap else classes.sure_background


def glass_probabilities(classes: Classes) -> np.ndarray:
    """By class, and NaN if it gets none."""
    index = glass_index(classes)
    return np.full(len(classes), np.nan) if index == IGNORE else classes.membership[index].astype(float)


def _larger_than(area: float, mask: np.ndarray, *, or_at_corner: bool = False) -> np.ndarray:
    """Those of its connected regions."""
    _, regions, facts, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8), connectivity=4)
    is_kept = facts[:, cv2.CC_STAT_AREA] > area
    is_kept[regions[0, 0]] |= or_at_corner
    return is_kept[regions.astype(int)] & mask


class Glass:
    """What no model is asked about. Gaps and holes within the tissue are not glass, as fat and glands have those."""

    def __init__(self, level: Level) -> None:
        cells, stride = tissue_of(level.pyramid)
        microns = stride * (level.pyramid.microns or USUAL_MICRONS)
        reach = min(math.ceil(_MAX_GAP / microns / 2), max(cells.shape))
        pieces = np.pad(_larger_than(_MAX_SPECK / microns**2, cells), reach + 1)
        closed = cv2.morphologyEx(pieces.view(np.uint8), cv2.MORPH_CLOSE, np.ones((2 * reach + 1,) * 2, np.uint8))
        is_glass = _larger_than(_MAX_LUMEN / microns**2, closed == 0, or_at_corner=True)
        self._tissue = CoarseMask(cells | ~is_glass[(slice(reach + 1, -reach - 1),) * 2], stride)
        self._level = level

    @property
    def is_everywhere(self) -> bool:
        return not self._tissue.cells.any()

    @property
    def tissue_fraction(self) -> float:
        return float(self._tissue.cells.mean())

    def is_needed(self, tile: Window) -> bool:
        """Of a blank slide the first tile is, so that its outputs get a part."""
        return self._tissue.is_in(tile, self._level.downsample) or (tile[:2] == (0, 0) and self.is_everywhere)

    def blanked(self, region: Blended, classes: Classes) -> Blended:
        """On glass, the outputs are certain of the background. Without one, its pixels have no data."""
        is_glass, index = ~self._tissue.under(window_of(region.box), self._level.downsample), glass_index(classes)
        if not is_glass.any():
            return region
        if index == IGNORE:
            return region._replace(pixels=np.where(is_glass[..., None], np.float32("nan"), region.pixels))
        sums, logits = region.sums, np.full((len(region.sums), 1, 1), -_CERTAIN, np.float32)
        if not classes.overlap:
            logits[index] = _CERTAIN
        return region._replace(sums=namespace(sums).where(beside(sums, is_glass), beside(sums, logits), sums))

    def samples(self, side: int, number: int) -> list[Window]:
        """Squares of at most this side, spread over the tissue, and from its inside if it has one."""
        level = self._level
        height, width = min(side, level.height), min(side, level.width)
        shape = -(-level.width // width), -(-level.height // height)
        fractions = cv2.resize(self._tissue.cells.astype(np.float32), shape, interpolation=cv2.INTER_AREA)
        places = np.argwhere(fractions >= _INSIDE * fractions.max())
        chosen = places[np.unique(((np.arange(number) + 0.5) * len(places) / number).astype(int))]
        corners = (chosen + 0.5) * level.whole[2:] / fractions.shape - (height / 2, width / 2)
        last = level.height - height, level.width - width
        return [Window(top, left, height, width) for top, left in corners.astype(int).clip(0, last).tolist()]
