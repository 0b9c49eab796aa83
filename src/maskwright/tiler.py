"""Sliding-window inference over any number of axes: overlapping tiles, blended as they come.

Validation, evaluation, prediction and the kit all use it. What the channels mean is the caller's business.
Outputs are tensors on any device or NumPy arrays, and stay what they are.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from functools import reduce
from itertools import groupby, islice, product
from typing import NamedTuple

import numpy as np

from maskwright.schema.window import spans
from maskwright.support.arrays import Array, as_float32, beside, copied, on_host
from maskwright.support.memory import release_freed_memory
from maskwright.support.threads import prefetch

Box = tuple[slice, ...]
"""A region, as an index into an array: one slice for each axis."""
Read = Callable[[Box], np.ndarray]
"""Gives the pixels [*axes, bands] of a region."""
Forward = Callable[[np.ndarray], Array]
"""Pixels [*axes, bands] to outputs [channels, *axes]. For batches, also a stack to a stack."""

Needed = Callable[[Box], bool] | None
"""Whether a tile holds a pixel that counts. None if all do."""

_CARRIED_VALUES = 1 << 24
"""The most outputs that a row of tiles leaves to the next. A wider image is done in panels."""
_READ_VALUES = 1 << 24
"""The most pixels times bands in one read, unless one tile has more."""
_MIN_COUNTED_BANDS = 4
_PIXELS_BETWEEN_RELEASES = 1 << 21


class Blended(NamedTuple):
    """A region to which no further tile will add."""

    box: Box
    pixels: np.ndarray
    sums: Array
    """Weighted sums of the tiles' outputs, [channels, *axes]. The weights scale all channels of a pixel alike."""
    weights: tuple[np.ndarray, ...]
    """For each axis. Their outer product is the sum of the weights."""

    def mean(self) -> Array:
        return self.sums / beside(self.sums, _outer(self.weights))


class Axis:
    """The tiles along one axis. A tile is the last to touch the pixels from its start to its end, the next's start."""

    def __init__(self, length: int, tile: int, overlap: int) -> None:
        starts, sizes = zip(*spans(length, tile, overlap), strict=True)
        self.length = length
        self.starts: list[int] = list(starts)
        self.ends = [*self.starts[1:], length]
        self.size: int = sizes[0]
        self.stride = self.ends[0]
        # A tile's weight falls towards its edges, where it sees the least context.
        positions = np.arange(self.size, dtype=np.float32)
        from_edge = np.minimum(positions, positions[::-1]) + 0.5
        self.taper = (from_edge / max(overlap if len(starts) > 1 else 0, 0.5)).clip(max=1) ** 2
        self.total_weight = np.zeros(length, np.float32)
        for start in self.starts:
            self.total_weight[start : start + self.size] += self.taper

    def __len__(self) -> int:
        return len(self.starts)

    def first_overlapping(self, index: int) -> int:
        """The first tile that reaches into this one, which is itself if no earlier one does."""
        first = index
        while first > 0 and self.starts[first - 1] + self.size > self.starts[index]:
            first -= 1
        return first


def tile_box(axes: Sequence[Axis], index: Sequence[int]) -> Box:
    """The region of the tile with this position along each axis."""
    return tuple(slice(axis.starts[at], axis.starts[at] + axis.size) for axis, at in zip(axes, index, strict=True))


def _outer(vectors: Iterable[np.ndarray]) -> np.ndarray:
    return reduce(lambda so_far, vector: so_far[..., None] * vector, vectors)


class _Panel(NamedTuple):
    """Some columns of tiles, which are done to their end before the next. Columns lie along the last axis."""

    columns: range
    first_new: int
    """Those before it belong to the last panel, and are computed again for what they add to this one."""


class _Tile(NamedTuple):
    position: tuple[int, ...]
    box: Box
    pixels: np.ndarray


def _panels(axes: Sequence[Axis], channels: int) -> Iterator[_Panel]:
    first, columns = axes[0], axes[-1]
    between = math.prod(axis.length for axis in axes[1:-1])
    carried_per_column = channels * (first.size - first.stride) * between * columns.stride
    tiles_over_a_pixel = math.ceil(columns.size / max(columns.stride, 1))
    # In a narrower panel, most of the work would be on the last panel's tiles.
    width = max(_CARRIED_VALUES // max(carried_per_column, 1), 2 * tiles_over_a_pixel)
    for first_new in range(0, len(columns), width):
        stop = min(first_new + width, len(columns))
        yield _Panel(range(columns.first_overlapping(first_new), stop), first_new)


def _read_tiles(read: Read, axes: Sequence[Axis], panel: _Panel, bands: int, needed: Needed) -> Iterator[_Tile]:
    """In reading order. Neighbours are read together, because a striped TIFF decodes whole lines for any window."""
    *leading, columns = axes
    together = max(1, _READ_VALUES // (math.prod(axis.size for axis in axes) * max(bands, _MIN_COUNTED_BANDS)))
    reads = []
    for row in product(*(range(len(axis)) for axis in leading)):
        are_needed = {column: not needed or needed(tile_box(axes, (*row, column))) for column in panel.columns}
        for stretch in (list(group) for is_needed, group in groupby(are_needed, are_needed.get) if is_needed):
            reads += [(row, stretch[start : start + together]) for start in range(0, len(stretch), together)]

    strips = (
        read((*tile_box(leading, row), slice(columns.starts[run[0]], columns.starts[run[-1]] + columns.size)))
        for row, run in reads
    )
    with closing(prefetch(strips) if len(reads) > 1 else strips) as stream:
        for (row, run), strip in zip(reads, stream, strict=True):
            for column in run:
                left, position = columns.starts[column] - columns.starts[run[0]], (*row, column)
                pixels = np.ascontiguousarray(strip[..., left : left + columns.size, :])
                yield _Tile(position, tile_box(axes, position), pixels)


class _PanelBlender:
    """Sums a panel's tiles as they come. Along each axis, it keeps only what reaches into the next tile."""

    def __init__(self, axes: Sequence[Axis], panel: _Panel) -> None:
        self._axes, self._first_new = axes, panel.first_new
        self._last = (*(len(axis) - 1 for axis in axes[:-1]), panel.columns[-1])
        self._carried: dict[tuple[int, ...], tuple[tuple[int, ...], Array]] = {}
        """By the position along the later axes. So a key's length tells which axis it is carried along.

        Each names the tile that it is for, which may be skipped.
        """

    def add(self, tile: _Tile, sums: Array) -> Blended | None:
        """The region that this tile finishes, unless an earlier panel has given it. `sums` is changed."""
        placed = zip(self._axes, tile.position, strict=True)
        box = tuple(slice(axis.starts[at], axis.ends[at]) for axis, at in placed)
        for number, side in reversed(list(enumerate(box))):
            key, earlier_axes = tile.position[number + 1 :], [slice(None)] * (number + 1)
            receiver, earlier = self._carried.pop(key, ((), None))
            if receiver == tile.position:
                shared = sums[*earlier_axes, : earlier.shape[number + 1]]
                shared += earlier
            own = side.stop - side.start
            sums, beyond = sums[*earlier_axes, :own], sums[*earlier_axes, own:]
            if tile.position[number] < self._last[number]:
                self._carried[key] = (*tile.position[:number], tile.position[number] + 1, *key), copied(beyond)
            if tile.position[-1] < self._first_new:
                return None
        weights = tuple(axis.total_weight[side] for axis, side in zip(self._axes, box, strict=True))
        return Blended(box, tile.pixels[tuple(map(slice, sums.shape[1:]))], sums, weights)


def _with_outputs(tiles: Iterator[_Tile], forward: Forward, batch_size: int) -> Iterator[tuple[_Tile, Array]]:
    for batch in iter(lambda: list(islice(tiles, batch_size)), []):
        pixels = [tile.pixels for tile in batch]
        yield from zip(batch, forward(np.stack(pixels)) if batch_size > 1 else map(forward, pixels), strict=True)


def blend(
    read: Read,
    forward: Forward,
    axes: Sequence[Axis],
    channels: int,
    *,
    bands: int = 1,
    batch_size: int = 1,
    needed: Needed = None,
    in_order: bool = False,
) -> Iterator[Blended]:
    """Regions that hold each pixel once, with the outputs of all tiles over it.

    Memory depends on the tile and not on the image: a very wide one is done in panels, and a tile that two panels
    share is computed for each. `in_order` does without panels, so that the regions come in reading order.
    A tile that is not `needed` is not even read. Its pixels are in no region, or their outputs mean nothing.
    """
    weight, placed_weight = _outer(axis.taper for axis in axes), None
    is_one_tile = all(len(axis) == 1 for axis in axes)
    pixels_since_release = 0
    for panel in [_Panel(range(len(axes[-1])), 0)] if in_order else _panels(axes, channels):
        blender = _PanelBlender(axes, panel)
        for tile, outputs in _with_outputs(_read_tiles(read, axes, panel, bands, needed), forward, batch_size):
            pixels_since_release += weight.size
            if pixels_since_release > _PIXELS_BETWEEN_RELEASES:
                release_freed_memory()
                pixels_since_release = 0
            sums = as_float32(outputs)
            if not is_one_tile:
                placed_weight = beside(outputs, weight) if placed_weight is None else placed_weight
                sums = sums * placed_weight
            finished = blender.add(tile, sums)
            if finished is not None:
                yield finished


def blend_together(
    images: Sequence[tuple[np.ndarray, Sequence[Axis]]],
    forward: Forward,
    channels: int,
    batch_size: Callable[[Sequence[Axis]], int],
) -> list[list[Blended]]:
    """The regions of several small images, each in reading order. Like tiles share batches, whichever image they are of."""
    alike: dict[object, list[tuple[int, Box]]] = {}
    for number, (pixels, axes) in enumerate(images):
        boxes = (tile_box(axes, position) for position in product(*(range(len(axis)) for axis in axes)))
        alike.setdefault((pixels.dtype, *(axis.size for axis in axes)), []).extend((number, box) for box in boxes)
    outputs: list[deque[Array]] = [deque() for _ in images]
    for tiles in alike.values():
        size = batch_size(images[tiles[0][0]][1])
        for batch in (tiles[start : start + size] for start in range(0, len(tiles), size)):
            stack = np.stack([images[number][0][box] for number, box in batch])
            for (number, _), output in zip(batch, forward(stack), strict=True):
                outputs[number].append(output)

    def regions(pixels: np.ndarray, axes: Sequence[Axis], ready: deque[Array]) -> list[Blended]:
        return list(blend(pixels.__getitem__, lambda _: ready.popleft(), axes, channels, in_order=True))

    return [regions(*image, ready) for image, ready in zip(images, outputs, strict=True)]


def slabs(regions: Iterable[Blended], shape: Sequence[int], channels: int) -> Iterator[np.ndarray]:
    """Regions in reading order, put together on the CPU: [channels, some of the first axis, all of the others]."""
    for along, group in groupby(regions, lambda region: region.box[0]):
        slab = np.empty((channels, along.stop - along.start, *shape[1:]), np.float32)
        for region in group:
            slab[:, :, *region.box[1:]] = on_host(region.mean())
        yield slab
