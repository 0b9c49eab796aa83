"""Whether an image is like those that a model trained on, by a few statistics of its values, sharpness and colour.

They need no network, so every kind of model has them. An image is unfamiliar if a detector of some corruption fires, if one
statistic lies far outside its range in training, or if all together lie far from every training image's. Too few to rebuild
an image from are stored.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import product
from statistics import mode
from typing import Final, NamedTuple

import cv2
import numpy as np

from maskwright.inference.adaptation import Margin, Zoomed, can_resample, constant_corners, find_margin, zoom_for
from maskwright.inference.input_warnings import InputWarning, Remarks
from maskwright.inference.slides import Glass
from maskwright.io.images import Cropped, read_pixels
from maskwright.io.preprocessing import spacing_of
from maskwright.io.pyramid import Level
from maskwright.io.raster import Raster, Read
from maskwright.io.volume import VolumeRaster
from maskwright.schema.model_config import ModelConfig
from maskwright.schema.volume import VolumeSpec
from maskwright.schema.window import Window, max_tile

VALUES: Final = "values"
BLUR: Final = "blur"
SCALE: Final = "scale"
CONTENT: Final = "content"
_WARNINGS: dict[str, str] = {
    VALUES: "their values are darker, brighter or otherwise shifted",
    BLUR: "they are blurred, or enlarged",
    SCALE: "they are at another scale, or noisier",
    CONTENT: "they show something else",
}


class _Statistic(NamedTuple):
    slack: float
    """How far it may always lie outside its range."""
    below: str | None
    above: str | None
    """The reason if it lies further out on that side. With None, it counts only together with the others."""


_LEVELS = 5
_BAND_GROUPS = 4
_STATISTICS = (
    *[_Statistic(0.08, VALUES, VALUES)] * 5,  # The darkest, median and brightest grey, and two log contrasts.
    *[_Statistic(0.04, BLUR, SCALE)] * 4,  # The log detail of the two finest levels against coarser ones, in two norms.
    *[_Statistic(0.08, None, None)] * 4,  # The same of the coarser levels.
    *[_Statistic(0.1, CONTENT, CONTENT)] * 2,  # How strong the edges are, and how few.
    *[_Statistic(0.04, VALUES, VALUES)] * _BAND_GROUPS,  # Each group of bands against the grey.
    _Statistic(0.1, CONTENT, CONTENT),  # How much the colour varies.
    *[_Statistic(0.04, None, None)] * 2,  # The very finest detail against the first level's, in two norms.
    _Statistic(0.1, None, None),  # The first level's log detail.
    *[_Statistic(0.08, None, None)] * 7,  # Quantiles of the grey on a log scale, on which a gain moves all alike.
)
_SLACKS = np.array([one.slack for one in _STATISTICS])
_BEYOND_RANGE = 0.4
_FEW = 20
"""A few images say little, so limits widen by this over their number."""
_QUANTILES = np.array([0.001, 0.02, 0.2, 0.5, 0.8, 0.98, 0.999])
_LOG_FROM = 0.2
_FAINT = 0.002
"""In standard deviations of the bands, as all values are here."""
_PATCH = 288
_PIXELS_PER_PATCH = 1 << 18
_MAX_PATCHES_ACROSS = 3
_SAMPLED = 3000
_SLICES = 5
_MIN_WITH_DATA = 0.5
_MIN_GROUPS = 8
_NEIGHBOURS = 5
_SHRINKAGE = 0.02
_USUAL_QUANTILE = 0.98
_BEYOND_USUAL = 1.4
_OTHER_SIZE = 1.5
_MAX_ODD_SQUARES = 0.6
"""A slide with more is unfamiliar. Any has some tissue of a kind that training lacked."""


class Plane(NamedTuple):
    """An image, or a slice of a volume."""

    read: Read
    size: tuple[int, int]


def _patches(read: Read, height: int, width: int, bands: int) -> Iterator[np.ndarray]:
    """Evenly spread, and more of a larger image."""
    across = int(np.clip(math.sqrt(height * width / _PIXELS_PER_PATCH), 1, _MAX_PATCHES_ACROSS))

    def spans(length: int) -> list[tuple[int, int]]:
        size = min(length, _PATCH, max_tile(0, bands))
        return [(int(np.clip((at + 0.5) * length / across - size / 2, 0, length - size)), size) for at in range(across)]

    return (
        read(Window(top, left, rows, columns)) for (top, rows), (left, columns) in product(spans(height), spans(width))
    )


def _detail(grey: np.ndarray) -> list[tuple[float, float]]:
    """The mean size and mean square of each level of a Laplacian pyramid, and last of the first level's own Laplacian."""
    levels = []
    for _ in range(_LEVELS):
        levels.append(cv2.Laplacian(grey, -1))
        grey = cv2.pyrDown(grey)
    levels.append(cv2.Laplacian(levels[0], -1))
    return [(cv2.norm(one, cv2.NORM_L1) / one.size, cv2.norm(one, cv2.NORM_L2SQR) / one.size) for one in levels]


def _describe(patches: Sequence[np.ndarray], mean: np.ndarray, std: np.ndarray) -> np.ndarray | None:
    """None if no patch has enough data."""
    details, sampled = [], []
    for pixels in patches:
        grey = np.asarray(pixels.reshape(-1, len(std)).astype(np.float32) @ (1 / std / len(std)).astype(np.float32))
        has_data = np.isfinite(grey)
        if has_data.mean() > _MIN_WITH_DATA:
            filled = grey if has_data.all() else np.where(has_data, grey, np.median(grey[has_data]))
            details.append(_detail(filled.reshape(pixels.shape[:2])))
            stride = math.ceil(math.sqrt(grey.size / _SAMPLED))
            sampled.append(pixels[::stride, ::stride].reshape(-1, len(std)))
    bands = (np.concatenate(sampled) - mean) / std if sampled else np.zeros((0, 0))
    bands = bands[np.isfinite(bands).all(1)]
    if not len(bands):
        return None
    groups = np.stack([part.mean(1) for part in np.array_split(bands, min(len(std), _BAND_GROUPS), 1)])
    grey = groups.mean(0)
    quantiles = np.sort(grey)[(_QUANTILES * len(grey)).astype(int)]
    darkest, dark, _, median, _, bright, brightest = quantiles
    norms = np.log(np.mean(details, 0) ** [1, 0.5] + _FAINT)
    colours = np.pad((groups - grey).mean(1), (0, _BAND_GROUPS - len(groups)))
    return np.hstack(
        [
            *(darkest, median, brightest, np.log(np.array([brightest - darkest, bright - dark]) + 10 * _FAINT)),
            *(norms[0] - norms[1], norms[0] - norms[2], norms[1] - norms[3], norms[2] - norms[4]),
            *(norms[1, 1], norms[1, 1] - norms[1, 0]),
            *(colours, np.log((groups - grey).std(1).mean() + 5 * _FAINT)),
            *(norms[-1] - norms[0], norms[0, 0], np.arcsinh((quantiles + (mean / std).mean()) / _LOG_FROM)),
        ]
    )


def slices_of(image: VolumeRaster, config: ModelConfig) -> list[Plane]:
    """A few, at the model's spacing."""
    spec: VolumeSpec | None = config.model.volume
    assert spec is not None
    slices, *sides = image.grid.shape
    _, rows, columns = spec.resampled_shape(image.grid.shape, spacing_of(image, spec))
    zoom = float(np.clip(math.sqrt(rows * columns / math.prod(sides)), 1 / 4, 4))
    planes = []
    for index in np.linspace(0, slices, _SLICES + 2)[1:-1].astype(int).tolist():
        pixels = read_pixels(image, config.bands, image.slice_at(index))
        grid = Zoomed(lambda window, pixels=pixels: pixels[window.slices], pixels.shape, zoom)  # type: ignore[misc]
        planes.append(Plane(grid.read, grid.size))
    return planes


def tissue_squares(glass: Glass, number: int = _MAX_PATCHES_ACROSS**2) -> list[Window]:
    """Of a slide, or of a piece of one in training. Each is described by itself."""
    return glass.samples(_PATCH, number)


def describe(planes: Sequence[Plane], config: ModelConfig) -> np.ndarray | None:
    """Of volumes, only CT has units, so their other bands are standardised by their own values."""
    patches = [patch for read, size in planes for patch in _patches(read, *size, config.bands.count)]
    mean, std, spec = np.array(config.mean), np.array(config.std), config.model.volume
    if spec:
        values = np.nan_to_num(np.concatenate([one.reshape(-1, len(spec.ct)) for one in patches]))
        own = zip(spec.ct, values.mean(0), values.std(0), strict=True)
        mean, std = np.array([(ct.mean, ct.std) if ct else (middle, spread or 1) for ct, middle, spread in own]).T
    return _describe(patches, mean, std)


class Inspected(NamedTuple):
    """What is settled about an image before it is predicted."""

    unfamiliar: str | None = None
    """The reason. Empty if it is familiar, and None if the model cannot tell."""
    remarks: Remarks = []
    margin: Margin | None = None
    zoom: float = 1.0
    glass: Glass | None = None
    """Of a slide."""


class _Neighbourhood(NamedTuple):
    whitening: np.ndarray
    points: np.ndarray
    limit: float


class Familiarity:
    def __init__(self, config: ModelConfig) -> None:
        self._config, self._summary = config, config.training
        self._known = np.array(config.training.descriptions if config.training else ())

    def inspect(self, image: Raster) -> Inspected:
        if isinstance(image, Level):
            found = self._inspect_slide(image)
        elif self._summary is None:
            return Inspected()
        elif isinstance(image, VolumeRaster):
            found = Inspected(self.reason(describe(slices_of(image, self._config), self._config)))
        else:
            found = self._inspect_image(image)
        if not found.unfamiliar:
            return found
        warning = f"These inputs are unfamiliar: {_WARNINGS[found.unfamiliar]}. The model is unreliable on such inputs."
        return found._replace(remarks=[*found.remarks, InputWarning(image.path, warning)])

    def _inspect_slide(self, level: Level) -> Inspected:
        """By its tissue. A blank slide must not pass."""
        glass = Glass(level)
        if glass.is_everywhere:
            return Inspected(CONTENT, [InputWarning(level.path, "No tissue was found on a slide.")], glass=glass)
        if self._summary is None:
            return Inspected(glass=glass)
        planes = (
            Plane(partial(read_pixels, Cropped(level, one), self._config.bands), one[2:])
            for one in tissue_squares(glass)
        )
        reasons = [self.reason(describe([plane], self._config)) for plane in planes]
        odd = list(filter(None, reasons))
        return Inspected(mode(odd) if len(odd) > _MAX_ODD_SQUARES * len(reasons) else "", glass=glass)

    def _inspect_image(self, image: Raster) -> Inspected:
        assert self._summary is not None
        read: Read = partial(read_pixels, image, self._config.bands)
        size, zoom, texts = (image.height, image.width), zoom_for(image, self._config), []
        new_values = sorted(constant_corners(read, image) - set(self._summary.margins))
        margins = (find_margin(read, image, value) for value in new_values)
        margin = next((one for one in margins if one.is_large or (image.geo and one.lines_an_edge)), None)
        margin = margin if margin and (image.geo or margin.is_straight) else None
        # A scene may end within its file. A camera's frame that is partly blank has not shown all, and must not pass.
        is_blank = margin is not None and (margin.fraction == 1 or not image.geo)
        margin = None if self._config.model.detects_anomalies else margin
        if margin:
            read = margin.hiding(read)
            texts.append(f"A constant margin of the value {margin.value:g}, not learned in training, gets no class.")
        reason = SCALE if not can_resample(zoom) else VALUES if is_blank else ""
        zoom = zoom if can_resample(zoom) else 1.0
        if zoom != 1:
            grid = Zoomed(read, (*size, image.bands), zoom)
            read, size = grid.read, grid.size
            texts.append(f"The pixel size is {zoom:.2g} times that of training, so these are resampled for the model.")
        if zoom == 1 and self._is_resized(size):
            reason = reason or SCALE
        reason = reason or self.reason(describe([Plane(read, size)], self._config))
        return Inspected(reason, [InputWarning(image.path, text) for text in texts], margin, zoom)

    def _is_resized(self, size: tuple[int, int]) -> bool:
        """The frame of training's one camera, at another size. A square may as well be a larger tile of a scene."""
        frame = self._summary and self._summary.size
        if not frame or frame[0] == frame[1]:
            return False
        ratio = max(size) / max(frame)
        return abs(min(size) - ratio * min(frame)) <= 1 and not 1 / _OTHER_SIZE < ratio < _OTHER_SIZE

    def reason(self, description: np.ndarray | None) -> str:
        """Empty for a familiar image."""
        if description is None:
            return ""
        assert self._summary is not None
        logits = [(float(description @ one.weights) + one.bias, one.reason) for one in self._summary.detectors]
        fired = {reason for logit, reason in logits if logit > 0}
        low, high, known = self._known.min(0), self._known.max(0), len(self._known)
        slack = np.maximum((_BEYOND_RANGE + 4 / known) * (high - low), _SLACKS * (3 + _FEW / known))
        beyond = np.concatenate([low - description, description - high]) / np.tile(slack, 2)
        reasons = [*(one.below for one in _STATISTICS), *(one.above for one in _STATISTICS)]
        outside = [(far, reason) for far, reason in zip(beyond.tolist(), reasons, strict=True) if reason and far > 1]
        if outside or fired:
            furthest = max(outside or logits)[1]  # Blur also weakens the edges, by which content is judged.
            return BLUR if furthest == CONTENT and BLUR in {*fired, *(reason for _, reason in outside)} else furthest
        near = self._neighbourhood
        is_far = near and np.linalg.norm(near.points - description @ near.whitening, axis=1).min() > near.limit
        return CONTENT if is_far else ""

    @cached_property
    def _neighbourhood(self) -> _Neighbourhood | None:
        """Distances count in units of how a training image differs from the nearest of other groups."""
        assert self._summary is not None
        known, groups = self._known, np.array(self._summary.groups)
        if len(set(self._summary.groups)) < _MIN_GROUPS:
            return None

        def to_other_groups(whitening: np.ndarray) -> np.ndarray:
            points = known @ whitening
            distances = [np.linalg.norm(points - one, axis=1) for one in points]  # `cdist` takes longer to import.
            return np.where(groups[:, None] == groups, np.inf, distances)

        whitening = np.diag(1 / np.hypot(known.std(0), _SLACKS / 2))
        for _ in range(2):
            nearest = to_other_groups(whitening).argsort(1)[:, :_NEIGHBOURS]
            differences = (known[:, None] - known[nearest]).reshape(-1, known.shape[1])
            covariance = differences.T @ differences / len(differences)
            covariance += np.diag(_SHRINKAGE * covariance.diagonal() + (_SLACKS / 2) ** 2)
            whitening = np.linalg.cholesky(np.linalg.inv(covariance))
        usual = np.quantile(to_other_groups(whitening).min(1), _USUAL_QUANTILE)
        return _Neighbourhood(whitening, known @ whitening, float(usual) * _BEYOND_USUAL * (1 + _FEW / len(known)))
