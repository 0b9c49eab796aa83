"""The images that can be painted on, and their pixels."""

import math
import threading
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from maskwright.apps.paint.lru import LruCache
from maskwright.data import notes
from maskwright.data.formats.painting import fingerprint, is_in
from maskwright.data.infer.candidates import beside_no_stack
from maskwright.data.infer.images import find_band_files
from maskwright.data.infer.roles import split_roles
from maskwright.data.listing import is_image_file, list_files, spread_over
from maskwright.errors import FileError, MaskwrightError
from maskwright.io.images import band_count, open_image, read_pixels, value_type
from maskwright.io.opening import SLIDE_SUFFIXES
from maskwright.io.raster import Raster
from maskwright.io.volume import VolumeRaster
from maskwright.schema.painting import Fingerprint
from maskwright.schema.sample import Sources
from maskwright.schema.spec import Bands
from maskwright.schema.window import Window
from maskwright.support.cache import cache_key

_OPEN_IMAGES = 3
_SAMPLED_IMAGES = 8
_SAMPLED_SIDE = 2048
"""A larger window is sampled in a grid of squares."""
_SAMPLED_SQUARES, _SQUARE_SIDE = 8, 64
_SAMPLED_PIXELS = 1 << 16
_COLOR_BANDS = 3


class Size(NamedTuple):
    height: int
    width: int

    @property
    def whole(self) -> Window:
        return Window(0, 0, self.height, self.width)


class ImageTraits(NamedTuple):
    """The bands, usual side and georeferencing of the folder's images."""

    bands: Bands
    side: float
    is_map: bool
    sampled: tuple[str, ...]
    """The keys of some that are like this."""


class Gallery:
    """The images of a folder. Each is asked for by its key, so that no request can name a path."""

    def __init__(self, folder: Path, labels: Collection[Path] = ()) -> None:
        """`labels` are files in the folder that are no images."""
        self.folder = folder
        self._labels = set(labels)
        self._lock = threading.RLock()
        self._open: LruCache[str, Raster] = LruCache(_OPEN_IMAGES, lambda raster: raster.close())
        self._sizes: dict[str, Size] = {}
        self._fingerprints: dict[str, Fingerprint] = {}
        self.look_again()
        if self.sources and all(map(_is_slide, self.sources.values())):
            self._raster(next(iter(self.sources)))  # It says why there is nothing to paint.

    def look_again(self) -> None:
        with notes.collecting(self.folder):
            image_files = [path for path in list_files(self.folder) if is_image_file(path) and path not in self._labels]
            images = (split_roles(image_files, need_masks=True).images if image_files else []) or image_files
            stacks = find_band_files(images, lambda _: (), by_position=True) if images else {}
            found = [*stacks.values(), *(Sources((path,)) for path in beside_no_stack(images, stacks))]
            self.left_out = sorted(map(notes.name, set(image_files).difference(*(one.images for one in found))))
            self.sources = {key_of(notes.name(one.path)): one for one in sorted(found, key=lambda one: str(one.path))}

    def inputs(self) -> list[Path]:
        """For `predict`: the folder, or where it holds other image files too, the folders or files of the images."""
        images = {path for sources in self.sources.values() for path in sources.images}
        others = {
            folder
            for path in list_files(self.folder)
            if is_image_file(path) and path not in images
            for folder in path.parents
        }
        return sorted(
            {
                next(
                    part
                    for part in (*path.parents[::-1], path)
                    if part not in others and part.is_relative_to(self.folder)
                )
                for path in images
            }
        )

    def name(self, key: str) -> str:
        return self._sources(key).path.relative_to(self.folder).as_posix()

    def band_files(self, key: str) -> dict[str, str]:
        sources = self._sources(key)
        files = zip(sources.band_names, sources.images, strict=False)
        return {band: path.relative_to(self.folder).as_posix() for band, path in files}

    def _sources(self, key: str) -> Sources:
        if key not in self.sources:
            raise MaskwrightError("That image is no longer in the folder. Reload the page.")
        return self.sources[key]

    def _raster(self, key: str) -> Raster:
        if key not in self._open:
            sources = self._sources(key)
            if key in self._fingerprints and not is_in(sources.images, self._fingerprints[key]):
                raise FileError(sources.path, "was replaced while `paint` was running. Stop it, and start it again.")
            if _is_slide(sources):
                remedy = "Annotate it in QuPath and train on its GeoJSON, or export regions of it as PNG."
                raise FileError(sources.path, f"is a whole slide or an OME-Zarr, which cannot be painted. {remedy}")
            raster = open_image(sources.images, sources.band_names)
            if isinstance(raster, VolumeRaster):
                raster.close()
                raise FileError(
                    sources.path, "is a volume, and only 2-D images can be painted. Save its slices as files."
                )
            self._open[key] = raster
        return self._open[key]

    def fingerprint(self, key: str) -> Fingerprint:
        """The fingerprint of the image as it was when this was first asked. From then on, another file of its name is refused."""
        with self._lock:
            if key not in self._fingerprints:
                self._open.pop(key, Raster()).close()  # It may have been opened before the file was replaced.
                self._fingerprints[key] = fingerprint(self.name(key), self._sources(key).images, self._raster(key))
            return self._fingerprints[key]

    def expect(self, key: str, painted: Fingerprint) -> None:
        """Record a fingerprint that the image was just found to match."""
        self._fingerprints[key] = painted.replace(image=self.name(key))

    def size(self, key: str) -> Size:
        if key not in self._sizes:
            with self._lock:
                raster = self._raster(key)
                self._sizes[key] = Size(raster.height, raster.width)
        return self._sizes[key]

    def pixels(self, key: str, window: Window, bands: Bands | None = None) -> np.ndarray:
        with self._lock:
            return read_pixels(self._raster(key), bands or self.traits.bands, window)

    def sample(self, key: str, window: Window | None = None, bands: Bands | None = None) -> np.ndarray:
        """[pixels, bands] from all over a window, or the image."""
        window = window or self.size(key).whole
        parts = [window]
        if window.area > _SAMPLED_SIDE**2:
            height, width = (min(_SQUARE_SIDE, side) for side in window[2:])
            tops, lefts = np.linspace(0, [window.height - height, window.width - width], _SAMPLED_SQUARES, dtype=int).T
            parts = [Window(int(top), int(left), height, width).inside(window) for top in tops for left in lefts]
        step = math.ceil(math.sqrt(sum(part.area for part in parts) / _SAMPLED_PIXELS))
        return np.concatenate([np.concatenate(self.pixels(key, part, bands)[::step, ::step]) for part in parts])

    def band_names(self, key: str) -> list[str]:
        """Of the bands that `pixels` gives."""
        bands = self.traits.bands
        with self._lock:
            raster = self._raster(key)
        names = dict(enumerate(bands.names or raster.band_names or raster.descriptions))
        return [names.get(at) or f"Band {at + 1}" for at in range(bands.count)]

    @cached_property
    def traits(self) -> ImageTraits:
        """The commonest among a few. Grey images among colour ones are read as colour."""
        found, fault = [], MaskwrightError(f"There is no image in {self.folder}.")
        for key in spread_over(list(self.sources), _SAMPLED_IMAGES):
            try:
                with self._lock:
                    raster = self._raster(key)
                    found.append(ImageTraits(_bands_of(raster), raster.whole.area**0.5, raster.geo is not None, (key,)))
            except FileError as error:
                fault = error
        if not found:
            raise fault
        kinds = [one.bands for one in found]
        bands = max(kinds, key=lambda one: (kinds.count(one), one.count))
        alike = [one for one in found if one.bands == bands]
        side = float(np.median([one.side for one in alike]))
        return ImageTraits(bands, side, alike[0].is_map, tuple(one.sampled[0] for one in alike))


def _is_slide(sources: Sources) -> bool:
    return sources.path.suffix.lower() in SLIDE_SUFFIXES


def key_of(name: str) -> str:
    return cache_key(name)[:16]


def _bands_of(raster: Raster) -> Bands:
    number, dtype = band_count(raster), value_type(raster)
    if number == 1 and dtype == "uint8" and not raster.band_names:
        number = _COLOR_BANDS
    names = raster.band_names if number > _COLOR_BANDS or raster.parts else ()
    return Bands(count=number, dtype=dtype, names=names, chosen=tuple(range(number)))
