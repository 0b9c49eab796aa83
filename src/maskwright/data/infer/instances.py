"""Whether the values in masks number instances, as a cell counter writes them, or are classes."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from maskwright.data import notes
from maskwright.data.facts import MaskFacts
from maskwright.data.infer.class_files import read_class_file
from maskwright.data.infer.class_names import only_renumbers, read_side_files
from maskwright.data.infer.classes import parse_ignore
from maskwright.data.infer.encoding import choose_reading
from maskwright.data.listing import spread_over
from maskwright.errors import count
from maskwright.io.masks import codes_as_read, connected_regions, stored_codes
from maskwright.io.opening import grid_of, open_raster
from maskwright.io.volume import VolumeRaster
from maskwright.schema.catalog import DataOptions
from maskwright.schema.classes import TRANSPARENT, Classes, Reading
from maskwright.schema.sample import Label
from maskwright.schema.spec import Numbered
from maskwright.schema.window import blocks, middle
from maskwright.support.codecs import histogram

MAX_REUSED_VALUES = 8
"""Four values keep any regions apart, and a program that takes the first free one needs a few more."""
_FRACTION_OF_ONE_OBJECT = 0.5
"""A value stands for several objects if its largest region has less of its pixels than this."""
_NEARLY_ALL = 0.9
_MIN_LATER_REGIONS = 3
_MIN_FRACTION_ALONE = 0.2
_SIMILAR_AREAS = 3
_MIN_FREE_RIM = 0.3
_WITHIN_TWO_PIXELS = np.ones((5, 5), np.uint8)
_MARGIN = 2
_REGIONS_LOOKED_AT = 200
"""Of one value in one mask."""
ValueSets = Sequence[frozenset[int]]
"""The values of each mask that has any, but for the background and the void."""
_MASKS_LOOKED_AT = 12
_VALUES_LOOKED_AT = 8
_SIDE_OF_CUBE = 160
_ONE_BLOB = 0.8
"""The fraction of a value's pixels in its largest region, and the fraction of values for which that must hold."""
_FIXED_PLACE = 0.1
"""How far, in sides of the image, the centre of a class such as an organ or a tooth moves between images."""
# Counts of values in one mask.
_FEW = 4
_SEVERAL = 8
_MANY = 16
_MORE_THAN_ANY_ATLAS = 64
_MIN_MASKS_FOR_FEW = 8


class Reuse(NamedTuple):
    is_reused: bool
    """Whether the commonest value stands for several regions in most masks."""
    only_where_touching: bool
    """Whether the other values also look as if they only told such regions apart."""


class _Region(NamedTuple):
    area: int
    neighbours: frozenset[int]
    free_rim: float
    """The fraction of the pixels around it that are background."""


def survey_reuse(masks: Sequence[np.ndarray], values: frozenset[int]) -> Reuse:
    """`masks` hold codes, and `values` are those that are neither background nor void."""
    pixels = Counter({value: sum(np.count_nonzero(mask == value) for mask in masks) for value in sorted(values)})
    order = [value for value, _ in pixels.most_common()]
    by_mask = [found for mask in masks if (found := _regions(mask, order[0], values))]
    areas = [[region.area for region in found] for found in by_mask]
    if not areas or np.median([max(of_one) / sum(of_one) for of_one in areas]) >= _FRACTION_OF_ONE_OBJECT:
        return Reuse(is_reused=False, only_where_touching=False)

    first = [region for found in by_mask for region in found]
    later, touch_earlier = [], []
    for place, value in enumerate(order[1:], 1):
        for mask in masks:
            found = _regions(mask, value, values)
            later += found
            touch_earlier += [not region.neighbours.isdisjoint(order[:place]) for region in found]
    always_touch = len(later) >= _MIN_LATER_REGIONS and np.mean(touch_earlier) >= _NEARLY_ALL
    return Reuse(is_reused=True, only_where_touching=bool(always_touch) and _are_of_one_kind(first, later))


def _are_of_one_kind(first: Sequence[_Region], later: Sequence[_Region]) -> bool:
    """A rim, a core or a part always touches another class too. But it is of another size, is enclosed, or is on all."""
    some_stand_alone = np.mean([not region.neighbours for region in first]) >= _MIN_FRACTION_ALONE
    ratio = _median(region.area for region in first) / _median(region.area for region in later)
    lie_beside = _median(region.free_rim for region in later) >= _MIN_FREE_RIM
    return bool(some_stand_alone) and 1 / _SIMILAR_AREAS <= ratio <= _SIMILAR_AREAS and lie_beside


def _median(numbers: Iterable[float]) -> float:
    return float(np.median(list(numbers)))


def _regions(mask: np.ndarray, value: int, values: frozenset[int]) -> list[_Region]:
    _, numbers, boxes, _ = cv2.connectedComponentsWithStats((mask == value).view(np.uint8))
    regions = []
    for number, (left, top, width, height, area) in enumerate(boxes[1:][:_REGIONS_LOOKED_AT].tolist(), 1):
        rows = slice(max(top - _MARGIN, 0), top + height + _MARGIN)
        columns = slice(max(left - _MARGIN, 0), left + width + _MARGIN)
        inside = numbers[rows, columns] == number
        near = cv2.dilate(inside.view(np.uint8), _WITHIN_TWO_PIXELS) > 0
        rim = mask[rows, columns][near & ~inside]
        neighbours = values.intersection(np.unique(rim).tolist()) - {value}
        free = np.count_nonzero(~np.isin(rim, list(values)))
        regions.append(_Region(area, neighbours, free / max(len(rim), 1)))
    return regions


@dataclass(frozen=True)
class Blobs:
    are_single: bool
    """Whether nearly every value is one connected region."""
    have_fixed_places: bool


def find_numbered_objects(
    masks: Sequence[MaskFacts], options: DataOptions, side_files: list[Path], expected: Classes | None
) -> Numbered | None:
    """How to read the masks if they number objects. If they only might, there is a warning."""
    if options.objects is False or not masks or any(mask.lossy for mask in masks):
        return None
    with notes.collecting():
        reading = choose_reading(masks)
    try:
        held = [frozenset(mask.codes_as(reading).tolist()) for mask in masks]
    except ValueError:  # Deciding the classes names the file and the cause.
        return None
    every = frozenset.union(*held)
    void = _void(every, masks, options, reading)
    values = [frozenset(code for code in codes - void if code > 0) for codes in held]
    if not options.objects:
        has_background = bool(every & {0, TRANSPARENT})
        if not has_background or _are_known_classes(every - void, options, side_files, expected, notes.root()):
            return None
        grid = grid_of(masks[0].path)
        if grid and grid.is_placed:  # A patient has many organs, and most are one region.
            _warn_of_counted_values(masks, values)
            return None
        if not _look_like_objects(masks, values, reading):
            _warn_of_touching_objects(masks, values, reading)
            return None
    elif len(frozenset.union(*values)) < 2:
        notes.warn("objects", "These masks have one value for all objects, so they do not tell them apart.")
        return None
    elif _survey_reuse(masks, values, reading).is_reused:
        notes.assume("Each connected region of one value is one object, and all objects are one class.")
        return Numbered(reading, tuple(sorted(void)), by_region=True)
    other_reading = "" if options.objects else " If the values are classes, pass --no-objects."
    notes.assume(f"Each value in a mask is one object, and all objects are one class.{other_reading}")
    return Numbered(reading, tuple(sorted(void)))


def as_numbered(label: Label, form: Numbered) -> Label:
    return replace(label, form=form, are_objects=True) if label.is_plain_mask else label


def _void(codes: frozenset[int], masks: Sequence[MaskFacts], options: DataOptions, reading: Reading) -> frozenset[int]:
    """Among objects, 255 is a marker only if the count has not come near it."""
    asked = parse_ignore(options.ignore, reading, {}).codes
    markers = {top for top in (255, 65535) if reading != "color" and top == max(codes) and top - 1 not in codes}
    nodata = {mask.nodata for mask in masks}
    void = {code for code in codes if TRANSPARENT < code < 0 or code in asked or code in nodata}
    if len([code for code in codes if code > 0]) > 1:
        void |= markers
    return frozenset(void - {0})


def _are_known_classes(
    codes: frozenset[int], options: DataOptions, side_files: list[Path], expected: Classes | None, root: Path
) -> bool:
    """Objects have one name at most, beside the background's."""
    if expected and len(expected) > 2 and expected.table.keys() >= {code for code in codes if code > TRANSPARENT}:
        return True
    if options.class_file:
        entries = read_class_file(options.class_file)
        return len(entries) > 2 or only_renumbers(entries)
    with notes.collecting():
        return any(len(entries) > 2 for entries in read_side_files(side_files).values())


def _look_like_objects(masks: Sequence[MaskFacts], values: ValueSets, reading: Reading) -> bool:
    sets = [codes for codes in values if codes]
    most = max(map(len, sets), default=0)
    counted_off = are_counted_off(sets)
    if most < 3 or (most < _FEW + 2 and not counted_off):
        return False
    busiest = sorted(zip(masks, values, strict=True), key=lambda pair: -len(pair[1]))[: len(sets)]
    blobs = _survey_blobs(spread_over(busiest, _MASKS_LOOKED_AT), reading)
    if not blobs.are_single:
        return False
    if are_surely_objects(sets, fixed_places=blobs.have_fixed_places):
        return True
    message = (
        f"Each of up to {count(most, 'value')} in a mask is one connected region. They are read as classes. "
        "If they number separate objects, pass --objects. If they are classes, --no-objects ends this warning."
    )
    notes.warn("objects", message, busiest[0][0].path)
    return False


def _warn_of_counted_values(masks: Sequence[MaskFacts], values: ValueSets) -> None:
    sets = [codes for codes in values if codes]
    counts = set(map(len, sets))
    if len(counts) >= _FEW and are_counted_off(sets):
        message = (
            f"These masks count from 1 up to between {min(counts)} and {max(counts)}. They are read as classes. "
            "If they number separate objects, pass --objects. If they are classes, --no-objects ends this warning."
        )
        notes.warn("objects", message, masks[0].path)


def _warn_of_touching_objects(masks: Sequence[MaskFacts], values: ValueSets, reading: Reading) -> None:
    if _survey_reuse(masks, values, reading).only_where_touching:
        message = (
            "Many regions share one value, and the other values appear only where regions touch. They are read as "
            "classes. If they only tell touching objects apart, pass --objects. "
            "If they are classes, --no-objects ends this warning."
        )
        busiest, _ = max(zip(masks, values, strict=True), key=lambda pair: len(pair[1]))
        notes.warn("objects", message, busiest.path)


def _survey_reuse(masks: Sequence[MaskFacts], values: ValueSets, reading: Reading) -> Reuse:
    every = frozenset[int]().union(*values)
    if not 2 <= len(every) <= MAX_REUSED_VALUES:
        return Reuse(is_reused=False, only_where_touching=False)
    max_values_first = sorted(zip(masks, values, strict=True), key=lambda pair: -len(pair[1]))
    chosen = max_values_first[:_MASKS_LOOKED_AT]
    middles = (_middle_codes(facts, reading) for facts, _ in chosen)
    return survey_reuse([codes[len(codes) // 2] if codes.ndim == 3 else codes for codes in middles], every)


def _middle_codes(facts: MaskFacts, reading: Reading) -> np.ndarray:
    with open_raster(facts.path) as mask:
        if isinstance(mask, VolumeRaster):
            codes = codes_as_read(stored_codes(mask), mask, reading).reshape(mask.grid.shape)
            starts = (max(0, (side - _SIDE_OF_CUBE) // 2) for side in codes.shape)
            return codes[tuple(slice(start, start + _SIDE_OF_CUBE) for start in starts)]
        window = middle(blocks(mask.height, mask.width))
        return codes_as_read(stored_codes(mask, window), mask, reading)


def are_counted_off(sets: ValueSets) -> bool:
    """1 to 3 in one mask and 1 to 7 in another. Classes come in any mixture, or all of them each time."""
    masks_with = Counter(code for codes in sets for code in codes)
    rank = {code: at for at, code in enumerate(sorted(masks_with, key=lambda code: (-masks_with[code], code)))}
    without_gaps = sum(max(rank[code] for code in codes) < len(codes) for codes in sets)
    return len(set(map(len, sets))) > 1 and without_gaps >= 0.9 * len(sets)


def are_surely_objects(sets: ValueSets, *, fixed_places: bool) -> bool:
    """For values that are each one blob. Organs, teeth and the parts of a face are too, but keep their places."""
    counts = set(map(len, sets))
    most = max(counts)
    counted_off = are_counted_off(sets) and len(counts) >= 3
    if most > _MORE_THAN_ANY_ATLAS or (counted_off and most >= _SEVERAL):
        return True
    if fixed_places:
        return False
    if counted_off and most >= _FEW and len(sets) >= _MIN_MASKS_FOR_FEW:
        return True
    never_recur = len(frozenset().union(*sets)) > 0.9 * sum(map(len, sets)) and len(sets) >= 3
    return (most >= _MANY and (len(sets) == 1 or len(counts) > 1)) or (most >= _SEVERAL and never_recur)


def _survey_blobs(masks: Sequence[tuple[MaskFacts, frozenset[int]]], reading: Reading) -> Blobs:
    single = []
    centres = defaultdict(list)
    for facts, values in masks:
        codes = _middle_codes(facts, reading)
        in_window = sorted(values.intersection(histogram(codes)[0].tolist()))
        for value in {*in_window[:_FEW], *spread_over(in_window, _VALUES_LOOKED_AT)}:
            inside = codes == value
            places = np.flatnonzero(inside)
            regions = connected_regions(inside)[0].ravel()[places]
            areas = np.bincount(regions)
            single.append(areas.max() >= _ONE_BLOB * areas.sum() and areas.max() > 1)
            largest = np.unravel_index(places[regions == areas.argmax()], codes.shape)
            centres[value].append(np.mean(largest, axis=1) / codes.shape)
        if len(single) >= _MANY and np.mean(single) < _ONE_BLOB / 2:
            break  # Streets and land cover show this in their first masks.
    spreads = [np.std(found, axis=0).max() for found in centres.values() if len(found) >= 3]
    return Blobs(
        are_single=bool(single) and bool(np.mean(single) >= _ONE_BLOB),
        have_fixed_places=bool(spreads) and bool(np.median(spreads) < _FIXED_PLACE),
    )
