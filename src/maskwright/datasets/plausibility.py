"""The last line of defence: labels that are unlikely to be meant as they were read, whatever their format."""

from collections.abc import Sequence
from itertools import combinations
from pathlib import Path

import numpy as np

from maskwright.datasets.outlines import are_closed_outlines
from maskwright.errors import some
from maskwright.schema.catalog import Catalog, Notes
from maskwright.schema.classes import IGNORE, LOWEST_SPREAD_LEVEL, Class, channels, code_of
from maskwright.schema.sample import Sample

_NEARLY_EVERYTHING = 0.9
_MOST_OF_A_SCENE = 0.7
_FEW_SCENES = 3
_STROKE_WIDTH = 12
_STROKE_SHARE_OF_SIDE = 0.02
_NEAR_LEVELS = 4
_MOST_CLASSES_COMPARED = 32
_LEAST_FILES_TO_BE_ALONE = 5
_LEAST_STEPS_OF_AN_EDGE = 2
_EDGE_SHARE_OF_WIDTH = 1 / 3


def warn_of_implausible_labels(catalog: Catalog, notes: Notes, *, for_training: bool) -> None:
    pixels = np.array([sample.pixels for sample in catalog.samples])
    if not catalog.has_volumes:  # Small organs in much background are the rule there.
        _unfilled_outlines(catalog, pixels.sum(0), notes)
        _unpainted_as_a_class(catalog, pixels.sum(0), notes)
    _doubtful_background(catalog, pixels.sum(0), notes)
    _model_made(catalog, notes)
    if for_training:
        _near_values(catalog, pixels, notes)
        _soft_edges_as_classes(catalog, notes)
        _classes_of_one_file(catalog, pixels, notes)


def _model_made(catalog: Catalog, notes: Notes) -> None:
    images = [sample.image for sample in catalog.samples if sample.is_model_made]
    if images:
        message = (
            "These images have labels that are marked as model-made. Scores on them measure agreement with a model."
        )
        notes.warn("predictions", message, *images)


def _unfilled_outlines(catalog: Catalog, pixels: np.ndarray, notes: Notes) -> None:
    largest, others = _largest_and_others(pixels)
    if not others or pixels[largest] < _MOST_OF_A_SCENE * pixels.sum():
        return
    if _are_thin(catalog, others, _STROKE_WIDTH) and are_closed_outlines(catalog, largest):
        message = (
            "The labels are thin closed outlines, and what they enclose is read as background. If the objects are "
            "meant, and not their edges, fill the outlines first, as scipy.ndimage.binary_fill_holes does."
        )
        painted = np.array([sample.pixels[others].sum() for sample in catalog.samples])
        notes.warn("outlines", message, *_labels_with(catalog.samples, painted))


def _unpainted_as_a_class(catalog: Catalog, pixels: np.ndarray, notes: Notes) -> None:
    """Strokes, or a few sample polygons on a scene, leave the rest unlabelled. That is no background."""
    classes = catalog.classes
    largest, others = _largest_and_others(pixels)
    if largest != classes.background or len(others) < 2:
        return
    share = pixels[largest] / pixels.sum()
    are_strokes = share >= _NEARLY_EVERYTHING and _are_thin(catalog, others, _STROKE_WIDTH / 2)
    are_samples = share >= _MOST_OF_A_SCENE and len(catalog.samples) <= _FEW_SCENES
    if are_strokes or are_samples or (share >= _NEARLY_EVERYTHING and _paints_the_background(catalog, others)):
        item = classes.items[largest]
        flag = item.name if classes.drawn else _as_flag_value(item)
        message = (
            f"{_called(item)} has {share:.1%} of the pixels, beside {'thin strokes' if are_strokes else 'a few patches'} "
            f"of the other classes. If it only means that nothing was painted there, pass --ignore {flag}."
        )
        notes.warn("sparse-labels", message)


def _largest_and_others(pixels: np.ndarray) -> tuple[int, list[int]]:
    """Indices of the classes that have pixels."""
    largest = int(pixels.argmax())
    return largest, [index for index in np.flatnonzero(pixels).tolist() if index != largest]


def _are_thin(catalog: Catalog, indices: Sequence[int], width: float) -> bool:
    """No wider than this, or than a stroke on images of their size."""
    side = float(np.median([sample.window.area for sample in catalog.samples])) ** 0.5
    widest = max(catalog.thickness[index] or 0 for index in indices)
    return bool(widest <= max(width, _STROKE_SHARE_OF_SIDE * side))


def _paints_the_background(catalog: Catalog, others: Sequence[int]) -> bool:
    """A painted class that is itself called the background shows that the unpainted rest is something else."""
    return any("background" in catalog.classes.names[index].casefold() for index in others)


def _near_values(catalog: Catalog, pixels: np.ndarray, notes: Notes) -> None:
    """127 and 128 are one grey, rounded in two ways. 127 and 128 among the numbers 0 to 150 are two classes."""
    classes = catalog.classes
    if len(classes) > _MOST_CLASSES_COMPARED:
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


def _soft_edges_as_classes(catalog: Catalog, notes: Notes) -> None:
    """The mean of several people's masks has a few greys, in thin bands between the background and the object."""
    items = catalog.classes.items
    if [items[0].value, items[-1].value] != [0, 255] or any(item.name != str(item.value) for item in items):
        return
    levels = [code_of(item.value) for item in items[1:-1]]
    if len(levels) < _LEAST_STEPS_OF_AN_EDGE or levels[0] < 255 // (len(levels) + 1):
        return
    background, *bands, solid = (width or 0 for width in catalog.thickness)
    if max(bands) <= _EDGE_SHARE_OF_WIDTH * min(background, solid):
        moves = some((f"`{level} -> {255 if level > 255 / 2 else 0}`" for level in levels), _MOST_CLASSES_COMPARED)
        message = (
            f"The greys {some(levels, 8)} are thin bands beside 0 and 255, and are read as classes. "
            f"If they are the soft edge of one object, pass --classes with a file of the lines {moves}."
        )
        notes.warn("soft-edges", message)


def _classes_of_one_file(catalog: Catalog, pixels: np.ndarray, notes: Notes) -> None:
    alone = np.flatnonzero(np.count_nonzero(pixels, axis=0) == 1)
    if len(catalog.samples) >= _LEAST_FILES_TO_BE_ALONE and len(alone):
        names = some((catalog.classes.names[index] for index in alone), 8)
        message = f"Only one image has each of these classes: {names}. Check its label for a slip or a misspelling."
        notes.warn("class-in-one-file", message, *_labels_with(catalog.samples, pixels[:, alone].sum(1)))


def _doubtful_background(catalog: Catalog, pixels: np.ndarray, notes: Notes) -> None:
    """Images without a label file get the background. With black objects on white, 0 is not it."""
    background = catalog.classes.background
    empty = [sample for sample in catalog.samples if not sample.sources.label_files]
    if empty and background == IGNORE:
        notes.warn("background", "No class is the background, so the images without a label file have no label.")
    if not empty or background == IGNORE or catalog.classes.drawn:
        return
    in_masks = pixels - np.sum([sample.pixels for sample in empty], axis=0)
    if in_masks.argmax() != background:
        message = (
            f"Images without a label file are all {_called(catalog.classes.items[background])}, which is not the "
            "largest class in the masks. If another is the background, give it that name in a class file."
        )
        notes.warn("background", message)


def _labels_with(samples: Sequence[Sample], pixels: np.ndarray) -> list[Path]:
    """A label's file, or its image where one file labels many."""
    chosen = [samples[index] for index in np.flatnonzero(pixels).tolist()]
    return [s.sources.label.path if s.sources.label and s.sources.label.shapes is None else s.image for s in chosen]


def _called(item: Class) -> str:
    return f"The value {item.value}" if item.name == str(item.value) else f"The class {item.name}"


def _as_flag_value(item: Class) -> str:
    return f"'{item.value}'" if isinstance(item.value, str) else str(item.value)
