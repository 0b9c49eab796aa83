"""Warnings about data that can be trained on: class balance, leaks between splits, and implausible labels."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations
from pathlib import Path

import cv2
import numpy as np

from maskwright.data import notes
from maskwright.data.facts import SampleFacts
from maskwright.data.listing import spread_over
from maskwright.data.survey import MAX_EXACT_PIXELS
from maskwright.errors import count, some
from maskwright.io.codes import channels
from maskwright.io.sample_reader import SampleReader
from maskwright.io.sides import no_larger_than
from maskwright.schema.catalog import Catalog
from maskwright.schema.classes import IGNORE, LOWEST_SPREAD_LEVEL, Class, Classes, code_of
from maskwright.schema.sample import GAP, Sample, class_pixels
from maskwright.schema.score_text import of_absent
from maskwright.schema.window import middle

_RARE_FRACTION = 1e-4
_RARE_FRACTION_OF_VOXELS = 1e-6
_NAMES_OF_VOID = ("void", "unlabeled", "unlabelled", "unknown", "undefined", "ignore")
_MAX_LEAKS_LISTED = 100
_SAMPLES_LOOKED_AT = 8
_MAX_OF_THE_STROKES = 0.7
_HOLLOW = 0.6
"""The fraction of an outline's area that its largest hole has. A thick ring and a network have less."""
_WITHOUT_BRANCHES = 0.7
"""The length around that hole, as a fraction of the length around the outline. A vessel with a loop has less."""
_NEARLY_EVERYTHING = 0.9
_MAX_OF_A_SCENE = 0.7
_SIDE_OF_SLIDES = 2048
_FEW_SCENES = 3
_COLORS_COMPARED = 256
_NEIGHBOURHOOD = 0.1
"""The fraction of the unpainted pixels that count as of one colour."""
_STROKE_WIDTH = 12
_STROKE_FRACTION_OF_SIDE = 0.02
_NEAR_LEVELS = 4
_MAX_CLASSES_COMPARED = 32
_MIN_FILES_TO_BE_ALONE = 5
_MIN_STEPS_OF_AN_EDGE = 2
_EDGE_FRACTION_OF_WIDTH = 1 / 3


def audit(catalog: Catalog, scanned: Sequence[SampleFacts]) -> None:
    samples, classes = catalog.samples, catalog.classes
    _images(scanned, samples[0].unit)
    pixels = class_pixels(samples)
    names = np.array(classes.names)
    if catalog.options.anomaly:
        _copies(samples)
        return
    if classes.overlap and not pixels[:-1].any():
        notes.error("classes", "The labels have no class left. Check --ignore and --masks.")
    elif not classes.overlap and np.count_nonzero(pixels) < 2:
        left = some(names[pixels > 0]) or "none"
        notes.error("classes", f"Training needs two classes, and the labels have {left}. Check --ignore and --masks.")
    else:
        _balance(catalog, pixels[: len(names)], names)
        _classes_by_split(catalog, names)
        _sparseness(catalog)
    _empty_labels(samples, classes)
    _copies(samples)
    _near_copies(samples)
    _relatives(samples, is_own_split=catalog.own_validation or "test" in catalog.splits)


def _images(scanned: Sequence[SampleFacts], unit: str) -> None:
    turned = [facts.image for facts in scanned if facts.raster.turned]
    if turned:
        message = (
            f"{count(len(turned), 'image')} with an EXIF orientation will be rotated upright, as viewers show them."
        )
        notes.warn("orientation", f"{message} Their labels must have been drawn that way.", *turned)
    if any(facts.raster.alpha for facts in scanned):
        notes.assume("The images' alpha band is not trained on. Wholly transparent pixels count as missing.")
    missing = sum(facts.raster.missing for facts in scanned)
    if missing:
        notes.assume(f"{count(missing, f'image {unit}')} with no data will be left out of statistics, loss and scores.")


def _balance(catalog: Catalog, pixels: np.ndarray, names: np.ndarray) -> None:
    present, unit = pixels > 0, catalog.samples[0].unit
    rare_fraction = _RARE_FRACTION_OF_VOXELS if catalog.has_volumes else _RARE_FRACTION
    if not present.all():
        notes.warn("absent-class", f"No {unit} has these listed classes: {some(names[~present], 8)}.")
    rare = np.flatnonzero(present & (pixels < rare_fraction * catalog.labelled_pixels))
    if len(rare):
        shown = some((f"{names[index]} ({count(int(pixels[index]), unit)})" for index in rare), 8)
        notes.warn(
            "rare-class",
            f"Under {100 * rare_fraction:g}% of the {unit}s are {shown}. If that is a mistake, use --ignore.",
        )
    voids = [name for name in names[present] if name.lower() in _NAMES_OF_VOID]
    if voids:
        notes.warn("void-class", f"{some(voids)} is trained and scored as a class. If it means no label, use --ignore.")


def _classes_by_split(catalog: Catalog, names: np.ndarray) -> None:
    present = class_pixels(catalog.samples)[: len(names)] > 0
    for split in ("train", "val", "test"):
        part = catalog.split(split)
        if part and (absent := present & (class_pixels(part)[: len(names)] == 0)).any():
            message = f"The train split lacks {some(names[absent], 8)}, which cannot be learned."
            notes.warn("class-missing-from-split", message if split == "train" else of_absent(names[absent], split))


def _sparseness(catalog: Catalog) -> None:
    labelled = catalog.labelled_pixels / sum(sample.window.area for sample in catalog.samples)
    if catalog.has_slides:
        estimated = any(sample.window.area > MAX_EXACT_PIXELS for sample in catalog.samples)
        remark = " Counts of large slides are estimates, in pixels of level 0." * estimated
        notes.assume(f"{labelled:.1%} of the slides' pixels have a label.{remark}")
    elif labelled < 0.5:
        notes.assume(
            f"Labels are sparse: training and scores use the {labelled:.1%} of {catalog.samples[0].unit}s that have one."
        )


def _empty_labels(samples: Sequence[Sample], classes: Classes) -> None:
    foreground = classes.foreground
    empty = [path for s in samples if not s.pixels[foreground].any() for path in s.sources.label_files[:1]]
    if empty:
        message = f"{count(len(empty), samples[0].noun)} with nothing but background or no label."
        notes.warn("empty-mask", f"{message} Check that they were labelled.", *dict.fromkeys(empty))


def _copies(samples: Sequence[Sample]) -> None:
    groups = defaultdict(list)
    for sample in samples:
        groups[sample.membership.original].append(sample)
    leaks = [group for group in groups.values() if _leaks(group)]
    for group in leaks[:_MAX_LEAKS_LISTED]:
        splits = " and ".join(sorted(_splits(group)))
        message = f"Duplicates or near-duplicates are in {splits}, which inflates scores. Move them to one split."
        notes.warn("duplicate-across-splits", message, *(sample.image for sample in group))
    more = leaks[_MAX_LEAKS_LISTED:]
    if more:
        message = f"The same goes for {count(len(more), 'more group')} of near-duplicates."
        notes.warn("duplicate-across-splits", message, *(sample.image for group in more for sample in group))
    harmless = [group for group in groups.values() if len(group) > 1 and len(_splits(group)) == 1]
    if harmless:
        message = f"{count(len(harmless), 'group')} of duplicates or near-duplicates, each inside one split."
        notes.warn("duplicate", message, *(sample.image for group in harmless for sample in group))


def _relatives(samples: Sequence[Sample], *, is_own_split: bool) -> None:
    groups = defaultdict(list)
    for sample in samples:
        if sample.membership.original == sample.name:
            groups[sample.group].append(sample)
    leaks = [group for group in groups.values() if _leaks(group)]
    if leaks:
        one_of_each = [{sample.split: sample.image for sample in group if sample.split != GAP} for group in leaks]
        kind = "Scans of one patient" if samples[0].scan else "Related slices, frames or tiles"
        message = f"{kind} are in two splits, in {count(len(leaks), 'group')}. That inflates scores."
        if is_own_split:
            message += " Move each group to one split."
        else:
            message += " No whole group could be held out. For a score that generalises, label an unrelated one."
        notes.warn("duplicate-across-splits", message, *(image for images in one_of_each for image in images.values()))


def _near_copies(samples: Sequence[Sample]) -> None:
    by_name = {sample.name: sample for sample in samples}
    pairs = ((one, by_name[name]) for one in samples for name in sorted(one.membership.near_copies) if name > one.name)
    if leaks := list(filter(_leaks, pairs)):
        message = f"Near-duplicates are in two splits, in {count(len(leaks), 'pair')}. That inflates scores."
        remedy = "Put each pair in one group, with --group or a spec."
        notes.warn(
            "duplicate-across-splits", f"{message} {remedy}", *dict.fromkeys(one.image for two in leaks for one in two)
        )


def _leaks(group: Sequence[Sample]) -> bool:
    return len(_splits(group) - {"unlisted", GAP}) > 1


def _splits(samples: Sequence[Sample]) -> set[str]:
    return {sample.split for sample in samples}


def are_closed_outlines(catalog: Catalog, background: int) -> bool:
    """Of all the classes but the one with this index."""
    painted = [sample for sample in catalog.samples if sample.pixels.sum() > sample.pixels[background]]
    fractions = []
    for sample in spread_over(painted, _SAMPLES_LOOKED_AT):
        with SampleReader.of(no_larger_than(sample, _SIDE_OF_SLIDES), catalog.classes, catalog.bands) as reader:
            window = middle(reader.blocks())
            labels = reader.labels(window)
        fractions.append(_fraction_in_outlines((labels != background) & (labels != IGNORE)))
    return bool(fractions) and bool(np.median(fractions) >= _MAX_OF_THE_STROKES)


def _fraction_in_outlines(strokes: np.ndarray) -> float:
    """By length."""
    contours, tree = cv2.findContours(strokes.view(np.uint8), cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    if not contours:
        return 0
    parents = tree[0, :, 3].tolist()
    areas = [cv2.contourArea(contour) for contour in contours]
    lengths = [cv2.arcLength(contour, closed=True) for contour in contours]
    outlines = {
        outer
        for hole, outer in enumerate(parents)
        if outer >= 0 and areas[hole] >= _HOLLOW * areas[outer] and lengths[hole] >= _WITHOUT_BRANCHES * lengths[outer]
    }
    total = sum(length for length, outer in zip(lengths, parents, strict=True) if outer < 0)
    return sum(lengths[outer] for outer in outlines) / max(total, 1)


def warn_of_implausible_labels(catalog: Catalog, *, for_training: bool) -> None:
    pixels = np.array([sample.pixels for sample in catalog.samples])
    warn_of_model_made(_labels_with(catalog.samples, np.array([sample.is_model_made for sample in catalog.samples])))
    if catalog.classes.overlap:  # The others are slips in masks of one class for each pixel.
        if for_training:
            _classes_of_one_file(catalog, pixels[:, :-1])
        return
    if not catalog.has_volumes:  # Small organs in much background are the rule there.
        _unfilled_outlines(catalog, pixels.sum(0))
        _unpainted_as_a_class(catalog, pixels.sum(0))
    _unlikely_background(catalog, pixels.sum(0))
    if for_training:
        _near_values(catalog, pixels)
        _soft_edges_as_classes(catalog)
        _classes_of_one_file(catalog, pixels)


def warn_of_model_made(files: Sequence[Path]) -> None:
    if files:
        notes.warn(
            "predictions", "These labels are model-made, so scores on them measure agreement with a model.", *files
        )


def _unfilled_outlines(catalog: Catalog, pixels: np.ndarray) -> None:
    largest, others = _largest_and_others(pixels)
    if not others or pixels[largest] < _MAX_OF_A_SCENE * pixels.sum():
        return
    if _are_thin(catalog, others, _STROKE_WIDTH) and are_closed_outlines(catalog, largest):
        message = (
            "The labels are thin closed outlines, and what they enclose is read as background. If the objects are "
            "meant, and not their edges, fill the outlines first, as scipy.ndimage.binary_fill_holes does."
        )
        painted = np.array([sample.pixels[others].sum() for sample in catalog.samples])
        notes.warn("outlines", message, *_labels_with(catalog.samples, painted))


def _unpainted_as_a_class(catalog: Catalog, pixels: np.ndarray) -> None:
    """Strokes, or a few sample polygons on a scene, leave the rest unlabelled. That is no background."""
    classes = catalog.classes
    largest, others = _largest_and_others(pixels)
    if largest != classes.background or len(others) < 2:
        return
    fraction = pixels[largest] / pixels.sum()
    are_strokes = fraction >= _NEARLY_EVERYTHING and _are_thin(catalog, others, _STROKE_WIDTH / 2)
    are_samples = fraction >= _MAX_OF_A_SCENE and len(catalog.samples) <= _FEW_SCENES
    is_painted_too = fraction >= _NEARLY_EVERYTHING and _paints_the_background(catalog, others)
    if is_painted_too or ((are_strokes or are_samples) and _looks_like_the_others(catalog, largest, others)):
        item = classes.items[largest]
        flag = item.name if classes.drawn else _as_flag_value(item)
        message = (
            f"{_called(item)} has {fraction:.1%} of the pixels, beside {'thin strokes' if are_strokes else 'a few patches'} "
            f"of the other classes. If it only means that nothing was painted there, pass --ignore {flag}."
        )
        notes.warn("sparse-labels", message)


def _looks_like_the_others(catalog: Catalog, rest: int, others: Sequence[int]) -> bool:
    """What nobody painted is more of the painted classes. A real background, as soil is, has colours of its own."""
    rng = np.random.default_rng(0)
    found = defaultdict(list)
    for sample in spread_over(catalog.samples, _SAMPLES_LOOKED_AT):
        with SampleReader.of(no_larger_than(sample, _SIDE_OF_SLIDES), catalog.classes, catalog.bands) as reader:
            for window in spread_over(reader.blocks(), _SAMPLES_LOOKED_AT):
                pixels, labels = reader.read(window)
                for index in (rest, *others):
                    if len(places := np.flatnonzero(labels == index)):
                        found[index].append(
                            pixels[np.unravel_index(rng.choice(places, _COLORS_COMPARED), labels.shape)]
                        )
    colors = {index: rng.choice(np.concatenate(parts), _COLORS_COMPARED) for index, parts in found.items()}
    if rest not in colors or len(colors) == 1:
        return True
    scale = np.concatenate([*colors.values()]).std(0) + 1e-9
    distances = {i: np.abs(colors[rest][:, None] / scale - c / scale).max(2) for i, c in colors.items()}
    radius = np.quantile(distances[rest], _NEIGHBOURHOOD, axis=1, keepdims=True)
    density = {index: (apart <= radius).mean(1) for index, apart in distances.items()}
    own = density.pop(rest)
    return bool(np.mean(np.max([*density.values()], axis=0) >= own / 2) >= 0.5)


def _largest_and_others(pixels: np.ndarray) -> tuple[int, list[int]]:
    """Indices of the classes that have pixels."""
    largest = int(pixels.argmax())
    return largest, [index for index in np.flatnonzero(pixels).tolist() if index != largest]


def _are_thin(catalog: Catalog, indices: Sequence[int], width: float) -> bool:
    """No wider than this, or than a stroke on images of their size."""
    side = float(np.median([sample.window.area for sample in catalog.samples])) ** 0.5
    widest = max(catalog.thickness[index] or 0 for index in indices)
    return bool(widest <= max(width, _STROKE_FRACTION_OF_SIDE * side))


def _paints_the_background(catalog: Catalog, others: Sequence[int]) -> bool:
    """A painted class that is itself called the background shows that the unpainted rest is something else."""
    return any("background" in catalog.classes.names[index].casefold() for index in others)


def _near_values(catalog: Catalog, pixels: np.ndarray) -> None:
    """127 and 128 are one grey, rounded in two ways. 127 and 128 among the numbers 0 to 150 are two classes."""
    classes = catalog.classes
    if len(classes) > _MAX_CLASSES_COMPARED:
        return
    points = channels(np.array([code_of(item.value) for item in classes.items]), classes.reading)
    for pair in combinations(np.flatnonzero(pixels.any(0)).tolist(), 2):
        both = points[list(pair)]
        never_meet = not pixels[:, pair].all(1).any()
        is_level = both.max() > 200 or (both.max() >= LOWEST_SPREAD_LEVEL and never_meet)
        if np.ptp(both, axis=0).max() <= _NEAR_LEVELS and is_level and both.max() <= 255 and not classes.drawn:
            rarer, usual = sorted(pair, key=lambda index: np.count_nonzero(pixels[:, index]))
            odd, meant = classes.items[rarer].value, classes.items[usual].value
            remedy = (
                "give them one name in the class file" if catalog.options.classes else "give them one name in --classes"
            )
            message = f"{meant} and {odd} are two classes, and {odd} is only in these files. If they are one, {remedy}."
            notes.warn("near-values", message, *_labels_with(catalog.samples, pixels[:, rarer]))


def _soft_edges_as_classes(catalog: Catalog) -> None:
    """The mean of several people's masks has a few greys, in thin bands between the background and the object."""
    items = catalog.classes.items
    if [items[0].value, items[-1].value] != [0, 255] or any(item.name != str(item.value) for item in items):
        return
    levels = [code_of(item.value) for item in items[1:-1]]
    if len(levels) < _MIN_STEPS_OF_AN_EDGE or levels[0] < 255 // (len(levels) + 1):
        return
    background, *bands, solid = (width or 0 for width in catalog.thickness)
    if max(bands) <= _EDGE_FRACTION_OF_WIDTH * min(background, solid):
        moves = some((f"`{level} -> {255 if level > 255 / 2 else 0}`" for level in levels), _MAX_CLASSES_COMPARED)
        message = (
            f"The greys {some(levels, 8)} are thin bands beside 0 and 255, and are read as classes. "
            f"If they are the soft edge of one object, pass --classes with a file of the lines {moves}."
        )
        notes.warn("soft-edges", message)


def _classes_of_one_file(catalog: Catalog, pixels: np.ndarray) -> None:
    alone = np.flatnonzero(np.count_nonzero(pixels, axis=0) == 1)
    if len(catalog.samples) >= _MIN_FILES_TO_BE_ALONE and len(alone):
        names = some((catalog.classes.names[index] for index in alone), 8)
        message = f"Only one {catalog.samples[0].noun} has each of these classes: {names}. Check its label for a mistake or a misspelling."
        notes.warn("class-in-one-file", message, *_labels_with(catalog.samples, pixels[:, alone].sum(1)))


def _unlikely_background(catalog: Catalog, pixels: np.ndarray) -> None:
    """Images without a label file get the background. With black objects on white, 0 is not it."""
    background = catalog.classes.background
    empty = [
        sample for sample in catalog.samples if not (sample.sources.label_files or sample.sources.has_image_level_label)
    ]
    if empty and background == IGNORE:
        notes.warn("background", "No class is the background, so the images without a label file have no label.")
    if not empty or background == IGNORE or catalog.classes.drawn:
        return
    in_masks = pixels - class_pixels(empty)
    if in_masks.any() and in_masks.argmax() != background:
        message = (
            f"Images without a label file are all {_called(catalog.classes.items[background], 'the')}, which is not the "
            "largest class in the masks. If another is the background, give it that name in a class file."
        )
        notes.warn("background", message)


def _labels_with(samples: Sequence[Sample], pixels: np.ndarray) -> list[Path]:
    """A label's file, or its image where one file labels many."""
    chosen = [samples[index] for index in np.flatnonzero(pixels).tolist()]
    return [s.sources.label.path if s.sources.label and s.sources.label.shapes is None else s.image for s in chosen]


def _called(item: Class, article: str = "The") -> str:
    return f"{article} value {item.value}" if item.name == str(item.value) else f"{article} class {item.name}"


def _as_flag_value(item: Class) -> str:
    return f"'{item.value}'" if isinstance(item.value, str) else str(item.value)
