"""The formats that Pillow decodes whole: PNG, JPEG, GIF, BMP, WebP and PPM."""

import importlib
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image

from maskwright.errors import FileError
from maskwright.io.raster import ORIENTATION_TAG, ArrayRaster, Raster, check_limits, upright, valid_orientation

PLUGINS = {
    b"\x89PNG": "Png",
    b"\xff\xd8\xff": "Jpeg",
    b"GIF8": "Gif",
    b"BM": "Bmp",
    b"RIFF": "WebP",
    **{b"P%d" % kind: "Ppm" for kind in range(1, 7)},
}
_PNG_BITS_AT = 24


def from_pillow(image: Image.Image, path: Path = Path("the image"), array: np.ndarray | None = None) -> Raster:
    if image.mode in ("CMYK", "YCbCr", "HSV", "LAB", "RGBX", "PA"):
        converted = image.convert("RGBA" if image.mode == "PA" else "RGB")
    else:
        converted = image
    array = np.asarray(converted) if array is None else array
    orientation = valid_orientation(image.getexif().get(ORIENTATION_TAG))
    raster = ArrayRaster(upright(array, orientation), path)
    raster.orientation, raster.format = orientation, image.format or ""
    raster.alpha = converted.mode in ("LA", "RGBA") and raster.bands in (2, 4)
    raster.transparent = () if raster.alpha else _transparent_values(converted)
    raster.lossy = image.format in ("JPEG", "MPO")
    if converted.mode == "P":
        colors = np.array(image.getpalette() or [], np.int64).reshape(-1, 3) @ [65536, 256, 1]
        raster.palette = np.pad(colors, (0, 256 - len(colors)))
    return raster


def _transparent_values(image: Image.Image) -> tuple[tuple[int, ...], ...]:
    """A PNG's tRNS chunk contains a level, a colour, or the opacity of each entry of the palette."""
    stated = image.info.get("transparency")
    if isinstance(stated, bytes):
        return tuple((index,) for index, opacity in enumerate(stated) if opacity == 0)
    if isinstance(stated, int):
        return ((255 if image.mode == "1" and stated else stated,),)
    return (stated,) if isinstance(stated, tuple) else ()


def _opened(stream: IO[bytes], plugin: str) -> Image.Image:
    """The plug-in's own class has no pixel limit, so Pillow's process-wide setting is neither met nor changed."""
    return getattr(importlib.import_module(f"PIL.{plugin}ImagePlugin"), f"{plugin}ImageFile")(stream)


def decode(path: Path, plugin: str, head: bytes) -> Raster:
    with path.open("rb") as stream:
        image = _opened(stream, plugin)
        bits = head[_PNG_BITS_AT] if plugin == "Png" else 8
        bands = len(image.getbands())
        check_limits(path, image.height, image.width, bands, bands * (2 if bits == 16 else 1))
        if getattr(image, "is_animated", False):
            raise FileError(path, "contains several frames. Save each as a file of its own.")
        image.load()
        raster = from_pillow(image, path, _deep_colors(path, bands) if bits == 16 and bands > 1 else None)
    raster.lossy |= plugin == "WebP" and head[12:16] != b"VP8L"
    if image.mode == "L" and bits < 8:  # Pillow stretches such levels to 255, but not the transparent one.
        brightest = 2**bits - 1
        raster.transparent = tuple(((level & brightest) * 255 // brightest,) for (level,) in raster.transparent)
    return raster


def _deep_colors(path: Path, bands: int) -> np.ndarray:
    """Pillow keeps only the high byte of a 16-bit PNG in colour."""
    import cv2

    array = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
    assert array is not None
    return array[..., [2, 1, 0] if bands == 3 else [2, 1, 0, 3]]
