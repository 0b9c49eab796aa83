"""Reading every file once, and keeping a few facts about it."""

import hashlib
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import cv2
import numpy as np

from maskwright.datasets.shapes.geojson import fit_to_image, is_geojson
from maskwright.errors import FileError
from maskwright.rasters.drawing import painter
from maskwright.rasters.images import band_count, from_side_files, read_image, value_type
from maskwright.rasters.labels import Kind, mask_kind, stored_codes
from maskwright.rasters.raster import Raster, open_raster
from maskwright.schema.classes import MISSING
from maskwright.schema.sample import Label
from maskwright.schema.window import blocks
from maskwright.support.runlength import histogram

THUMBNAIL = 32
_MOST_VALUES = 2048


@dataclass(slots=True)
class MaskFacts:
    """`codes` are as stored. `inner` counts the pixels of each whose four neighbours have the same code."""

    path: Path
    kind: Kind = "number"
    palette: np.ndarray | None = None
    nodata: float | None = None
    lossy: bool = False
    one_bit: bool = False
    format: str = ""
    codes: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    counts: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    inner: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))

    def add(self, codes: np.ndarray) -> None:
        centre = codes[1:-1, 1:-1]
        flat = (centre == codes[:-2, 1:-1]) & (centre == codes[2:, 1:-1])
        flat &= (centre == codes[1:-1, :-2]) & (centre == codes[1:-1, 2:])
        values, counts = histogram(codes)
        inner = np.zeros_like(counts)
        inner_values, inner_counts = histogram(centre[flat])
        inner[np.searchsorted(values, inner_values)] = inner_counts
        self.codes, place = np.unique(np.concatenate([self.codes, values]), return_inverse=True)
        self.counts = np.bincount(place, np.concatenate([self.counts, counts])).astype(np.int64)
        self.inner = np.bincount(place, np.concatenate([self.inner, inner])).astype(np.int64)
        if len(self.codes) > _MOST_VALUES:  # More than there can be classes: the rest is noise, or this is no mask.
            self.keep(np.sort(np.argsort(-self.counts, kind="stable")[:_MOST_VALUES]))

    def keep(self, chosen: np.ndarray) -> None:
        self.codes, self.counts, self.inner = self.codes[chosen], self.counts[chosen], self.inner[chosen]


@dataclass(frozen=True, slots=True)
class PairFacts:
    image: Path
    label: Label
    height: int
    width: int
    bands: int
    band_names: tuple[str, ...]
    dtype: str
    turned: bool
    alpha: bool
    missing: int
    moments: np.ndarray
    thumbnail: np.ndarray
    """float16 [32, 32]: the bands' mean, standardised."""
    image_digest: str
    digest: str
    mask: MaskFacts


class Misfit(FileError):
    """A label does not lie on its image."""

    blank = False


def describe_mask(mask: Raster) -> MaskFacts:
    return MaskFacts(mask.path, mask_kind(mask), mask.palette, mask.nodata, mask.lossy, mask.one_bit, mask.format)


def survey_mask(path: Path) -> MaskFacts:
    with open_raster(path) as mask:
        facts = describe_mask(mask)
        for window in blocks(mask.height, mask.width):
            facts.add(stored_codes(mask, window))
    return facts


def survey_pair(image_path: Path, label: Label, drawn: Mapping[str, int], digests: tuple[str, str]) -> PairFacts:
    """`digests` are those of the image and of the mask file; shapes are hashed as they are drawn."""
    image_digest, label_digest = digests
    with ExitStack() as stack:
        image = stack.enter_context(open_raster(image_path))
        if label.shapes is None:
            mask = stack.enter_context(open_raster(label.path))
            _check_mask_fits(image, mask)
            facts = describe_mask(mask)
        else:
            label = _fit_shapes(image, label)
            paint = painter(label, image, drawn)
            facts = MaskFacts(label.path)
        hashed = hashlib.sha256(f"{label_digest} {from_side_files(image)}".encode())
        thumbnail = np.zeros((THUMBNAIL, THUMBNAIL), np.float32)
        samples, missing_pixels = [], 0
        stride = max(1, round((image.height * image.width / 4096) ** 0.5))
        for window in blocks(image.height, image.width):
            pixels, missing = read_image(image, window)
            try:
                codes = stored_codes(mask, window) if label.shapes is None else paint(window)
            except (ValueError, TypeError) as error:
                raise FileError(
                    label.path, f"cannot be drawn on {image_path.name}: {error}. Export it again."
                ) from None
            if label.shapes is not None:
                hashed.update(np.ascontiguousarray(codes).data)
            grid = pixels[::stride, ::stride]
            if missing is not None:
                missing_pixels += int(missing.sum())
                codes, grid = np.where(missing, np.int32(MISSING), codes), grid[~missing[::stride, ::stride]]
                pixels = np.where(missing[..., None], 0, pixels)
            samples.append(grid.reshape(-1, pixels.shape[2]).astype(np.float64))
            facts.add(codes)
            rows, columns = (
                slice(part.start * THUMBNAIL // size, -(-part.stop * THUMBNAIL // size))
                for part, size in zip(window.slices, (image.height, image.width), strict=True)
            )
            thumbnail[rows, columns] = _shrink(pixels, *thumbnail[rows, columns].shape)
    values = np.concatenate(samples)
    moments = np.zeros((3, values.shape[1]))
    if len(values):
        moments[0], moments[1], moments[2] = len(values), values.mean(0), values.var(0)
    thumbnail = (thumbnail - thumbnail.mean()) / (thumbnail.std() + 1e-3 * abs(thumbnail.mean()) + 1e-20)
    return PairFacts(
        image_path, label, image.height, image.width, band_count(image), image.band_names, value_type(image),
        image.orientation != 1, image.alpha, missing_pixels, moments, thumbnail.astype(np.float16),
        image_digest, f"{image_digest}-{hashed.hexdigest()[:16]}", facts,
    )  # fmt: skip


def _shrink(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    pixels = pixels[..., :3]
    pixels = np.ascontiguousarray(pixels, np.uint8 if pixels.dtype == np.uint8 else np.float32)
    return np.atleast_3d(cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA)).mean(2)


def _size_fault(image: Raster, path: Path, height: int, width: int) -> Misfit:
    remedy = "Export the labels again at the image's size."
    if (width, height) == (image.height, image.width):
        remedy = (
            f"The sides are swapped, which points to EXIF rotation (the image's orientation is {image.orientation}). "
            "Save both upright."
        )
    return Misfit(
        path, f"is {height}x{width} (height x width), but its image is {image.height}x{image.width}. {remedy}"
    )


def _check_mask_fits(image: Raster, mask: Raster) -> None:
    if mask.whole != image.whole:
        fault = _size_fault(image, mask.path, mask.height, mask.width)
        fault.blank = not any(mask.read(window).any() for window in blocks(mask.height, mask.width))
        raise fault
    if image.geo and mask.geo and image.geo.transform and mask.geo.transform and image.geo.crs and mask.geo.crs:
        corners = np.array([[0, 0, 1], [image.width, image.height, 1]]).T
        own, other = (np.reshape(raster.geo.transform[:9], (3, 3)) for raster in (image, mask) if raster.geo)
        offset = np.abs(np.linalg.solve(own, other @ corners) - corners).max()
        if offset > 1.5:
            raise Misfit(
                mask.path, f"lies {offset:,.0f} pixels from its image on the map. Warp it to the image's grid."
            )


def _fit_shapes(image: Raster, label: Label) -> Label:
    if label.size and label.size != (image.height, image.width):
        raise _size_fault(image, label.path, *label.size)
    if not is_geojson(label):
        return label
    try:
        fitted = fit_to_image(label, image)
    except FileError:
        raise
    except Exception as error:  # PROJ's errors have no public type.
        raise Misfit(label.path, f"cannot be moved to its image's CRS ({error}). Check both CRSs.") from None
    if not fitted.shapes:
        raise Misfit(label.path, "has no feature on its image. Check the CRS of both.")
    return fitted
