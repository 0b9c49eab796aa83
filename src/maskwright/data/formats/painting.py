"""The folder that `paint` writes, as labels: its files, its strokes as shapes, and the images that they lie on."""

import hashlib
import math
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from maskwright.data import notes
from maskwright.data.listing import is_image_file, list_files
from maskwright.errors import FileError, NewerFormat, count
from maskwright.io.images import open_image
from maskwright.io.raster import Raster
from maskwright.schema.classes import IGNORE_NAME
from maskwright.schema.painting import NO_CLASS, Fingerprint, Painting, Patch, Stroke
from maskwright.schema.sample import Label, Shape, Sources
from maskwright.schema.window import Window, window_of
from maskwright.support.codecs import histogram
from maskwright.support.console import command_line

_CHUNK = 1 << 20
_MAX_CHUNKS = 256
"""A larger file is hashed in so many places, evenly spread, so that a huge scene opens at once."""
_MAX_HASHED_VALUES = 1 << 27
_LONGEST_PIECE = 256
"""In pixels. A brush's path is drawn in pieces, so that a long one needs no large canvas."""
_PIECES_KEPT = 2048
_MIN_OUTLINES = 10
"""Fewer are taken for regions of their classes."""
_Path = tuple[tuple[int, int], ...]
_EVERYWHERE = Shape(IGNORE_NAME, "relative", [(0, 0), (1, 0), (1, 1), (0, 1)], instance=0)


class PaintFolder:
    def __init__(self, folder: Path) -> None:
        self.folder = Path(os.path.abspath(folder))
        self.painting = self.folder / "painting.json"
        self.strokes = self.folder / "strokes"
        self.fingerprints = self.folder / "fingerprints"
        self.runs = self.folder / "runs"

    def exists(self) -> bool:
        return self.painting.is_file() and self.strokes.is_dir()

    def images(self, painting: Painting) -> Path:
        found = Path(os.path.normpath(self.folder.resolve() / painting.images))
        if not found.is_dir():
            remedy = f"If they have moved, run: {command_line('paint', 'IMAGES', out=self.folder)}"
            raise FileError(self.painting, f"is a painting of the images in {found}, which is not there. {remedy}")
        return found

    def stroke_file(self, number: int) -> Path:
        return self.strokes / f"{number:06}.json"

    def fingerprint_file(self, number: int) -> Path:
        """Of the image of that stroke. It holds for that name's later strokes too, until there is another."""
        return self.fingerprints / f"{number:06}.json"


def numbered_files(folder: Path) -> dict[int, Path]:
    """In the order of their numbers."""
    return dict(sorted((int(path.stem), path) for path in folder.glob("*.json") if path.stem.isdecimal()))


def fingerprint(name: str, files: Sequence[Path], image: Raster) -> Fingerprint:
    size = sum(path.stat().st_size for path in files)
    return Fingerprint(image=name, size=size, files=_hash_of_files(files), pixels=_hash_of_pixels(image))


def _hash_of_files(files: Sequence[Path]) -> str:
    total = hashlib.sha256()
    for path in files:
        size = path.stat().st_size
        with path.open("rb") as stream:
            for start in range(0, size, max(_CHUNK, size // _MAX_CHUNKS)):
                stream.seek(start)
                total.update(stream.read(_CHUNK))
    return total.hexdigest()[:32]


def _hash_of_pixels(image: Raster) -> str | None:
    if image.whole.area * image.bands > _MAX_HASHED_VALUES:
        return None
    pixels = image.read()
    total = hashlib.sha256(str(pixels.shape).encode())
    total.update(pixels.tobytes())
    return total.hexdigest()[:32]


def is_same_image(first: Fingerprint, second: Fingerprint) -> bool:
    return first.files == second.files or (first.pixels is not None and first.pixels == second.pixels)


def is_in(files: Sequence[Path], painted: Fingerprint) -> bool:
    """Whether these files hold that image. They are decoded only if their bytes differ."""
    with suppress(OSError, FileError):
        if _hash_of_files(files) == painted.files:
            return True
        with open_image(files) as image:
            return painted.pixels is not None and _hash_of_pixels(image) == painted.pixels
    return False


class ImageFinder:
    """Finds an image that has got another name in its folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @cached_property
    def _by_size(self) -> dict[int, list[Path]]:
        found: dict[int, list[Path]] = {}
        for path in filter(is_image_file, list_files(self._folder)):
            with suppress(OSError):
                found.setdefault(path.stat().st_size, []).append(path)
        return found

    def name_of(self, painted: Fingerprint) -> str | None:
        found = (path for path in self._by_size.get(painted.size, ()) if _hash_of_files([path]) == painted.files)
        return next((path.relative_to(self._folder).as_posix() for path in found), None)


def shapes_of(stroke: Stroke, names: Mapping[int, str]) -> Iterator[Shape]:
    """`names` has that of each class number that is drawn. Each shape has its `instance`."""
    for patch in stroke.patches:
        for number, instance, box in _regions_in(patch):
            if name := names.get(NO_CLASS if patch.erases else number):
                bits = partial(_pixels_with, number, instance, box, patch)
                yield Shape(name, "patch", (box.inside(patch.window), bits), instance=instance)
    if stroke.number not in names:
        return
    shape = partial(Shape, names[stroke.number], instance=stroke.object)
    if stroke.tool == "polygon":
        yield shape("pixels", {"type": "Polygon", "coordinates": [[*stroke.points, stroke.points[0]]]})
    elif stroke.tool == "brush":
        for piece in _pieces(stroke):
            yield shape("patch", (_around(piece, stroke.width), partial(_under_brush, piece, stroke.width)))


def box_of(stroke: Stroke) -> Window:
    """It changes nothing outside of this."""
    corners = [(math.floor(x), math.floor(y)) for x, y in stroke.points]
    for top, left, height, width in (patch.window for patch in stroke.patches):
        corners += [(left, top), (left + width, top + height)]
    return _around(tuple(corners) or ((0, 0),), stroke.width)


@lru_cache(maxsize=4)
def _unpacked(patch: Patch) -> tuple[np.ndarray, np.ndarray]:
    return patch.unpacked(), patch.unpacked_objects()


def _regions_in(patch: Patch) -> Iterator[tuple[int, int, Window]]:
    """The class number, the object and the box in the patch of each part that has one of both."""
    numbers, objects = _unpacked(patch)
    of_no_object = None if patch.objects is None else (objects == 0).view(np.uint8)
    for number in np.flatnonzero(cv2.calcHist([numbers], [0], of_no_object, [256], [0, 256])).tolist():
        if number != NO_CLASS:
            yield number, 0, Window(0, 0, *numbers.shape)
    if patch.objects is not None:
        from scipy import ndimage

        codes = objects.astype(np.int64) << 8 | numbers
        found = np.union1d(histogram(codes)[0], 0)
        boxes = ndimage.find_objects(np.searchsorted(found, codes))
        for code, box in zip(found[1:].tolist(), boxes, strict=True):
            if code >> 8:
                yield code & 0xFF, code >> 8, window_of(box)


def _pixels_with(number: int, instance: int, box: Window, patch: Patch) -> np.ndarray:
    numbers, objects = _unpacked(patch)
    bits = numbers[box.slices] == number
    return bits if patch.objects is None else bits & (objects[box.slices] == instance)


def _pieces(stroke: Stroke) -> Iterator[_Path]:
    """Those that can reach the image."""
    points = np.array(stroke.points)
    travelled = np.concatenate([[0], np.hypot(*np.diff(points, axis=0).T).cumsum()])
    starts = np.arange(0, max(travelled[-1], 1), _LONGEST_PIECE)
    for axis, side in zip(points.T, stroke.size[::-1], strict=True):
        is_near = np.abs(np.interp(starts, travelled, axis) - side / 2) <= side / 2 + _LONGEST_PIECE + stroke.width + 1
        starts = starts[is_near]
    for start in starts:
        stop = start + _LONGEST_PIECE
        places = [start, *travelled[(travelled > start) & (travelled < stop)], stop]
        x, y = (np.floor(np.interp(places, travelled, axis)).astype(int).tolist() for axis in points.T)
        yield tuple(zip(x, y, strict=True))


def _around(path: _Path, width: float) -> Window:
    reach = math.ceil(width / 2)
    (left, right), (top, bottom) = ((min(axis) - reach, max(axis) + reach) for axis in zip(*path, strict=True))
    return Window(top, left, bottom - top + 1, right - left + 1)


@lru_cache(maxsize=_PIECES_KEPT)
def _under_brush(path: _Path, width: float) -> np.ndarray:
    """The pixels within half its width of a pixel that the path goes through."""
    box = _around(path, width)
    is_off_path = np.ones((box.height, box.width), np.uint8)
    cv2.polylines(is_off_path, [np.array(path, np.int32) - (box.left, box.top)], False, (0,))
    return cv2.distanceTransform(is_off_path, cv2.DIST_L2, cv2.DIST_MASK_PRECISE) <= width / 2


@dataclass
class Strokes:
    stored: dict[int, Stroke] = field(default_factory=dict)
    """By their numbers, in the order in which they were painted."""
    images: dict[int, str] = field(default_factory=dict)
    """The image that each lies on now. A stroke whose image was replaced has none."""
    fingerprints: dict[str, Fingerprint] = field(default_factory=dict)
    """The latest under each name."""
    painted_on: dict[int, Fingerprint] = field(default_factory=dict)
    """Of each stroke that has one."""
    warnings: dict[tuple[Path, str], None] = field(default_factory=dict)
    """Each once, with its file."""

    def warn(self, path: Path, text: str) -> None:
        self.warnings[path, text] = None


def read_strokes(folder: PaintFolder, images: Path) -> Strokes:
    found, finder = Strokes(), ImageFinder(images)
    stroke_files, fingerprint_files = numbered_files(folder.strokes), numbered_files(folder.fingerprints)

    @cache
    def name_now(painted: Fingerprint, band_files: tuple[str, ...]) -> str | None:
        files = [images / name for name in band_files or [painted.image]]
        if is_in(files, painted):
            return painted.image
        other = None if band_files else finder.name_of(painted)
        if other:
            found.warn(images / other, f"This image was painted on as {painted.image}. Its strokes follow it.")
        return other or (None if all(map(Path.exists, files)) else painted.image)

    for number in sorted(stroke_files | fingerprint_files):
        stroke = _load_stroke(stroke_files[number], found) if number in stroke_files else None
        if number in fingerprint_files and (painted := _load_fingerprint(fingerprint_files[number], found)):
            found.fingerprints[painted.image] = painted
        elif number in fingerprint_files and stroke:  # The one before the damaged one is of another image.
            found.fingerprints.pop(stroke.image, None)
        if stroke is None:
            continue
        found.stored[number] = stroke
        painted = found.fingerprints.get(stroke.image)
        name = name_now(painted, tuple(stroke.bands.values())) if painted else stroke.image
        if painted:
            found.painted_on[number] = painted
        if name:
            found.images[number] = name
        elif not stroke.undone:
            text = "This file was replaced after it was painted on. Its strokes are not used until the original file is back."
            found.warn(images / stroke.image, text)
    return found


def _load_fingerprint(path: Path, found: Strokes) -> Fingerprint | None:
    try:
        return Fingerprint.load(path)
    except NewerFormat:
        raise
    except FileError as error:
        found.warn(path, f"Until this file is restored, strokes are not checked against their image: it {error.cause}")
        return None


def _load_stroke(path: Path, found: Strokes) -> Stroke | None:
    try:
        stroke = Stroke.load(path)
        for patch in stroke.patches:
            _unpacked(patch)
    except NewerFormat:
        raise
    except (FileError, ValueError) as error:
        cause = f"it {error.cause}" if isinstance(error, FileError) else f"its {error}."
        found.warn(path, f"This stroke is left out: {cause} Or delete the file, and paint the stroke again.")
        return None
    return stroke


class Painted(NamedTuple):
    """A painting as labels."""

    sources: dict[Path, Sources]
    """By image."""
    has_objects: bool
    are_objects: bool
    """Whether they were meant as instances. A polygon or a click can also just be a quick way to label a region."""


def read_painting(folder: PaintFolder) -> Painted:
    painting = Painting.load(folder.painting)
    images = folder.images(painting)
    names = {NO_CLASS: IGNORE_NAME} | {one.number: one.name for one in painting.active}
    by_image: dict[str, dict[Path, Stroke]] = defaultdict(dict)
    strokes = read_strokes(folder, images)
    for number, name in strokes.images.items():
        if not strokes.stored[number].undone:
            by_image[name][folder.stroke_file(number)] = strokes.stored[number]
    for path, warning in strokes.warnings:
        notes.warn("painting", warning, path)

    without_objects = {IGNORE_NAME, names[painting.background]}
    objects: dict[tuple[str, str], set[int]] = defaultdict(set)
    sources, other_strokes, are_told_apart = {}, 0, False
    for name in sorted(by_image):
        shapes = [_EVERYWHERE]
        for stroke in by_image[name].values():
            drawn = [
                replace(one, instance=0) if one.name in without_objects else replace(one, is_crowd=not one.instance)
                for one in shapes_of(stroke, names)
            ]
            shapes += drawn
            instances = [(shape.name, shape.instance) for shape in drawn if shape.instance]
            for class_name, instance in instances:
                objects[name, class_name].add(instance)
            other_strokes += any(one.is_crowd for one in drawn) and not instances and not stroke.edit
            are_told_apart |= bool(instances) and (stroke.origin in ("file", "model") or stroke.edit == "split-object")
        if any(shape.name != IGNORE_NAME for shape in shapes):
            one = _sources(name, by_image[name], tuple(shapes), images)
            sources[one.path] = one
    if not sources:
        raise notes.stop("layout", f"Nothing is painted yet. Run: {command_line('paint', images, out=folder.folder)}")
    notes.assume(f"The labels are painted on {count(len(sources), 'image')} in {images}. The rest has no label.")
    among_others = sum(len(alike) for alike in objects.values() if len(alike) > 1)  # One alone is told from nothing.
    return Painted(sources, bool(objects), are_told_apart or among_others >= max(_MIN_OUTLINES, other_strokes))


def _sources(image: str, strokes: dict[Path, Stroke], shapes: tuple[Shape, ...], images: Path) -> Sources:
    path, *others = strokes
    first = strokes[path]
    by_model = [stroke.origin == "model" for stroke in strokes.values()]
    label = Label(path, shapes, first.size, tuple(others), is_model_made=any(by_model), is_corrected=not all(by_model))
    if not first.bands:
        return Sources((images / image,), label)
    return Sources(tuple(images / file for file in first.bands.values()), label, tuple(first.bands), images / image)
