"""Writing what was predicted on one level of a slide as a pyramid with all of the slide's levels: OME-TIFF or OME-Zarr."""

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from maskwright.io.pyramid import Level, Pyramid, size_at
from maskwright.io.scratch import SparseScratch
from maskwright.schema.classes import MODEL_MADE
from maskwright.schema.window import Window

_TILE = 512
ADDED_DOWNSAMPLE = 4
"""Between the levels of a mask whose slide has only one."""
Legend = Mapping[Any, tuple[str, Sequence[int]]]
"""The name and RGBA of each value of a label image."""


class _Size(NamedTuple):
    height: int
    width: int
    downsample: float


def edges_on_slide(level: Level) -> list[np.ndarray]:
    """Where each of the level's rows, and each of its columns, starts in the written level 0, and where the last ends."""
    edges = [np.arange(side + 1) for side in level.whole[2:]]
    if level.downsample >= 1:
        return list(map(np.searchsorted, level.under_centres(), edges))
    full = level.pyramid.whole[2:]
    return [(own * level.downsample).clip(max=end).round(3) for own, end in zip(edges, full, strict=True)]


@contextmanager
def pyramid_writer(
    path: Path, level: Level, fill: np.ndarray, legend: Legend | None = None
) -> Iterator[Callable[[Window, np.ndarray], None]]:
    """Yield `write(window of the level, values)`. All else is `fill`. Only a label image has a `legend`."""
    with closing(SparseScratch(level.whole, fill)) as scratch:
        yield scratch.write
        (_write_zarr if path.suffix == ".zarr" else _write_tiff)(path, level, scratch, legend)


def _stored_sizes(slide: Pyramid) -> list[_Size]:
    return [_Size(one.height, one.width, factor) for one, factor in zip(slide.levels, slide.downsamples, strict=True)]


def _tiles(level: Level, scratch: SparseScratch, size: _Size) -> Iterator[tuple[int, int, np.ndarray | None]]:
    """The top, left and values of each whole tile, or None if nothing was written there."""
    rows, columns = level.under_centres((size.height + _TILE, size.width + _TILE), size.downsample)
    for top in range(0, size.height, _TILE):
        for left in range(0, size.width, _TILE):
            yield top, left, scratch.take(rows[top : top + _TILE], columns[left : left + _TILE])


def _write_tiff(path: Path, level: Level, scratch: SparseScratch, legend: Legend | None) -> None:
    from tifffile import TiffWriter

    slide, fill = level.pyramid, scratch.fill
    sizes = _stored_sizes(slide)
    while len(sizes) == 1 or (len(slide.levels) == 1 and max(sizes[-1][:2]) > 2 * _TILE):
        downsample = sizes[-1].downsample * ADDED_DOWNSAMPLE
        sizes.append(_Size(*size_at(slide.height, slide.width, downsample), downsample))

    @cache
    def uniform(pixel: bytes) -> bytes:
        return zlib.compress(pixel * _TILE**2)

    def encoded(values: np.ndarray | None) -> bytes:
        if values is None:
            return uniform(fill.tobytes())
        return uniform(values[0, 0].tobytes()) if (values == values[0, 0]).all() else zlib.compress(values.data, 1)

    metadata: dict[str, Any] = {"axes": "YXS"[: 2 + fill.ndim], "Name": slide.path.name}
    if legend:
        metadata["Description"] = "\n".join(f"{value}: {name}" for value, (name, _) in legend.items())
    pixel = slide.pixel_size if slide.microns else None
    if pixel:
        metadata |= {"PhysicalSizeY": pixel.height, "PhysicalSizeX": pixel.width}
        metadata |= {"PhysicalSizeYUnit": "µm", "PhysicalSizeXUnit": "µm"}
    with TiffWriter(path, bigtiff=True, ome=True) as tiff:
        for size in sizes:
            options: dict[str, Any] = {"subfiletype": 1}
            if size is sizes[0]:
                options = {"subifds": len(sizes) - 1, "metadata": metadata}
                options["software"] = None if legend is None else MODEL_MADE
            if pixel:
                per_centimetre = tuple(1e4 / side / size.downsample for side in (pixel.width, pixel.height))
                options |= {"resolution": per_centimetre, "resolutionunit": "centimeter"}
            tiff.write(
                (encoded(values) for _, _, values in _tiles(level, scratch, size)),
                shape=(size.height, size.width, *fill.shape),
                dtype=fill.dtype,
                tile=(_TILE, _TILE),
                compression="zlib",
                photometric="rgb" if fill.ndim else "minisblack",
                **options,
            )


def _write_zarr(path: Path, level: Level, scratch: SparseScratch, legend: Legend | None) -> None:
    """In the image's own version, with its axes and its coordinate transformations."""
    import zarr

    from maskwright.io.ome_zarr import multiscales_of

    slide, fill = level.pyramid, scratch.fill
    source, names = multiscales_of(slide)
    is_v3 = (slide.path / "zarr.json").is_file()
    scales: dict[str, Any] = {
        key: source[key] for key in ("version", "axes", "coordinateTransformations") if key in source
    }
    scales["name"] = slide.path.name
    scales["datasets"] = [one | {"path": str(number)} for number, one in enumerate(source["datasets"])]
    attributes: dict[str, Any] = {"multiscales": [scales]}
    if legend is not None:
        label = attributes["image-label"] = {"version": scales["version"]} if "version" in scales else {}
        if legend:
            label["colors"] = [{"label-value": value, "rgba": list(rgba)} for value, (_, rgba) in legend.items()]
            label["properties"] = [{"label-value": value, "class": name} for value, (name, _) in legend.items()]
    attributes = {"ome": {"version": "0.5"} | attributes} if is_v3 else attributes
    group = zarr.create_group(path, zarr_format=3 if is_v3 else 2, attributes=attributes)

    def along_axes(y: Any, x: Any, others: int) -> tuple[Any, ...]:
        return tuple({"y": y, "x": x}.get(name, others) for name in names)

    options: dict[str, Any] = {"chunk_key_encoding": {"name": "v2", "separator": "/"}, "compressors": {"id": "blosc"}}
    for number, size in enumerate(_stored_sizes(slide)):
        array = group.create_array(
            str(number),
            shape=along_axes(size.height, size.width, 1),
            chunks=along_axes(_TILE, _TILE, 1),
            dtype=fill.dtype,
            fill_value=fill.item(),
            **({"dimension_names": [axis["name"] for axis in source["axes"]]} if is_v3 else options),
        )
        for top, left, values in _tiles(level, scratch, size):
            if values is not None:
                values = values[: size.height - top, : size.width - left]
                place = along_axes(*Window(top, left, *values.shape).slices, 0)
                array[place] = values if names.index("y") < names.index("x") else values.T
