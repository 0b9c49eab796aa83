"""What the scan reads of a whole slide: the parts where its labels change, as finely as a fixed number of pixels allows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from maskwright.data.facts import ImageFacts, ImageStatistics, MaskFacts
from maskwright.io.images import read_image
from maskwright.io.pyramid import Pyramid, size_at
from maskwright.io.raster import Read
from maskwright.io.sample_reader import SampleReader
from maskwright.schema.sample import Slide
from maskwright.schema.window import Window, block_side
from maskwright.support.codecs import totals

MAX_EXACT_PIXELS = 1 << 25
"""A slide with no more is read whole, and its counts are exact."""
_COARSE_SIDE = 4096
_THUMBNAIL_SIDE = 512
_CELLS = 128
"""Along the side of a square, in the coarse labels. A square is read again, or else taken to hold one label."""


@dataclass(frozen=True)
class Survey:
    reader: SampleReader
    windows: list[Window]
    """Of that reader. For all but a large slide, they are the whole image."""
    downsample: int = 1
    area: int = 0
    """That they stand for, at level 0."""
    plain: Sequence[tuple[Window, int]] = ()
    """For each label that fills other squares: one of their pixels at that downsample, and their area at level 0."""

    def complete(self, mask: MaskFacts, codes: Read | None = None) -> None:
        """Turn the counts of the windows into estimates for all of level 0. An edge is a line, so it grows less."""
        if not self.area:
            return
        codes = codes or self.reader.label.codes
        scale = self.area / sum(window.area for window in self.windows)
        counts = (mask.counts * scale).astype(np.int64)
        edges = np.minimum((mask.counts - mask.interior) * self.downsample, counts)
        rows = [np.stack([mask.codes, counts, counts - edges])]
        rows += [np.array([[codes(pixel).item()], [area], [area - 1]]) for pixel, area in self.plain]
        mask.codes, mask.counts, mask.interior = totals(*np.concatenate(rows, 1))
        mask.overlaps = [(*pair, round(pixels * scale)) for *pair, pixels in mask.overlaps]
        if mask.combinations and (met := self.reader.label.combinations):
            mask.combinations = met.codes
        mask.smallest_object *= self.downsample**2


def of_whole_slide(facts: ImageFacts, slide: Pyramid) -> ImageFacts:
    """With what the windows of a survey cannot tell."""
    small = slide.overview(_THUMBNAIL_SIDE)
    seen = ImageStatistics(small, [small.whole])
    seen.add(small.whole, *read_image(small))
    stated = Slide(slide.microns, slide.downsamples)
    return replace(facts, height=slide.height, width=slide.width, thumbnail=seen.facts().thumbnail, slide=stated)


def survey_of(reader: SampleReader) -> Survey:
    slide, label = reader.image, reader.sources.label
    if not isinstance(slide, Pyramid) or slide.whole.area <= MAX_EXACT_PIXELS:
        return Survey(reader, reader.blocks())
    step = slide.halved_to(_COARSE_SIDE)
    with reader.at(step) as coarse:
        codes = coarse.label.codes(coarse.image.whole)
    is_edge: np.ndarray = np.zeros(codes.shape, np.uint8)
    is_edge[1:] |= codes[1:] != codes[:-1]
    is_edge[:, 1:] |= codes[:, 1:] != codes[:, :-1]
    for shape in (label and label.shapes) or ():  # A small one can lie between the cells' centres.
        if shape.kind == "geometry" and "bbox" in shape.data:
            left, top, right, bottom = (int(end // step) for end in shape.data["bbox"])
            if min(right - left, bottom - top) <= 1:
                is_edge[max(top, 0) : max(bottom + 1, 0), max(left, 0) : max(right + 1, 0)] = 1
    is_edge = cv2.dilate(is_edge, np.ones((3, 3), np.uint8))

    side, busy = _CELLS * step, list[Window]()
    plain: dict[int, list[Window]] = {}
    for row, column in np.ndindex(size_at(len(codes), codes.shape[1], _CELLS)):
        cells = Window(row * _CELLS, column * _CELLS, _CELLS, _CELLS).slices
        square = Window(row * side, column * side, side, side).shared_with(slide.whole)
        assert square is not None
        (busy if is_edge[cells].any() else plain.setdefault(int(codes[cells][0, 0]), [])).append(square)
    if not busy:
        busy = [squares.pop(len(squares) // 2) for squares in plain.values()]
    area, downsample = sum(square.area for square in busy), 1
    while area / downsample**2 > MAX_EXACT_PIXELS and downsample < step:
        downsample *= 2

    def shrunk(square: Window) -> Window:
        return Window(square.top // downsample, square.left // downsample, *size_at(*square[2:], downsample))

    return Survey(
        reader.at(downsample),
        [strip for square in busy for strip in shrunk(square).in_strips(block_side(slide.bands))],
        downsample,
        area,
        [(Window(*shrunk(some[0])[:2], 1, 1), sum(one.area for one in some)) for some in plain.values() if some],
    )
