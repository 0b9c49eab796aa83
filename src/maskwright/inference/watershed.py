"""A streaming watershed that splits a mask of any size into instances.

A basin is the pixels of one class that climb to one peak of a distance map. An image or a volume is taken in strips along
its first axis, and each step looks only at a pixel's neighbours, so the instances do not depend on the strips. Without
a distance map all is level, and each connected component is one instance.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from itertools import product
from typing import NamedTuple

import numpy as np

from maskwright.io.raster import Raster
from maskwright.io.scratch import Place, Scratch, SparseScratch
from maskwright.io.volume import shape_of
from maskwright.models.targets import LEVELS
from maskwright.schema.classes import IGNORE
from maskwright.schema.model_config import PostProcessingConfig
from maskwright.schema.window import Window

_SAME_BASIN = LEVELS + 1
"""The height of a saddle between two parts of a basin that the strips have cut."""
_RANKS = 32
"""More than a voxel has neighbours."""
BASIN = np.dtype(
    [("start", np.int64), ("area", np.int64), ("peak", np.uint8), ("index", np.int16), ("confidence", float)]
)
"""`start` orders basins by their first pixels, `index` is their class, and `confidence` is summed over their pixels."""
SADDLE = np.dtype([("first", np.int32), ("second", np.int32), ("height", np.int16), ("place", np.int64)])
"""The highest place where two basins of one class touch."""
_MIN_PEAK = 0.7 * LEVELS
"""A lower basin is no instance's middle: it is the fringe of the one beside it, or a speck."""
_LARGEST_SPECK = 200
"""In pixels. A speck stays in the mask, and is not counted beside other instances."""
_STRIP_PIXELS = 1 << 21
_STRIP_VALUES = 1 << 24
"""Pixels times bands, for those who read the image along."""
_PIXEL = np.dtype([("index", np.int16), ("distance", np.uint8), ("confidence", np.uint8)])


class BasinGraph(NamedTuple):
    """The basins of a mask, and the saddles between those that touch."""

    basins: np.ndarray
    """Basin 0 stands for no basin."""
    saddles: np.ndarray


class Watershed:
    """`add` the strips of a mask in order, and then take the `graph`."""

    def __init__(self, plane_shape: tuple[int, ...]) -> None:
        """`plane_shape` is that of an image's row, or of a volume's slice."""
        padded = [side + 2 for side in plane_shape]
        strides = [math.prod(padded[axis:]) for axis in range(len(padded) + 1)]
        self._steps = np.array(list(product((-1, 0, 1), repeat=len(strides)))) @ strides
        """To each neighbour and to the pixel itself, in reading order."""
        self._plane = strides[0]
        self._passed = 0
        self._basins = [np.zeros(1, BASIN)]
        self._saddles = [np.zeros(0, SADDLE)]
        self._grown: list[tuple[np.ndarray, np.ndarray]] = []
        """Basins of earlier strips, and how many pixels of a later one climb back to each."""
        self._confidences: list[tuple[int, np.ndarray]] = []
        """For each strip: its first basin, and the sums from that one on."""
        self._count = 1
        self._last_plane = np.zeros(self._plane, np.int32)
        self._climbing_on = np.zeros((2, 0), np.int64)
        """Basins of the last strip, and the places in this one's first plane that they climb to."""

    def add(self, indices: np.ndarray, distances: np.ndarray) -> np.ndarray:
        """The basin of each pixel of the next strip.

        Both arrays hold a further plane before and after it. `indices` is IGNORE wherever there is no instance.
        """
        rim = [(0, 0)] + [(1, 1)] * (indices.ndim - 1)
        padded = np.pad(indices, rim, constant_values=IGNORE)
        indices, distances = padded.ravel(), np.pad(distances, rim).ravel()
        start, stop = self._plane, len(indices) - self._plane
        pixels = start + np.flatnonzero(indices[start:stop] != IGNORE)

        uphill = self._uphill(pixels, indices, distances)
        goes_back, goes_on = uphill < start, uphill >= stop
        peaks = _peaks(pixels, np.where(goes_back | goes_on, pixels, uphill), len(indices))
        basins = np.zeros(len(indices), np.int32)
        basins[:start] = self._last_plane
        is_new = ~goes_back[peaks]
        basins[pixels[is_new]] = self._new_basins(pixels[is_new], pixels[peaks[is_new]], indices, distances)
        basins[pixels[~is_new]] = basins[uphill[peaks[~is_new]]]
        self._grown.append(np.unique(basins[pixels[~is_new]], return_counts=True))

        climbers, places = self._climbing_on
        self._merge_basins(climbers, basins[start + places])
        self._saddles.append(self._find_saddles(pixels, basins, indices, distances))

        self._climbing_on = np.stack([basins[pixels[goes_on]], uphill[goes_on] - stop])
        self._last_plane = basins[stop - self._plane : stop].copy()
        self._passed += stop - start
        return basins.reshape(padded.shape)[(slice(1, -1),) * padded.ndim]

    def add_confidences(self, basins: np.ndarray, confidences: np.ndarray) -> None:
        """Out of LEVELS, for a strip that `add` has given these basins."""
        inside = basins > 0
        first = int(basins[inside].min(initial=self._count))
        self._confidences.append((first, np.bincount(basins[inside] - first, confidences[inside])))

    def graph(self) -> BasinGraph:
        basins = np.concatenate(self._basins)
        for grown, pixels in self._grown:
            basins["area"][grown] += pixels
        for first, sums in self._confidences:
            basins["confidence"][first : first + len(sums)] += sums
        return BasinGraph(basins, np.concatenate(self._saddles))

    def _uphill(self, pixels: np.ndarray, indices: np.ndarray, distances: np.ndarray) -> np.ndarray:
        """The highest of each pixel and its neighbours of the same class. Of equals, the first in reading order."""
        own_class = indices[pixels]
        best = np.zeros(len(pixels), np.int16)
        for rank, step in enumerate(self._steps[::-1].tolist()):
            neighbours = pixels + step
            merit = distances[neighbours] * np.int16(_RANKS) + rank
            np.maximum(best, merit * (indices[neighbours] == own_class), out=best)
        return pixels + self._steps[::-1][best % _RANKS]

    def _new_basins(
        self, pixels: np.ndarray, peaks: np.ndarray, indices: np.ndarray, distances: np.ndarray
    ) -> np.ndarray:
        peak_pixels = pixels[peaks == pixels]
        numbers = np.searchsorted(peak_pixels, peaks)
        basins = np.zeros(len(peak_pixels), BASIN)
        starts = peak_pixels.copy()
        np.minimum.at(starts, numbers, pixels)
        basins["start"] = self._passed + starts
        basins["area"] = np.bincount(numbers)
        basins["peak"], basins["index"] = distances[peak_pixels], indices[peak_pixels]
        self._basins.append(basins)
        first, self._count = self._count, self._count + len(basins)
        return first + numbers

    def _merge_basins(self, first: np.ndarray, second: np.ndarray) -> None:
        """Record that pairs of basins are one, split only by a strip's border."""
        self._saddles.append(_highest(_saddles(first, second, _SAME_BASIN, 0)))

    def _find_saddles(
        self, pixels: np.ndarray, basins: np.ndarray, indices: np.ndarray, distances: np.ndarray
    ) -> np.ndarray:
        found = []
        own_basin, own_class = basins[pixels], indices[pixels]
        for rank, step in enumerate(self._steps[self._steps < 0].tolist()):
            here = pixels[(basins[pixels + step] != own_basin) & (indices[pixels + step] == own_class)]
            heights = np.minimum(distances[here], distances[here + step])
            found.append(_saddles(basins[here], basins[here + step], heights, (self._passed + here) * _RANKS + rank))
        return _highest(np.concatenate(found))


def _joined(graphs: Sequence[BasinGraph]) -> BasinGraph:
    """Of masks that do not touch. The basins of each are numbered after those of the last, and start after them."""
    count, start = 0, 0
    for basins, saddles in graphs:
        saddles["first"] += count
        saddles["second"] += count
        basins["start"] += start
        count, start = count + len(basins), basins["start"].max() + 1
    return BasinGraph(*map(np.concatenate, zip(*graphs, strict=True)))


def find_basins(indices: np.ndarray, distances: np.ndarray, confidences: np.ndarray) -> tuple[np.ndarray, BasinGraph]:
    """The basin of each pixel of a mask that is held whole, and their graph."""
    watershed, beyond = Watershed(indices.shape[1:]), [(1, 1)] + [(0, 0)] * (indices.ndim - 1)
    basins = watershed.add(np.pad(indices, beyond, constant_values=IGNORE), np.pad(distances, beyond))
    watershed.add_confidences(basins, confidences)
    return basins, watershed.graph()


def _peaks(pixels: np.ndarray, uphill: np.ndarray, size: int) -> np.ndarray:
    """Where each climb ends, as a position in `pixels`. Each round doubles how far it has got."""
    positions = np.zeros(size, np.int32)
    positions[pixels] = np.arange(len(pixels))
    reached = positions[uphill]
    while not np.array_equal(further := reached[reached], reached):
        reached = further
    return reached


def _saddles(first: np.ndarray, second: np.ndarray, height: np.ndarray | int, place: np.ndarray | int) -> np.ndarray:
    saddles = np.zeros(len(first), SADDLE)
    saddles["first"], saddles["second"] = np.minimum(first, second), np.maximum(first, second)
    saddles["height"], saddles["place"] = height, place
    return saddles


def highest_first(saddles: np.ndarray) -> np.ndarray:
    return saddles[np.lexsort((saddles["place"], -saddles["height"]))]


def _highest(saddles: np.ndarray) -> np.ndarray:
    """One for each pair of basins."""
    saddles = highest_first(saddles)
    pairs = saddles["first"].astype(np.int64) << 32 | saddles["second"]
    return saddles[np.unique(pairs, return_index=True)[1]]


class Numbering(NamedTuple):
    numbers: np.ndarray
    """For each basin: its instance, counted from 1 in reading order, or 0 if it is none."""
    is_dropped: np.ndarray
    """For each basin: whether it becomes background."""
    instances: int


def number_instances(graph: BasinGraph, settings: PostProcessingConfig, *, by_distance: bool) -> Numbering:
    """Without `by_distance`, each connected region is one instance."""
    basins, saddles = graph
    regions = _connected_components(len(basins), saddles)
    areas = np.bincount(regions, basins["area"])[regions]
    instances = _split_at_saddles(graph, settings) if by_distance else regions
    spare_confidence = basins["confidence"] - settings.min_confidence * LEVELS * basins["area"]
    is_dropped = (areas < settings.min_size) | (np.bincount(instances, spare_confidence)[instances] < 0)
    for index in settings.largest_only:
        is_of_class = (basins["index"] == index) & (areas > 0)
        is_dropped |= is_of_class & (regions != regions[(areas * is_of_class).argmax()])
    is_kept = (areas > 0) & ~is_dropped
    if by_distance:
        has_middle = np.isin(regions, regions[basins["peak"] >= _MIN_PEAK])
        is_clear = is_kept & (has_middle | (areas > _LARGEST_SPECK))
        if is_clear.any():  # Else the specks count, so that a flagged image never has a count of 0.
            is_kept = is_clear

    starts = np.full(len(basins), np.iinfo(np.int64).max)
    np.minimum.at(starts, instances, basins["start"])
    distinct, in_reading_order = np.unique(starts[instances[is_kept]], return_inverse=True)
    numbers = np.zeros(len(basins), np.int32)
    numbers[is_kept] = in_reading_order + 1
    return Numbering(numbers, (areas > 0) & is_dropped, len(distinct))


def _connected_components(basins: int, saddles: np.ndarray) -> np.ndarray:
    """For each basin, a number that it shares with all that these saddles lead to."""
    from scipy.sparse import coo_array, csgraph

    graph = coo_array((np.ones(len(saddles), bool), (saddles["first"], saddles["second"])), shape=(basins, basins))
    return csgraph.connected_components(graph, directed=False)[1]


def _split_at_saddles(graph: BasinGraph, settings: PostProcessingConfig) -> np.ndarray:
    """Basins are merged from the highest saddle down, unless both sides stand clear above it."""
    basins, saddles = graph
    parents, peaks, areas = list(range(len(basins))), basins["peak"].tolist(), basins["area"].tolist()

    def root(basin: int) -> int:  # SciPy's DisjointSet takes several times as long.
        while parents[basin] != basin:
            parents[basin] = basin = parents[parents[basin]]
        return basin

    for first, second, height, _ in highest_first(saddles).tolist():
        one, other = root(first), root(second)
        if one == other:
            continue
        lower_peak = min(peaks[one], peaks[other])
        are_two = height < settings.merge_threshold * lower_peak and lower_peak >= _MIN_PEAK
        if not are_two or min(areas[one], areas[other]) < settings.min_size:
            parents[other] = one
            peaks[one], areas[one] = max(peaks[one], peaks[other]), areas[one] + areas[other]
    return np.array([root(basin) for basin in range(len(basins))])


class _Strip(NamedTuple):
    window: Window
    before: int
    after: int
    """How many rows its neighbouring planes have: none at an end."""


class InstanceFinder(ExitStack):
    """`add` each part of the mask, in any order. Then `find`, and read the `strips`."""

    def __init__(
        self,
        image: Raster,
        background: int,
        glass: int | None = None,
        *,
        beside: Sequence["InstanceFinder"] = (),
        layers: int = 1,
    ) -> None:
        """With the class index of a slide's `glass`, only the boxes around what is added are looked at.

        As one of several `layers`, it shares its memory and files with those that are `beside` it already.
        """
        super().__init__()
        self._image, self._background, self._depth = image, background, max(image.bands, layers)
        self._pixels: Scratch | SparseScratch
        self._basins: Scratch | SparseScratch
        if beside and isinstance(beside[-1]._pixels, Scratch) and isinstance(beside[-1]._basins, Scratch):
            self._pixels, self._basins = beside[-1]._pixels.below(image.height), beside[-1]._basins.below(image.height)
        elif glass is None:
            self._pixels, self._basins = Scratch(image.width, _PIXEL), Scratch(image.width, np.int32)
        else:
            self._pixels = SparseScratch(image.whole, np.array((glass, 0, 0), _PIXEL))
            self._basins = SparseScratch(image.whole, np.zeros((), np.int32))
        self.callback(self._pixels.close)
        self.callback(self._basins.close)
        self._strips: list[tuple[Window, int]] = []
        """Each with how many basins the earlier boxes have."""
        self._has_distances = False

    @property
    def places(self) -> Collection[Place]:
        """The cells of a slide to which something is added, now or later."""
        assert isinstance(self._pixels, SparseScratch)
        return self._pixels.places

    def add(
        self,
        window: Window,
        indices: np.ndarray,
        distances: np.ndarray | None = None,
        confidences: np.ndarray | int = 0,
    ) -> None:
        """With a distance map, instances that touch are told apart. A least confidence needs `confidences`."""
        pixels = np.zeros(indices.shape, _PIXEL)
        pixels["index"], pixels["confidence"] = indices, confidences
        if distances is not None:
            pixels["distance"], self._has_distances = distances, True
        self._pixels.write(window, pixels)

    def find(self, settings: PostProcessingConfig | None = None) -> int:
        """How many instances there are. Regions that are too small, and instances that are too unsure, become background."""
        settings = settings or PostProcessingConfig()
        boxes = [(self._image.whole, shape_of(self._image))]
        if isinstance(self._pixels, SparseScratch):
            boxes = [(box, (box.height, box.width)) for box in self._pixels.boxes() or [Window(0, 0, 1, 1)]]
        graphs, earlier = [], 0
        for box, shape in boxes:
            watershed = Watershed(shape[1:])
            for strip in self._cut(box, shape):
                basins = watershed.add(*self._with_neighbours(strip, shape))
                self._basins.write(strip.window, basins)
                self._strips.append((strip.window, earlier))
                if settings.min_confidence:
                    confidences = self._pixels.read(strip.window)["confidence"]
                    watershed.add_confidences(basins, confidences.reshape(basins.shape))
            graphs.append(watershed.graph())
            earlier += len(graphs[-1].basins)
        self._numbering = number_instances(_joined(graphs), settings, by_distance=self._has_distances)
        return self._numbering.instances

    def strips(self) -> Iterator[tuple[Window, np.ndarray, np.ndarray]]:
        """Whole rows or slices from the top of each box: their class indices, and the numbers of their instances."""
        numbers, is_dropped, _ = self._numbering
        for window, earlier in self._strips:
            indices, basins = self._pixels.read(window)["index"].copy(), self._basins.read(window)
            indices[is_dropped[earlier:][basins]] = self._background
            yield window, indices, numbers[earlier:][basins]

    def _cut(self, box: Window, shape: tuple[int, ...]) -> Iterator[_Strip]:
        rows = box.height // shape[0]
        step = max(1, min(_STRIP_PIXELS, _STRIP_VALUES // self._depth) // math.prod(shape[1:]))
        for start in range(0, shape[0], step):
            stop = min(start + step, shape[0])
            window = Window(start * rows, 0, (stop - start) * rows, box.width).inside(box)
            yield _Strip(window, rows * (start > 0), rows * (stop < shape[0]))

    def _with_neighbours(self, strip: _Strip, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """Class indices and distances as Watershed takes them."""
        window, before, after = strip
        held = window._replace(top=window.top - before, height=window.height + before + after)
        pixels = self._pixels.read(held).reshape(-1, *shape[1:])
        indices = np.where(pixels["index"] == self._background, np.int16(IGNORE), pixels["index"])
        beyond = [(int(not before), int(not after))] + [(0, 0)] * (pixels.ndim - 1)
        return np.pad(indices, beyond, constant_values=IGNORE), np.pad(pixels["distance"], beyond)
