"""The files that `predict` writes for each image. Reading, predicting and writing each have a thread."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from maskwright.errors import FileError
from maskwright.prediction.ledger import Ledger, Origin
from maskwright.prediction.model import Predictor
from maskwright.rasters.images import from_side_files
from maskwright.rasters.measuring import class_areas, write_polygons
from maskwright.rasters.previews import Preview, as_photo, tinted, write_picture
from maskwright.rasters.raster import Raster, open_raster
from maskwright.rasters.writing import mask_suffix, mask_writer, raster_writer
from maskwright.schema.classes import IGNORE
from maskwright.schema.window import Window
from maskwright.support.files import DERIVED, digest
from maskwright.support.prefetch import prefetch

_OVERLAY_SIDE = 4096
_NO_CONFIDENCE = 255
_SUFFIXES = {"confidence": None, "overlays": ".jpg", "polygons": ".geojson"}


@dataclass
class Item:
    """One input, and what became of it."""

    path: Path
    relative: Path
    mask: Path = Path()
    origin: Origin = field(default_factory=Origin)
    stale: dict[str, Path] = field(default_factory=dict)
    """The files that have to be written, by kind."""
    areas: tuple[np.ndarray, np.ndarray | None] | None = None
    error: str = ""


class _Part(NamedTuple):
    window: Window
    pixels: np.ndarray
    indices: np.ndarray
    percent: np.ndarray | None


@dataclass
class Outputs:
    predictor: Predictor
    identity: str
    """Differs whenever the same image could get another mask."""
    out: Path
    extras: tuple[str, ...]
    """The subfolders that are asked for: `confidence`, `overlays` and `polygons`."""
    areas: bool
    ledger: Ledger
    inputs: set[Path]
    overwrite: bool

    def write(self, items: Iterable[Item], advance: Callable[..., None]) -> None:
        """A file that cannot be used gets an `error`, and the rest go on."""
        with closing(prefetch(self._predicted(items), 4)) as stream:
            for item, image in stream:
                parts = _counted(iter(stream.__next__, None), image, advance)
                try:
                    if image is not None:
                        self._write(item, image, parts)
                except FileError as error:
                    item.error = str(error)
                for _ in parts:
                    pass

    def _open(self, item: Item) -> tuple[Item, Raster | None]:
        try:
            with ExitStack() as stack:
                image = stack.enter_context(open_raster(item.path))
                suffix = mask_suffix(image, self.predictor.card.classes)
                item.mask = self.out / item.relative.with_suffix(suffix)
                content = digest(item.path) + from_side_files(image) + repr(image.geo and image.geo.transform)
                item.origin = Origin(self.identity, content, os.path.abspath(item.path))
                every = {k: self.out / k / item.relative.with_suffix(own or suffix) for k, own in _SUFFIXES.items()}
                # What an earlier call wrote beside the mask must not come to contradict it.
                extras = {k: path for k, path in every.items() if k in self.extras or self.ledger.origins(path)}
                for kind, target in {"mask": item.mask, **extras}.items():
                    if target.resolve() in self.inputs:
                        raise FileError(target, "is an input, and would be replaced by its mask. Choose another --out.")
                    if self.overwrite or not self.ledger.is_current(target, item.origin):
                        item.stale[kind] = target
                stack.pop_all()
        except FileError as error:
            item.error = str(error)
            return item, None
        return item, image

    def _predicted(self, items: Iterable[Item]) -> Iterator:
        """For each item: itself with its image, then its parts or an error, and then None."""
        with closing(prefetch(map(self._open, items))) as opened:
            for item, image in opened:
                yield item, image
                if image is not None:
                    try:
                        with image:
                            yield from self._parts(item, image) if item.stale.keys() - {"polygons"} else ()
                    except FileError as error:
                        yield error
                yield None

    def _parts(self, item: Item, image: Raster) -> Iterator[_Part]:
        for part, indices in self.predictor.parts(image):
            percent = None
            if "confidence" in item.stale:
                percent = (100 * part.probabilities().amax(0)).round().byte().cpu().numpy()
                percent[indices == IGNORE] = _NO_CONFIDENCE
            yield _Part(part.window, part.pixels, indices, percent)

    def _write(self, item: Item, image: Raster, parts: Iterator[_Part | FileError]) -> None:
        card, preview = self.predictor.card, Preview(image.height, image.width, _OVERLAY_SIDE)
        for kind in item.stale.keys() - {"mask"}:
            (self.out / kind).mkdir(parents=True, exist_ok=True)
            (self.out / kind / DERIVED).touch()
        with ExitStack() as stack:
            paths = {
                kind: stack.enter_context(self.ledger.writing(target, item.origin))
                for kind, target in item.stale.items()
                if kind != "polygons"
            }
            mask = stack.enter_context(mask_writer(paths["mask"], image, card.classes)) if "mask" in paths else None
            if "confidence" in paths:
                blank = np.full((1, 1), _NO_CONFIDENCE, np.uint8)
                confidence = stack.enter_context(raster_writer(paths["confidence"], image, blank))
            for part in parts:
                if isinstance(part, FileError):
                    raise part
                if mask:
                    mask(part.window, part.indices)
                if part.percent is not None:
                    confidence(part.window, part.percent)
                if "overlays" in paths:
                    preview.add(part.window, photo=as_photo(part.pixels, card), indices=part.indices)
            if "overlays" in paths:
                write_picture(paths["overlays"], tinted(**preview.layers, colors=[c.color for c in card.classes.items]))
        if "polygons" in item.stale or self.areas:
            with open_raster(item.mask) as written:
                if "polygons" in item.stale:
                    with self.ledger.writing(item.stale["polygons"], item.origin) as path:
                        write_polygons(path, written, card.classes)
                item.areas = class_areas(written, card.classes) if self.areas else None


def _counted(parts: Iterator, image: Raster | None, advance: Callable[..., None]) -> Iterator[_Part | FileError]:
    """Move the progress bar by one in all, and within a large scene as its parts arrive."""
    done = 0.0
    for part in parts:
        if image is not None and isinstance(part, _Part):
            done += (share := part.window.area / image.whole.area)
            advance(by=share)
        yield part
    advance(by=1 - done)
