"""Whole slides in TIFF files: Aperio's, pyramidal OME-TIFF, and the others whose levels tifffile finds."""

import re
import threading
from contextlib import ExitStack
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tifffile import COMPRESSION, PHOTOMETRIC, TiffFile, TiffPageSeries

from maskwright.errors import FileError
from maskwright.io.pyramid import Pyramid
from maskwright.io.raster import ORIENTATION_TAG, PixelSize, Raster, check_limits, distinct_names, naming_errors
from maskwright.io.tiff import channel_names, open_tiff_file, stated_pixel_size
from maskwright.io.volume import MICRON, MICRONS_IN_A_MILLIMETRE
from maskwright.schema.window import Window
from maskwright.support.extras import import_from_extra
from maskwright.support.memory import check_upload_size

_SCANNERS = ("svs", "ndpi", "scn", "qpi", "philips", "bif")
"""As tifffile calls their dialects."""
MAX_PLAIN_PIXELS = 8192**2
"""A smaller TIFF from no scanner is an ordinary image, whatever levels it has."""
_MICRONS_IN_A_CENTIMETRE = 1e4
_MAX_MICRONS = 20
"""A plain TIFF's resolution of larger pixels is that of printing it."""
_CODESTREAM = b"\xff\x4f\xff\x51"
_CHROMA_STEP = 46
"""The byte of a JPEG 2000 codestream that says by how much its second component is subsampled."""


def library(name: str) -> Any:
    return import_from_extra(name, "slides", "Whole slides and OME-Zarr images")


def open_slide(path: Path) -> Pyramid | None:
    """None for a TIFF that is no slide."""
    with ExitStack() as stack:
        tiff = stack.enter_context(open_tiff_file(path))
        if not tiff.pages:
            raise ValueError("it has no first page")
        series = _slide_in(tiff)
        if series is None:
            return None
        if series.keyframe.compression not in (COMPRESSION.NONE, COMPRESSION.ADOBE_DEFLATE):
            library("imagecodecs")
        reading = threading.Lock()
        levels = [_StoredLevel(tiff, level, path, reading) for level in _levels(tiff, series)]
        check_upload_size(path, levels[0].whole.area, levels[0].bands)
        slide = Pyramid([level for level in levels if level.bands == levels[0].bands])
        slide.pixel_size = _pixel_size(tiff, series)
        if len(series) > 1:
            slide.descriptions = channel_names(tiff, series)
            slide.band_names = distinct_names(slide.descriptions, slide.bands)
        stack.pop_all()
    return slide


def _is_from_a_scanner(tiff: TiffFile) -> bool:
    return any(getattr(tiff, f"is_{name}") for name in _SCANNERS)


def _slide_in(tiff: TiffFile) -> TiffPageSeries | None:
    """The largest image. The others show its label, or all of the glass."""
    first, is_scanned = tiff.pages.first, _is_from_a_scanner(tiff)
    is_large = first.imagelength * first.imagewidth > MAX_PLAIN_PIXELS
    if not is_scanned and (first.is_geotiff or not (is_large or (tiff.is_ome and first.subifds))):
        return None
    series, *others = sorted(tiff.series, key=lambda one: -one.keyframe.imagelength * one.keyframe.imagewidth)
    is_flat = all(axis in "CSYX" or size == 1 for axis, size in zip(series.axes, series.shape, strict=True))
    if not is_scanned and not (series.is_pyramidal and is_flat and first.tags.valueof(ORIENTATION_TAG, 1) == 1):
        return None
    path = Path(tiff.filehandle.path)
    if not is_flat:
        raise FileError(path, "is a slide with several focal planes. Export one as an OME-TIFF, as QuPath can.")
    if any(
        one.is_pyramidal and one.keyframe.imagewidth * one.keyframe.imagelength > MAX_PLAIN_PIXELS for one in others
    ):
        raise FileError(path, "contains several scans. Export each as an OME-TIFF, as QuPath can.")
    return series


def _levels(tiff: TiffFile, series: TiffPageSeries) -> list[TiffPageSeries]:
    """Each tiled page of an Aperio slide is one. tifffile finds them only in the order that scanners write."""
    if not tiff.is_svs or not series.keyframe.is_tiled:
        return series.levels
    pages = sorted((page.aspage() for page in tiff.pages), key=lambda page: -page.imagewidth)
    aspect = series.keyframe.imagelength / series.keyframe.imagewidth
    return [
        TiffPageSeries([one])
        for one in pages
        if one.is_tiled and abs(one.imagelength - aspect * one.imagewidth) <= 1 + aspect
    ]


def _pixel_size(tiff: TiffFile, series: TiffPageSeries) -> PixelSize | None:
    page = series.keyframe
    if tiff.is_ome:
        return stated_pixel_size(tiff)
    if stated := re.search(r"\|\s*MPP\s*=\s*(\d+[.,]?\d*)", page.description):
        height = width = float(stated[1].replace(",", "."))
    elif stated := re.search(r'"DICOM_PIXEL_SPACING"[^>]*>(?:&quot;|")([\d.e-]+)', page.description):
        height = width = MICRONS_IN_A_MILLIMETRE * float(stated[1])
    elif page.resolutionunit in (2, 3) and min(page.resolution) > 0:
        width, height = (_MICRONS_IN_A_CENTIMETRE / one for one in page.get_resolution("centimeter"))
    else:
        return None
    return PixelSize(height, width, MICRON) if 0 < min(height, width) <= max(height, width) < _MAX_MICRONS else None


class _StoredLevel(Raster):
    """Only the tiles under a window are decoded. A tile that the file leaves out is glass, or else 0."""

    def __init__(self, tiff: TiffFile, series: TiffPageSeries, path: Path, reading: threading.Lock) -> None:
        self.path, self.format, self._tiff, self._reading = path, "GTiff", tiff, reading
        self._pages = [page for page in series if page is not None]
        if len(self._pages) < len(series):
            raise FileError(path, "has some of its channels in other files, or has lost them. Export it as one file.")
        self._form = page = series.keyframe
        self.height, self.width, self.dtype = page.imagelength, page.imagewidth, np.dtype(series.dtype)
        self.bands = len(self._pages) * page.samplesperpixel
        self._tile = (page.tilelength, page.tilewidth) if page.is_tiled else (page.rowsperstrip, self.width)
        check_limits(path, *self._tile, self.bands, self.dtype.itemsize)
        self.lossy = page.compression == COMPRESSION.JPEG
        self.alpha = page.photometric == PHOTOMETRIC.RGB and self.bands == 4 and page.extrasamples in ((1,), (2,))
        if page.photometric == PHOTOMETRIC.PALETTE and self.bands == 1 and page.colormap is not None:
            self.palette = (page.colormap.T >> (8 if page.colormap.max() > 255 else 0)).astype(int) @ [65536, 256, 1]
        if self.dtype == bool:
            self.dtype, self.one_bit = np.dtype(np.uint8), True
        self._blank = 255 if page.samplesperpixel == 3 and _is_from_a_scanner(tiff) else 0
        self._is_ycbcr = tiff.is_svs and page.compression == COMPRESSION.APERIO_JP2000_YCBC

    def read(self, window: Window | None = None) -> np.ndarray:
        window = window or self.whole
        whole = np.full((window.height, window.width, self.bands), self._blank, self.dtype)
        (height, width), samples = self._tile, self._form.samplesperpixel
        down, across = -(-self.height // height), -(-self.width // width)
        rows, columns = (
            range(span.start // side, (span.stop - 1) // side + 1)
            for span, side in zip(window.slices, self._tile, strict=True)
        )
        planes = range(samples if self._form.planarconfig == 2 else 1)
        with naming_errors(self.path):
            for (number, page), plane, row, column in product(enumerate(self._pages), planes, rows, columns):
                tile = self._decoded(page, (plane * down + row) * across + column)
                place = tile is not None and Window(row * height, column * width, *tile.shape[:2])
                if tile is not None and place and (shared := place.shared_with(window)):
                    band = number * samples + plane
                    target = whole[shared.seen_from(window).slices]
                    target[..., band : band + tile.shape[2]] = tile[shared.seen_from(place).slices]
        return whole * np.uint8(255) if self.one_bit else whole

    def _decoded(self, page: Any, index: int) -> np.ndarray | None:
        size = page.databytecounts[index]
        if not size:
            return None
        with self._reading:
            self._tiff.filehandle.seek(page.dataoffsets[index])
            content = self._tiff.filehandle.read(size)
        if len(content) < size:
            raise ValueError("a tile lies beyond its end")
        tables = {"jpegtables": page.jpegtables, "jpegheader": self._form.jpegheader}
        tile = self._form.decode(content, index, **tables)[0][0]  # type: ignore[index]
        # The decoder takes only subsampled colours for YCbCr. It is TIFF's compression number that says so.
        if self._is_ycbcr and content.startswith(_CODESTREAM) and content[_CHROMA_STEP] == 1:
            return np.asarray(Image.frombytes("YCbCr", tile.shape[1::-1], tile.tobytes()).convert("RGB"))
        return tile

    def close(self) -> None:
        self._tiff.close()
