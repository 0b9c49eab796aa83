"""Whether the values in masks number instances, as a cell counter writes them, or are classes."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from pathlib import Path

import cv2
import numpy as np

from maskwright.data import notes
from maskwright.data.facts import MaskFacts
from maskwright.data.infer.class_files import read_class_file
from maskwright.data.infer.class_names import only_renumbers, read_side_files
from maskwright.data.infer.classes import parse_ignore, warn_of_absent_values
from maskwright.data.infer.encoding import choose_reading, is_clean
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

Masks = Sequence[tuple[MaskFacts, frozenset[int]]]
"""Each mask that has any values beside the background and the void, with those."""
_MAX_REUSED_VALUES = 8
"""Four values keep any regions apart, and a program that takes the first free one needs a few more."""
_MIN_FRACTION_ALONE = 0.2
_SIMILAR_AREAS = 3
_MIN_FREE_RIM = 0.3
_WITHIN_TWO_PIXELS = np.ones((5, 5), np.uint8)
_MASKS_LOOKED_AT = 12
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
_NEARLY_A_BYTE = 240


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
    values = (frozenset(code for code in codes - void if code > 0) for codes in held)
    filled = [(mask, codes) for mask, codes in zip(masks, values, strict=True) if codes]
    if not filled:
        return None
    busiest = sorted(filled, key=lambda pair: -len(pair[1]))
    # Past 255 objects, the numbers in an 8-bit mask start again. A soft edge has all levels too, but in no area.
    by_region = len(busiest[0][1]) >= _NEARLY_A_BYTE and max(every) == 255 and is_clean(busiest[0][0])
    if options.objects:
        by_region = by_region or _are_reused(busiest, reading)
        if by_region and len(busiest[0][1]) > _MAX_REUSED_VALUES and not is_clean(busiest[0][0]):
            return None  # The values are soft edges.
    elif (
        not every & {0, TRANSPARENT}
        or _are_known_classes(every - void, options, side_files, expected)
        or not _look_like_objects(filled, busiest, reading, wrap=by_region)
    ):
        return None
    warn_of_absent_values(parse_ignore(options.ignore, reading, {}), every, expected)
    what = "connected region of one value" if by_region else "value in a mask"
    other_reading = "" if options.objects else " If the values are classes, pass --no-objects."
    notes.assume(f"Each {what} is one object, and all objects are one class.{other_reading}")
    return Numbered(reading, tuple(sorted(void)), by_region)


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
    codes: frozenset[int], options: DataOptions, side_files: list[Path], expected: Classes | None
) -> bool:
    """Objects have one name at most, beside the background's."""
    if expected and len(expected) > 2 and expected.table.keys() >= {code for code in codes if code > TRANSPARENT}:
        return True
    if options.class_file:
        entries = read_class_file(options.class_file)
        return len(entries) > 2 or only_renumbers(entries)
    with notes.collecting():
        return any(len(entries) > 2 for entries in read_side_files(side_files).values())


def _look_like_objects(masks: Masks, busiest: Masks, reading: Reading, *, wrap: bool) -> bool:
    """With weaker signs, it asks."""
    sets = [codes for _, codes in masks]
    counts, counted_off = set(map(len, sets)), _are_counted_off(sets)
    grid = grid_of(masks[0][0].path)
    sign = ""
    if grid and grid.is_placed:  # A patient has many organs, and most are one region.
        if wrap or (len(counts) >= _FEW and counted_off):
            sign = f"These masks are numbered from 1, and end between {min(counts)} and {max(counts)}."
    elif wrap:
        return True
    else:
        if max(counts) >= (3 if counted_off else _FEW + 2):
            are_single, have_fixed_places = _survey_blobs(spread_over(busiest, _MASKS_LOOKED_AT), reading)
            if are_single and _are_surely_objects(sets, _have_one_size(*busiest[0], reading), have_fixed_places):
                return True
            sign = are_single * f"Each of up to {count(max(counts), 'value')} in a mask is one connected region."
        if not sign and _only_part_touching_regions(busiest, reading):
            sign = "Many regions share one value, and the other values appear only where regions touch."
    if sign:
        question = (
            "If they number separate objects, pass --objects. If they are classes, --no-objects ends this warning."
        )
        notes.warn("objects", f"{sign} They are read as classes. {question}", busiest[0][0].path)
    return False


def _have_one_size(mask: MaskFacts, values: frozenset[int], reading: Reading) -> bool:
    """As cells do, and a wall and a lamp do not."""
    small, large = np.percentile(mask.counts[np.isin(mask.codes_as(reading), list(values))], (25, 75))
    return bool(large <= _SIMILAR_AREAS * small)


def _commonest_first(masks: Masks, reading: Reading) -> list[int]:
    pixels: Counter[int] = Counter()
    for mask, _ in masks[:_MASKS_LOOKED_AT]:
        pixels.update(dict(zip(mask.codes_as(reading).tolist(), mask.counts.tolist(), strict=True)))
    return sorted(frozenset[int]().union(*(codes for _, codes in masks)), key=lambda code: (-pixels[code], code))


def _are_reused(masks: Masks, reading: Reading) -> bool:
    """Whether there is one value, or the commonest mostly has under half of its pixels in its largest region."""
    first, *others = _commonest_first(masks, reading)
    insides = (_middle_codes(mask, reading) == first for mask, _ in masks[: _MASKS_LOOKED_AT * bool(others)])
    areas = [np.bincount(connected_regions(inside)[0][inside]) for inside in insides if inside.any()]
    return not others or (bool(areas) and bool(np.median([found.max() / found.sum() for found in areas]) < 0.5))


def _only_part_touching_regions(masks: Masks, reading: Reading) -> bool:
    """A rim, a core or a part always touches another class too. But it is of another size, is enclosed, or is on all."""
    order = _commonest_first(masks, reading)
    if not 2 <= len(order) <= _MAX_REUSED_VALUES or not _are_reused(masks, reading):
        return False
    rows = []
    for mask, _ in masks[:_MASKS_LOOKED_AT]:
        codes = _middle_codes(mask, reading)
        codes = codes[len(codes) // 2] if codes.ndim == 3 else codes
        is_free = ~np.isin(codes, order)
        for place, value in enumerate(order):
            inside = codes == value
            regions = connected_regions(inside)[0][inside]
            around = np.isin(codes, order[:place] or order[1:]), is_free, ~inside
            near = [cv2.dilate(part.view(np.uint8), _WITHIN_TWO_PIXELS)[inside] for part in around]
            sums = [np.bincount(regions, weights)[1:] for weights in (None, *near)]
            rows.append(np.stack([np.full(len(sums[0]), place > 0), *sums]))
    is_later, area, touching, free_rim, rim = np.concatenate(rows, 1)
    later, first = is_later > 0, is_later == 0
    if later.sum() < 3 or not first.any() or np.mean(touching[later] > 0) < 0.9:
        return False
    are_alike = 1 / _SIMILAR_AREAS <= np.median(area[first]) / np.median(area[later]) <= _SIMILAR_AREAS
    lie_beside = np.median(free_rim[later] / rim[later].clip(1)) >= _MIN_FREE_RIM
    return bool(are_alike and lie_beside and np.mean(touching[first] == 0) >= _MIN_FRACTION_ALONE)


def _middle_codes(facts: MaskFacts, reading: Reading) -> np.ndarray:
    with open_raster(facts.path) as mask:
        if isinstance(mask, VolumeRaster):
            codes = codes_as_read(stored_codes(mask), mask, reading).reshape(mask.grid.shape)
            starts = (max(0, (side - _SIDE_OF_CUBE) // 2) for side in codes.shape)
            return codes[tuple(slice(start, start + _SIDE_OF_CUBE) for start in starts)]
        window = middle(blocks(mask.height, mask.width))
        return codes_as_read(stored_codes(mask, window), mask, reading)


def _are_counted_off(sets: Sequence[frozenset[int]]) -> bool:
    """1 to 3 in one mask and 1 to 7 in another. Classes come in any mixture, or all of them each time."""
    masks_with = Counter(code for codes in sets for code in codes)
    rank = {code: at for at, code in enumerate(sorted(masks_with, key=lambda code: (-masks_with[code], code)))}
    without_gaps = sum(max(rank[code] for code in codes) < len(codes) for codes in sets)
    return len(set(map(len, sets))) > 1 and without_gaps >= 0.9 * len(sets)


def _are_surely_objects(sets: Sequence[frozenset[int]], have_one_size: bool, have_fixed_places: bool) -> bool:
    """For values that are each one blob. Organs, teeth and the parts of a face are too, but keep their places."""
    counts, every = set(map(len, sets)), frozenset[int]().union(*sets)
    most = max(counts)
    counted_off = _are_counted_off(sets) and len(counts) >= 3
    if most > _MORE_THAN_ANY_ATLAS or (most >= _SEVERAL and (counted_off or (have_one_size and _are_tracks(sets)))):
        return True
    if have_fixed_places:
        return False
    if counted_off and most >= _FEW and len(sets) >= _SEVERAL:
        return True
    never_recur = len(every) > 0.9 * sum(map(len, sets)) and len(sets) >= 3
    vary = (len(sets) == 1 or len(counts) > 1) and (have_one_size or len(every) <= 2 * most)
    return (most >= _MANY and vary) or (most >= _SEVERAL and never_recur)


def _are_tracks(sets: Sequence[frozenset[int]]) -> bool:
    """A frame has most numbers of the one before. They count from 1, and are very many or keep rising as cells divide."""
    every = frozenset[int]().union(*sets)
    go_on = sum(2 * len(first & second) > len(first | second) for first, second in pairwise(sets)) >= len(sets) / 2
    keep_rising = len(set(accumulate(map(max, sets), max))) > _FEW
    return go_on and max(every) <= 2 * len(every) and (len(every) > _MORE_THAN_ANY_ATLAS or keep_rising)


def _survey_blobs(masks: Masks, reading: Reading) -> tuple[bool, bool]:
    """Whether nearly every value is one connected region, and whether each keeps its place."""
    single = []
    centres = defaultdict(list)
    for facts, values in masks:
        codes = _middle_codes(facts, reading)
        in_window = sorted(values.intersection(histogram(codes)[0].tolist()))
        for value in {*in_window[:_FEW], *spread_over(in_window, _SEVERAL)}:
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
    are_single = bool(single) and bool(np.mean(single) >= _ONE_BLOB)
    return are_single, bool(spreads) and bool(np.median(spreads) < _FIXED_PLACE)
