"""Labels that come in several files: one for each class, or one for each object."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from maskwright.datasets.layout.candidates import Candidates
from maskwright.datasets.layout.part_names import PartName, name_parts
from maskwright.datasets.layout.part_overlap import always_nested, hold_one_class_each, how_parts_relate
from maskwright.datasets.shapes.columns import FILE_NAME
from maskwright.datasets.shapes.features import has_map_features
from maskwright.datasets.text import fold
from maskwright.errors import some
from maskwright.schema.catalog import DataOptions, Notes
from maskwright.schema.classes import UNNAMED_OBJECT
from maskwright.schema.mask_forms import Layer, Layers
from maskwright.schema.sample import Label
from maskwright.schema.spec import LabelFile

Parts = Mapping[tuple[Path, Path], PartName]
"""By image and label file."""
_WORDS_FOR_OBJECTS = {"instance", "instances", "inst", "object", "objects"}
_WORDS_FOR_CLASSES = {"class", "classes"}
_MOST_NUMBERED_CLASSES = 32
_MOST_INITIALS = 3
_SHARE_NAMED_BY_HAND = 0.1


def join_parts(candidates: Candidates, options: DataOptions, notes: Notes) -> dict[Path, Label] | None:
    """One label for each image, or None unless its several files are the parts of one."""
    labels = [label for found in candidates.values() for label in found]
    has_several = len(labels) > sum(map(bool, candidates.values()))
    if not labels or (not has_several and options.class_field != FILE_NAME):
        return None
    files = {image: [label.path for label in found] for image, found in candidates.items() if found}
    if all(label.shapes is None for label in labels):
        return _join_masks(files, name_parts(files, notes.root), options, notes)
    if all(label.shapes is not None and (not label.shapes or has_map_features(label)) for label in labels):
        return _join_features(candidates, name_parts(files, notes.root), options, notes)
    return None


def _join_masks(
    files: Mapping[Path, list[Path]], parts: Parts, options: DataOptions, notes: Notes
) -> dict[Path, Label] | None:
    asked = options.class_field == FILE_NAME
    several = [{path: parts[image, path].with_numbers for path in paths} for image, paths in files.items()]
    several = [keys for keys in several if len(keys) > 1]
    relation = how_parts_relate(several)
    if relation is None or not hold_one_class_each([path for _, path in parts]):
        if asked:
            raise notes.stop("classes", "These masks hold several values each, so a file cannot be one class.")
        return None
    are_numbered = _repeats_a_name(parts)
    names_are_classes = all(part.could_be_a_class for part in parts.values())
    names_are_absent = not any(part.name for part in parts.values())
    are_classes = names_are_classes and relation in ("apart", "inside")
    are_pieces = (
        names_are_absent and are_numbered and _differ_only_in_numbers(parts) and relation in ("apart", "inside")
    )
    if not (asked or are_classes or are_pieces):
        return None
    if are_numbered and not all(_are_told_apart(keys) for keys in several):
        return None

    numbers_are_objects = are_numbered and _numbers_are_objects(parts, options, notes)
    keeps_numbers = not numbers_are_objects and (are_numbered or names_are_absent)
    names = {key: (part.with_numbers if keeps_numbers else part.name) or UNNAMED_OBJECT for key, part in parts.items()}
    are_objects = bool(options.objects) or (numbers_are_objects and len(several) >= len(files) / 2)
    what = "an object" if numbers_are_objects else "a class"
    notes.assume(f"Each mask file is {what}, named by its path: {some(sorted(set(names.values())), 12)}.")
    if not asked and not numbers_are_objects:
        named = [{path: names[image, path] for path in paths} for image, paths in files.items() if len(paths) > 1]
        _tell_of_nested_classes(named, notes)
    labels = {}
    for image, paths in files.items():
        layers = Layers(tuple(Layer(path, names[image, path]) for path in paths))
        labels[image] = Label(paths[0], others=tuple(paths[1:]), form=layers, are_objects=are_objects)
    return labels


def _tell_of_nested_classes(images: list[dict[Path, str]], notes: Notes) -> None:
    """A pupil lies inside an eye. So does a careful observer's mask inside a generous one's."""
    nested = always_nested(images)
    if not nested:
        return
    shown = some((f"{inner} inside {outer}" for inner, outer in nested), 6)
    notes.assume(f"Classes are nested, and the outer one keeps only what is left around the inner: {shown}.")
    for inner, outer in nested:
        if max(len(inner), len(outer)) <= _MOST_INITIALS:
            message = (
                f"The masks of {inner} lie inside those of {outer}, and are read as another class. If these are the "
                "initials of two observers, choose one with --masks. If they are classes, --class-field file ends "
                "this warning."
            )
            example = next(keys for keys in images if {inner, outer} <= set(keys.values()))
            notes.warn("nested-masks", message, *(path for path, key in example.items() if key in (inner, outer)))


def _repeats_a_name(parts: Parts) -> bool:
    """Whether one image has files that differ only in a number, as `a_car_1` and `a_car_2`."""
    return max(Counter((image, part.name) for (image, _), part in parts.items()).values()) > 1


def _differ_only_in_numbers(parts: Parts) -> bool:
    """As `a_mask` and `a_mask_1` do. `mask/a` and `manual1/a` are two kinds of label, such as a field of view and vessels.

    Those would be in most images. A few files that were named by hand are pieces like the rest.
    """
    wordings = defaultdict(set)
    for (image, _), part in parts.items():
        wordings[image].add(part.words.difference(map(fold, part.numbers)))
    allowed = max(_SHARE_NAMED_BY_HAND * len(wordings), len(wordings) > 2)
    return sum(len(found) > 1 for found in wordings.values()) <= allowed


def _are_told_apart(keys: Mapping[Path, str]) -> bool:
    """`a.png` and `a.tif` are one mask saved twice."""
    return len(set(keys.values())) == len(keys)


def _numbers_are_objects(parts: Parts, options: DataOptions, notes: Notes) -> bool:
    """Objects are counted off, so their count varies and no number is skipped. Classes can be numbered too."""
    if options.objects is not None:
        return options.objects
    words = frozenset.intersection(*(part.words for part in parts.values()))
    if options.class_field == FILE_NAME or words & _WORDS_FOR_CLASSES:
        return False
    if words & _WORDS_FOR_OBJECTS or len({part.numbers for part in parts.values()}) > _MOST_NUMBERED_CLASSES:
        return True
    if _first_has_no_number(parts) or _run_across_classes(parts) or are_counted_off(parts):
        return True
    message = (
        "Each image has several masks that differ by a number. If each is an object, pass --objects. "
        "If each number is a class, pass --no-objects."
    )
    raise notes.stop("ambiguous", message, *(path for _, path in list(parts)[:4]))


def _first_has_no_number(parts: Parts) -> bool:
    """As `a_mask` and `a_mask_1`."""
    numbered = {(image, part.name) for (image, _), part in parts.items() if part.numbers}
    return any((image, part.name) in numbered for (image, _), part in parts.items() if not part.numbers)


def _run_across_classes(parts: Parts) -> bool:
    """As `car_0`, `tree_1` and `car_2` for one image, and `tree_0` for another."""
    names_of = defaultdict(set)
    for part in parts.values():
        names_of[part.numbers].add(part.name)
    once_in_each_image = len({(image, part.numbers) for (image, _), part in parts.items()}) == len(parts)
    return once_in_each_image and max(map(len, names_of.values())) > 1


def are_counted_off(parts: Parts) -> bool:
    """As files 1 to 3 for one image, 1 to 5 for another and 1 to 2 for a third; or identifiers that never recur."""
    by_image = defaultdict(set)
    for (image, _), part in parts.items():
        by_image[image].add(part.numbers)
    if len(by_image) > 1 and len(set().union(*by_image.values())) == len(parts):
        return True
    sets = sorted(by_image.values(), key=len)
    are_nested = all(smaller <= larger for smaller, larger in pairwise(sets))
    return are_nested and len(set(map(len, sets))) >= 3


def _join_features(
    candidates: Candidates, parts: Parts, options: DataOptions, notes: Notes
) -> dict[Path, Label] | None:
    """Vector files without classes, such as `water.shp` and `forest.shp`; or files that each have other classes."""
    names_in = {
        label.path: {shape.name for shape in label.shapes or ()} for found in candidates.values() for label in found
    }
    if set().union(*names_in.values()) <= {UNNAMED_OBJECT}:
        asked = options.class_field == FILE_NAME
        if not asked and (_repeats_a_name(parts) or not all(part.could_be_a_class for part in parts.values())):
            return None
        class_of = {key: part.name or part.with_numbers or key[1].stem for key, part in parts.items()}
        notes.assume(f"Each vector file is a class, named by its path: {some(sorted(set(class_of.values())), 12)}.")
    else:
        class_of = {}
        for found in candidates.values():
            names = [name for label in found for name in names_in[label.path]]
            if len(set(names)) < len(names):
                return None
    return {image: _as_one_label(image, found, class_of) for image, found in candidates.items() if found}


def _as_one_label(image: Path, labels: list[Label], class_of: Mapping[tuple[Path, Path], str]) -> Label:
    shapes = (
        replace(shape, name=class_of.get((image, label.path), shape.name))
        for label in labels
        for shape in label.shapes or ()
    )
    spec = next((label.spec for label in labels if label.shapes), labels[0].spec)
    assert spec is not None
    files = tuple(LabelFile(label.path, class_of.get((image, label.path))) for label in labels)
    others = tuple(label.path for label in labels[1:])
    return Label(labels[0].path, tuple(shapes), others=others, spec=replace(spec, files=files))


def could_be_classes(candidates: Candidates, root: Path) -> bool:
    """Whether `--class-field file` is a sensible answer for masks that were not joined."""
    files = {image: [label.path for label in found] for image, found in candidates.items() if len(found) > 1}
    if not files or any(label.shapes is not None for found in candidates.values() for label in found):
        return False
    parts = name_parts(files, root)
    keys = [{path: parts[image, path].with_numbers for path in paths} for image, paths in files.items()]
    all_named = all(part.with_numbers for part in parts.values())
    return all_named and all(map(_are_told_apart, keys)) and how_parts_relate(keys) not in (None, "repeats")


def warn_of_classes_in_names(labels: Mapping[Path, Label], notes: Notes) -> None:
    """One mask each, as `a_tumor.png` and `b_vessel.png`. The words could also be the names of those who drew them."""
    if any(label.shapes is not None for label in labels.values()):
        return
    parts = name_parts({image: [label.path] for image, label in labels.items()}, notes.root)
    examples = {part.name: path for (_, path), part in reversed(list(parts.items()))}
    if not 2 <= len(examples) < len(parts) or not all(part.could_be_a_class for part in parts.values()):
        return
    if hold_one_class_each([label.path for label in labels.values()]):
        message = (
            f"Each mask holds one class, and their names differ: {some(sorted(examples), 8)}. They are read by their "
            "values alone. If those are the names of classes, pass --class-field file."
        )
        notes.warn("classes-in-names", message, *sorted(examples.values()))
