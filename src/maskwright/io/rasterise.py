"""The one rasteriser for all shapes.

| Kind       | `data`                                                       | Drawn as in |
|------------|--------------------------------------------------------------|-------------|
| `coco`     | a list of flat polygons, or an RLE dict                      | pycocotools |
| `polygon`  | points (x, y) in pixels                                      | LabelMe     |
| `ellipse`  | two opposite corners                                         | LabelMe     |
| `line`     | points and a width                                           | LabelMe     |
| `bitmap`   | left, top and a boolean array                                |             |
| `patch`    | a window, and a function that gives its boolean array        |             |
| `runs`     | a `Runs`                                                     |             |
| `pixels`   | a GeoJSON geometry in pixels, wherever the image lies        | GDAL        |
| `relative` | points as fractions of width and height                      | GDAL        |
| `geometry` | a GeoJSON geometry, in the image's CRS or else in its pixels | GDAL        |
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import compress, groupby
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from maskwright.errors import FileError
from maskwright.io.combinations import Combinations, Stack
from maskwright.io.gdal import gdal, window_transform
from maskwright.io.pyramid import Computed, Level, Pyramid
from maskwright.io.raster import MAX_DECODED_BYTES, Raster, Read
from maskwright.schema.sample import Label, Shape
from maskwright.schema.window import Window, around

_BY_PILLOW = "pillow"
_BY_GDAL = ("geometry", "relative", "pixels")
_BY_WINDOW = (*_BY_GDAL, "patch")
"""These can be drawn for a window alone."""


@dataclass(frozen=True, slots=True, eq=False)
class Runs:
    """Stretches of pixels, which are counted from 0."""

    starts: np.ndarray
    lengths: np.ndarray
    down_columns: bool = True

    @property
    def area(self) -> int:
        return int(self.lengths.sum())

    @property
    def end(self) -> int:
        return int((self.starts + self.lengths).max(initial=0))

    def paint(self, canvas: np.ndarray, code: int) -> None:
        if self.end > canvas.size:
            height, width = canvas.shape
            raise ValueError(f"a run ends at pixel {self.end:,}, past the end of the {height}x{width} image")
        pixels = (canvas.T if self.down_columns else canvas).flat
        for start, length in zip(self.starts.tolist(), self.lengths.tolist(), strict=True):
            pixels[start : start + length] = code


def painter(label: Label, image: Raster, codes: Sequence[int], combinations: Combinations | None = None) -> Read:
    """`codes` has one for each shape. Gives a function from a window to its int32 codes: 0 for background, and later shapes over earlier ones.

    With `combinations` it gives their numbers, and only a shape of the background covers earlier ones.
    """
    shapes = label.shapes or ()
    coded = list(zip(shapes, codes, strict=True))
    if isinstance(image, Level) and any(shape.kind != "geometry" for shape in shapes):
        full = Pyramid([Computed(image.pyramid, painter(label, image.pyramid, codes, combinations), np.int32)])
        return lambda window: full.at(image.downsample, nearest=True).read(window)[..., 0]

    def paint(window: Window) -> np.ndarray:
        on_top = draw(coded, window, image)
        if combinations is None:
            return on_top
        stack = Stack(window.area)
        for code in sorted(set(codes) - {0}):
            stack.add(code, np.flatnonzero(draw([one for one in coded if one[1] in (code, 0)], window, image)))
        return combinations.numbers(stack, on_top)

    if all(shape.kind in _BY_WINDOW for shape in shapes):
        return _reporting(paint, label, image)
    if image.height * image.width * 4 > MAX_DECODED_BYTES:
        raise FileError(label.path, "draws on an image too large for this format. Convert the shapes to GeoJSON.")
    whole = cache(lambda: paint(image.whole))
    return _reporting(lambda window: whole()[window.slices], label, image)


def _reporting(paint: Read, label: Label, image: Raster) -> Read:
    def guarded(window: Window) -> np.ndarray:
        try:
            return paint(window)
        except (ValueError, TypeError) as error:
            raise FileError(label.path, f"cannot be drawn on {image.path.name}: {error}. Export it again.") from None

    return guarded


def draw(coded: list[tuple[Shape, int]], window: Window, image: Raster | None = None) -> np.ndarray:
    """The window must be the whole image, unless all can be drawn by window. Shapes in pixels need no `image`."""
    canvas = np.zeros((window.height, window.width), np.int32)
    for kind, alike in groupby(coded, key=_kind):
        if kind in _BY_GDAL:
            _burn(canvas, [(_geometry(shape), code) for shape, code in alike], kind, image, window)
            continue
        if kind == _BY_PILLOW:
            canvas = _with_pillow(canvas, alike)
            continue
        for shape, code in alike:
            if kind == "runs":
                shape.data.paint(canvas, code)
            elif kind == "patch":
                _paste(canvas, shape, code, window)
            else:
                _paint_coco(canvas, shape.data, code)
    return canvas


def _paste(canvas: np.ndarray, patch: Shape, code: int, window: Window) -> None:
    place, bits = patch.data
    shared = window.shared_with(place)
    if shared:
        canvas[shared.seen_from(window).slices][bits()[shared.seen_from(place).slices]] = code


def _kind(shape_and_code: tuple[Shape, int]) -> str:
    shape, _ = shape_and_code
    return _BY_PILLOW if shape.kind in ("polygon", "ellipse", "line", "bitmap") else shape.kind


def _burn(
    canvas: np.ndarray, geometries: list[tuple[Any, int]], kind: str, image: Raster | None, window: Window
) -> None:
    with gdal() as rasterio:
        from rasterio.features import bounds, rasterize

        if kind == "pixels":  # Each call copies its canvas, and a painting has one for each polygon.
            boxes = np.floor([bounds(geometry) for geometry, _ in geometries]).clip(-1, 1 << 31).astype(int).tolist()
            part = around(Window(y, x, bottom - y + 1, right - x + 1) for x, y, right, bottom in boxes).shared_with(
                window
            )
            if part is None:
                return
            canvas, window = canvas[part.seen_from(window).slices], part

        transform = rasterio.Affine.identity()
        if kind == "relative" and image:
            transform = rasterio.Affine.scale(1 / image.width, 1 / image.height)
        elif kind == "geometry" and image and image.geo and image.geo.transform:
            transform = image.geo.transform
        elif isinstance(image, Level | Pyramid):
            scale = image.downsample if isinstance(image, Level) else 1
            transform, geometries = rasterio.Affine.scale(scale), _near(geometries, window, scale)
            if not geometries:
                return
        rasterize(geometries, out=canvas, transform=window_transform(transform, window))


def _near(geometries: list[tuple[Any, int]], window: Window, scale: float) -> list[tuple[Any, int]]:
    """A slide has far more shapes than any of its windows."""
    (top, bottom), (left, right) = ((span.start * scale, span.stop * scale) for span in window.slices)
    boxes = (geometry.get("bbox", (left, top, right, bottom)) for geometry, _ in geometries)
    touch = (box[0] <= right and box[2] >= left and box[1] <= bottom and box[3] >= top for box in boxes)
    return list(compress(geometries, touch))


def _geometry(shape: Shape) -> Any:
    if shape.kind == "relative":
        return {"type": "Polygon", "coordinates": [[*shape.data, shape.data[0]]]}
    return shape.data


def _with_pillow(canvas: np.ndarray, coded: Iterable[tuple[Shape, int]]) -> np.ndarray:
    image = Image.fromarray(canvas)
    pen = ImageDraw.Draw(image)
    for shape, code in coded:
        if shape.kind == "polygon":
            pen.polygon(shape.data, fill=code)
        elif shape.kind == "ellipse":
            pen.ellipse(shape.data, fill=code)
        elif shape.kind == "line":
            pen.line(shape.data[0], fill=code, width=shape.data[1])
        else:
            left, top, bits = shape.data
            pen.bitmap((left, top), Image.fromarray(bits), fill=code)
    return np.array(image)


def _paint_coco(canvas: np.ndarray, segmentation: Any, code: int) -> None:
    """Only the columns that it reaches are touched."""
    from pycocotools import mask

    height, width = canvas.shape
    if isinstance(segmentation, list):
        segmentation = mask.merge(mask.frPyObjects(segmentation, height, width))
    lengths = run_lengths(segmentation)
    # pycocotools would hand back uninitialised memory for runs that fall short.
    if list(segmentation["size"]) != [height, width] or sum(lengths) != height * width or min(lengths) < 0:
        raise ValueError(f"an RLE mask of size {segmentation['size']} does not fill the {height}x{width} image")
    ends = np.cumsum(lengths)
    left, right = ends[0] // height, -(-ends[len(ends) // 2 * 2 - 1] // height)
    in_columns = np.diff(ends.clip(left * height, right * height), prepend=left * height)
    inside = np.repeat(np.arange(len(lengths)) % 2 == 1, in_columns).reshape(-1, height)
    canvas[:, left:right].T[inside] = code


def run_lengths(rle: Mapping[str, Any]) -> list[int]:
    """The runs of a COCO RLE, outside first and column by column.

    Its string form has signed numbers in groups of five bits, each from the fourth on relative to two before.
    """
    text = rle["counts"]
    if isinstance(text, list):
        return text
    lengths: list[int] = []
    number = shift = 0
    for byte in text.encode() if isinstance(text, str) else text:
        group = byte - 48
        number |= (group & 31) << shift
        shift += 5
        if not group & 32:
            number -= (1 << shift) if group & 16 else 0
            lengths.append(number + (lengths[-2] if len(lengths) > 2 else 0))
            number = shift = 0
    return lengths
