"""Generated Aperio slides with QuPath's GeoJSON, for tests and benchmarks.

A slide is a grid of squares, each of glass, stroma or tumour. Tiles that look alike are encoded once, so any size is quick.
"""

import json
from functools import cache
from pathlib import Path

import imagecodecs
import numpy as np
import shapely
import tifffile

GLASS, STROMA, TUMOUR = range(3)
COLORS = np.array([(243, 243, 243), (228, 160, 195), (125, 70, 160)])
TILE = 256


def layout(side: int, square: int, tissue: float, seed: int = 0) -> np.ndarray:
    """What each square is. The tissue is one square piece off the middle, with patches of tumour."""
    count = -(-side // square)
    width = round(count * tissue**0.5)
    kinds = np.full((count, count), GLASS, np.uint8)
    top, left = (count - width) // 3, (count - width) // 2
    kinds[top : top + width, left : left + width] = STROMA + (np.random.default_rng(seed).random((width, width)) < 0.3)
    return kinds


def write_slide(
    path: Path, side: int, *, square: int = 1024, tissue: float = 0.1, microns: float | None = 0.25, seed: int = 0
) -> np.ndarray:
    """Writes the slide, with levels of 4, 16 and so on, and its labels beside it. Gives the `layout`."""
    kinds = layout(side, square, tissue, seed)
    noise = np.random.default_rng(seed).normal(0, 6, (TILE // 4, TILE // 4, 1)).repeat(4, 0).repeat(4, 1)

    @cache
    def encoded(squares: bytes, rows: tuple[int, ...], columns: tuple[int, ...]) -> bytes:
        shown = np.frombuffer(squares, np.uint8).reshape(len(rows), -1).repeat(rows, 0).repeat(columns, 1)
        pixels = (COLORS[shown] + noise * (shown != GLASS)[..., None]).clip(0, 255).astype(np.uint8)
        return imagecodecs.jpeg8_encode(pixels, level=80, colorspace="rgb", outcolorspace="ycbcr", subsampling=(2, 2))

    def tiles(size: int, downsample: int):
        places = ((np.arange(-(-size // TILE) * TILE) + 0.5) * downsample // square).clip(max=len(kinds) - 1)
        spans = [np.unique(one, return_counts=True) for one in places.astype(int).reshape(-1, TILE)]
        spans = [(numbers, tuple(counts.tolist())) for numbers, counts in spans]
        for rows, heights in spans:
            for columns, widths in spans:
                yield encoded(kinds[rows][:, columns].tobytes(), heights, widths)

    description = f"Aperio Image Library v12.0.0\n{side}x{side} ({TILE}x{TILE}) JPEG/RGB Q=80|AppMag = 40"
    description += f"|MPP = {microns}" if microns else ""
    options = {"photometric": "rgb", "metadata": None, "description": description}
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        for downsample in (4**level for level in range(8) if level < 2 or side // 4**level >= 1024):
            size = side // downsample
            shape = {"shape": (size, size, 3), "dtype": "uint8", "tile": (TILE, TILE)}
            tiff.write(tiles(size, downsample), compression="jpeg", subsampling=(2, 2), **shape, **options)
            if downsample == 1:
                tiff.write(COLORS[kinds].astype(np.uint8), **options)  # The thumbnail
    write_annotations(path.with_suffix(".geojson"), kinds, square)
    return kinds


def annotation(geometry: shapely.Geometry, name: str | None, kind: str = "annotation") -> dict:
    """As QuPath 0.4 and later export it."""
    properties = {"objectType": kind} | ({"classification": {"name": name, "color": [200, 0, 0]}} if name else {})
    return {"type": "Feature", "geometry": shapely.geometry.mapping(geometry), "properties": properties}


def write_annotations(path: Path, kinds: np.ndarray, square: int) -> None:
    """The tumour, and a region around all of the tissue."""

    def outline(is_inside: np.ndarray) -> shapely.Geometry:
        rows, columns = np.array(np.nonzero(is_inside)) * square
        return shapely.union_all(shapely.box(columns, rows, columns + square, rows + square))

    features = [annotation(outline(kinds != GLASS).envelope, "Region*")]
    features += [annotation(part, "Tumor") for part in shapely.get_parts(outline(kinds == TUMOUR))]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
