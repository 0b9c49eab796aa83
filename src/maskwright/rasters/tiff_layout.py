"""What the pages of a TIFF are: the picture, its channels, its thumbnails, or a stack. tifffile knows the dialects."""

import logging
import math
import re
from pathlib import Path
from typing import Literal, NamedTuple
from xml.etree import ElementTree

from tifffile import COMPRESSION, PREDICTOR, TiffFile, TiffPage, TiffPageSeries

from maskwright.errors import FileError
from maskwright.support.limits import is_upload

# It logs each tag that it cannot parse, such as a rounded nodata value. GDAL reads those.
logging.getLogger("tifffile").addHandler(logging.NullHandler())

_LEAST_UNNAMED_SLICES = 5
"""Fewer pages that do not say what they are could as well be channels."""
_UNNAMED_AXES = ("QYX", "IYX")
_SIDE_FOR_EACH_BAND = 2
"""An array of 512 x 512 x 13 is a picture with bands. One of 240 x 240 x 155 is a volume."""
_SLICE_TITLE = re.compile(r"^c:\d+|\.(tiff?|png|jpe?g|czi|nd2|lif|lsm)\b", re.IGNORECASE)
"""ImageJ labels a channel with its number or its source file unless someone names it."""


class Layout(NamedTuple):
    kind: Literal["page", "page for each band", "page for each row", "stack"]
    series: list[TiffPageSeries]
    """Those that hold the picture: one, unless each page was written by itself."""
    names: tuple[str | None, ...] = ()

    @property
    def keyframe(self) -> TiffPage:
        return self.series[0].keyframe

    @property
    def offsets(self) -> list[int]:
        """The byte at which each page begins."""
        return [page.offset for series in self.series for page in series if page is not None]


def open_tiff_file(path: Path) -> TiffFile:
    """OME's metadata can name other files, and those stay closed."""
    return TiffFile(path, _multifile=False)


def tifffile_decodes(page: TiffPage) -> bool:
    """For other compressions it needs imagecodecs, so GDAL decodes them.

    GDAL is far slower on many small pages. But it inflates no strip past its stated size, so it takes uploads.
    """
    is_quick = page.compression in (COMPRESSION.ADOBE_DEFLATE, COMPRESSION.DEFLATE) and not is_upload()
    return (is_quick or page.compression == COMPRESSION.NONE) and page.predictor == PREDICTOR.NONE


def find_layout(tiff: TiffFile, path: Path, *, pages_as_bands: bool) -> Layout:
    """Raises FileError unless the file holds one picture or one stack."""
    if _lost_pages(tiff):
        raise FileError(path, "is cut short: it points to a page beyond its end. Copy or export it again.")
    pictures = _full_pictures(tiff)
    if len(pictures) > 1:
        if pages_as_bands and not tiff.is_ome and _are_plain_planes(pictures):
            return Layout("page for each band", pictures)
        if len(pictures) >= _LEAST_UNNAMED_SLICES and not tiff.is_ome and _are_plain_planes(pictures):
            return Layout("stack", pictures)
        raise _unexplained_pages(path, sum(map(len, pictures)))
    (series,) = pictures
    # A slice that was cut from a stack often keeps the stack's description, so the pages are counted.
    is_one_page = len(series) == 1 or len(tiff.pages) == 1
    if is_one_page and not series.is_truncated and series.keyframe.imagedepth == 1:
        return Layout("page", pictures)
    return _layout_by_axes(tiff, series, path, pages_as_bands=pages_as_bands)


def _layout_by_axes(tiff: TiffFile, series: TiffPageSeries, path: Path, *, pages_as_bands: bool) -> Layout:
    """In tifffile's letters: Y and X span the picture, C and S are channels, and Q and I have no stated meaning."""
    sizes = [(axis, size) for axis, size in zip(series.axes, series.shape, strict=True) if size > 1]
    frames = dict(sizes).get("T")
    if frames:
        raise FileError(
            path,
            f"is a stack of {frames} frames in time. Save each as a file. "
            "If they are channels or slices, save them as such (in ImageJ: Image > Properties).",
        )
    if any(page is None for page in series):
        raise FileError(path, "has some of its channels in other files, or has lost them. Export it as one file.")

    axes, shape = "".join(axis for axis, _ in sizes), [size for _, size in sizes]
    if axes in ("CYX", "CYXS", "CSYX"):
        return Layout("page for each band", [series], _channel_names(tiff, series))
    if axes in _UNNAMED_AXES and pages_as_bands:
        return Layout("page for each row" if shape[2] < min(shape[:2]) else "page for each band", [series])
    if axes in ("YXC", "YXS") or (axes == "QYX" and _SIDE_FOR_EACH_BAND * shape[2] <= min(shape[:2])):
        return Layout("page for each row", [series])
    is_unnamed_stack = axes.removesuffix("S") in _UNNAMED_AXES and shape[0] >= _LEAST_UNNAMED_SLICES
    if is_unnamed_stack or axes.replace("C", "").replace("S", "") == "ZYX":
        return Layout("stack", [series])
    raise _unexplained_pages(path, series.size // series.keyframe.size)


def _lost_pages(tiff: TiffFile) -> bool:
    """Each page ends with the place of the next, and the last with 0."""
    link_at = tiff.pages.next_page_offset
    if link_at is None:
        return False
    tiff.filehandle.seek(link_at)
    link = tiff.filehandle.read(tiff.tiff.offsetsize)
    return int.from_bytes(link, "little" if tiff.byteorder == "<" else "big") >= tiff.filehandle.size


def _unexplained_pages(path: Path, pages: int) -> FileError:
    return FileError(
        path,
        f"holds {pages} pages, and does not say whether they are channels or slices. Save each as a file, or say it "
        "(in ImageJ: Image > Properties; in tifffile: metadata={'axes': 'CYX'}, or 'ZYX').",
    )


def _full_pictures(tiff: TiffFile) -> list[TiffPageSeries]:
    """Without mask bands, thumbnails and the levels of a pyramid: pages that say so, or are at most half as large."""
    pictures = [series for series in tiff.series if not series.keyframe.is_mask]
    full_side = max(map(_longer_side, pictures))

    def is_reduced(series: TiffPageSeries) -> bool:
        side = _longer_side(series)
        return side < full_side and (series.keyframe.is_reduced or side <= math.ceil(full_side / 2))

    return [series for series in pictures if not is_reduced(series)]


def _longer_side(series: TiffPageSeries) -> int:
    return max(series.keyframe.imagelength, series.keyframe.imagewidth)


def _are_plain_planes(pictures: list[TiffPageSeries]) -> bool:
    forms = {(series.shape, series.dtype) for series in pictures}
    return len(forms) == 1 and pictures[0].axes == "YX"


def _channel_names(tiff: TiffFile, series: TiffPageSeries) -> tuple[str | None, ...]:
    if series.kind == "ome":
        width = str(series.keyframe.imagewidth)
        pixels = ElementTree.fromstring(tiff.ome_metadata or "").find(f".//{{*}}Pixels[@SizeX='{width}']")
        return () if pixels is None else tuple(channel.get("Name") for channel in pixels.findall("{*}Channel"))
    labels = (tiff.imagej_metadata or {}).get("Labels", ())
    titles = [str(label).partition("\n")[0].strip() for label in labels]
    return tuple(None if _SLICE_TITLE.search(title) else title for title in titles)
