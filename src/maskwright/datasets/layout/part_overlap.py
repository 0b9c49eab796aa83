"""Whether the several masks of an image show different things, or one thing several times."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import combinations, permutations
from pathlib import Path
from typing import Literal

import numpy as np

from maskwright.datasets.layout.content import spread_over
from maskwright.errors import FileError
from maskwright.rasters.display.previews import Preview
from maskwright.rasters.raster import open_raster
from maskwright.rasters.regions import region_of
from maskwright.rasters.volume_rasters import glimpse
from maskwright.schema.window import blocks

Relation = Literal["apart", "inside", "unclear", "repeats"]
_WORST_FIRST: tuple[Relation, ...] = ("repeats", "unclear", "inside")
_IMAGES_LOOKED_AT = 8
_FILES_LOOKED_AT = 12
_SIDE_LOOKED_AT = 2048
_IOU_OF_REPEATS = 0.5
_IOU_OF_NEIGHBOURS = 0.2
_INSIDE = 0.97
_ALMOST_INSIDE = 0.9


def hold_one_class_each(masks: Sequence[Path]) -> bool:
    return all(_region(path) is not None for path in spread_over(masks, _FILES_LOOKED_AT))


def how_parts_relate(images: Sequence[Mapping[Path, str]]) -> Relation | None:
    """Each image's masks are given with a key that recurs between images. None unless each holds one class."""
    shared: Counter[tuple[str, str]] = Counter()
    first_area: Counter[tuple[str, str]] = Counter()
    second_area: Counter[tuple[str, str]] = Counter()
    for keys in spread_over(images, _IMAGES_LOOKED_AT):
        regions = []
        for path in sorted(keys, key=keys.__getitem__)[:_FILES_LOOKED_AT]:
            region = _region(path)
            if region is None:
                return None
            regions.append((keys[path], region))
        for (first, a), (second, b) in combinations(regions, 2):
            if a.shape == b.shape:  # The scan names a mask of another size.
                shared[first, second] += int((a & b).sum())
                first_area[first, second] += int(a.sum())
                second_area[first, second] += int(b.sum())
    relations = {relation_of(shared[pair], first_area[pair], second_area[pair]) for pair in shared}
    return next((relation for relation in _WORST_FIRST if relation in relations), "apart")


def always_nested(images: Sequence[Mapping[Path, str]]) -> list[tuple[str, str]]:
    """Pairs of keys, of which the first lies almost wholly inside the second wherever an image has both."""
    nested: dict[tuple[str, str], bool] = {}
    for keys in spread_over(images, _IMAGES_LOOKED_AT):
        read = ((keys[path], _region(path)) for path in sorted(keys, key=keys.__getitem__)[:_FILES_LOOKED_AT])
        regions = [(key, region) for key, region in read if region is not None and region.any()]
        for (inner, a), (outer, b) in permutations(regions, 2):
            if a.shape == b.shape and nested.get((inner, outer), True):
                nested[inner, outer] = bool(b[a].mean() >= _ALMOST_INSIDE)
    return sorted(pair for pair, always in nested.items() if always)


def relation_of(shared: int, first: int, second: int) -> Relation:
    """Two people's outlines of one thing mostly coincide. A class inside a larger one, as a pupil in an eye, does not."""
    iou = shared / max(first + second - shared, 1)
    if iou > _IOU_OF_REPEATS:
        return "repeats"
    if shared and shared >= _INSIDE * min(first, second):
        return "inside"
    return "apart" if iou <= _IOU_OF_NEIGHBOURS else "unclear"


def _region(path: Path) -> np.ndarray | None:
    try:
        with open_raster(path) as file:
            mask = glimpse(file)
            small = Preview(mask.height, mask.width, _SIDE_LOOKED_AT)
            for window in blocks(mask.height, mask.width):
                small.add(window, region=region_of(mask, window))
            return small.layers["region"]
    except FileError:
        return None
