"""One label for an image that has several files: parts of one label, or rivals."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import chain, combinations, pairwise
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from maskwright.data import notes
from maskwright.data.formats.features import has_map_features
from maskwright.data.infer import path_words
from maskwright.data.infer.candidates import Candidates
from maskwright.data.infer.globs import suggest_flags
from maskwright.data.listing import spread_over
from maskwright.data.overlaps import MUCH_OVERLAP
from maskwright.data.text import fold
from maskwright.errors import FileError, count, some
from maskwright.io.masks import region_of
from maskwright.io.opening import open_raster
from maskwright.io.previews import Preview
from maskwright.io.pyramid import at_a_glance
from maskwright.io.volume import glimpse
from maskwright.schema.catalog import DataOptions
from maskwright.schema.classes import UNNAMED_OBJECT
from maskwright.schema.sample import Label
from maskwright.schema.spec import FILE_NAME, LabelFile, Layer, Layers
from maskwright.schema.window import blocks
from maskwright.support.files import NAMES_KEPT, stem_of

_NO_CLASS = re.compile(
    r"(annotat(or|er|ed)|observer|rater|reader|expert|labell?er|user|doctor|grader|version|batch|round|fold)s?|"
    r"consensus|staple|final|old|new|copy|fixed|corrected|refined|auto|fov|roi|ignore|weights?|polygons?|shapes?|"
    r"ho|v|bbox(es)?|scribbles?|nodata|void|cent(er|re)lines?|skeletons?|dist(ance)?s?"
)
"""Words for who made a label, which version it is, or which aid to the real label."""
_HASH = re.compile(r"(?=.*\d)[0-9a-f]{8,}")
_MIN_TO_COUNT_AS_MANY = 8
Relation = Literal["parts", "unclear", "repeats"]
Overlaps = dict[tuple[str, str], list[tuple[int, int, int]]]
"""For two masks of an image, in each image: the pixels of both, of the first and of the second."""
_IMAGES_LOOKED_AT = 8
_FILES_LOOKED_AT = 12
_SIDE_LOOKED_AT = 2048
_IOU_OF_REPEATS = 0.5
_IOU_OF_NEIGHBOURS = 0.2
_INSIDE = 0.97
_WORDS_FOR_OBJECTS = {"instance", "instances", "inst", "object", "objects"}
_WORDS_FOR_CLASSES = {"class", "classes"}
_MAX_NUMBERED_CLASSES = 32
_NEARLY_EVERY_IMAGE = 0.75
_FRACTION_NAMED_MANUALLY = 0.1
_FRACTION_THAT_IS_A_SLIP = 10
"""If at most one image in this many has several labels, those are slips. If more do, there are several sets."""


class PartName(NamedTuple):
    """For `masks/red_car/a_2.png` of the image `a.png`: `red_car`, and (`2`,)."""

    name: str
    numbers: tuple[str, ...]
    words: frozenset[str]
    """All of its own words, the usual ones too."""

    @property
    def with_numbers(self) -> str:
        return "_".join(filter(None, (self.name, *self.numbers)))

    @property
    def could_be_a_class(self) -> bool:
        """`eye`, `l_eye` and `b` could. `1stHO`, `observer_b` and nothing at all could not."""
        return bool(self.name) and not any(_NO_CLASS.fullmatch(fold(word)) for word in self.name.split("_"))


def name_parts(files: Mapping[Path, Sequence[Path]], root: Path) -> dict[tuple[Path, Path], PartName]:
    """By image and label file, for the label `files` of each image. What all of the names share is left out."""
    marks = {(image, path): _marks(path, image, root) for image, paths in files.items() for path in paths}
    shared = set.intersection(*({fold(word) for word in words if not word.isdecimal()} for words in marks.values()))
    untelling = shared | path_words.UNTELLING
    parts = {}
    for key, words in marks.items():
        numbers = [word for word in words if word.isdecimal() or _HASH.fullmatch(word)]
        telling = [word for word in words if word not in numbers and fold(word) not in untelling]
        parts[key] = PartName("_".join(dict.fromkeys(telling)), tuple(numbers), frozenset(map(fold, words)))
    if _are_random(parts):
        return {key: PartName("", (part.with_numbers,), part.words & shared) for key, part in parts.items()}
    return parts


def _marks(path: Path, image: Path, root: Path) -> list[str]:
    """The words of a label's path that its image's path does not have as often.

    Equal spellings go first, so that `s0001/rib_1` keeps its `1`.
    """
    marks, in_image = list(_words(path, root)), list(_words(image, root))
    for key in (fold, _comparable):
        in_image, words, marks = list(map(key, in_image)), marks, []
        for word in words:
            if key(word) in in_image:
                in_image.remove(key(word))
            else:
                marks.append(word)
    return marks


def _words(path: Path, root: Path) -> Iterable[str]:
    """In their own case. Those of the stem come first, because it repeats the image's name most surely."""
    return chain.from_iterable(map(_words_of_name, (stem_of(path), *path_words.folders(path, root))))


@lru_cache(NAMES_KEPT)
def _words_of_name(name: str) -> list[str]:
    words: list[str] = []
    for chunk in path_words.chunks(name):
        is_whole = _HASH.fullmatch(chunk) or len(path_words.words(chunk)) == 1
        words += [chunk] if is_whole else path_words.words(chunk)
    return words


def _comparable(word: str) -> str:
    return word.lstrip("0") if word.isdecimal() else fold(word)


def _are_random(parts: Mapping[tuple[Path, Path], PartName]) -> bool:
    """Classes recur from image to image. Names that hardly ever do are identifiers."""
    images = {image for image, _ in parts}
    names = {part.name for part in parts.values()}
    return len(images) > 1 and len(parts) >= _MIN_TO_COUNT_AS_MANY and len(names) > 0.9 * len(parts)


def hold_one_class_each(masks: Sequence[Path]) -> bool:
    return all(_region(path) is not None for path in spread_over(masks, _FILES_LOOKED_AT))


def overlaps_of(images: Sequence[Mapping[Path, str]]) -> Overlaps | None:
    """Each image's masks are given with a key that recurs between images. None unless each holds one class."""
    overlaps: Overlaps = defaultdict(list)
    for keys in spread_over(images, _IMAGES_LOOKED_AT):
        read = [(keys[path], _region(path)) for path in sorted(keys, key=keys.__getitem__)[:_FILES_LOOKED_AT]]
        regions = [(key, region) for key, region in read if region is not None]
        if len(regions) < len(read):
            return None
        for (first, a), (second, b) in combinations(regions, 2):
            if a.shape == b.shape:  # The scan names a mask of another size.
                shared, in_a, in_b = (int(np.count_nonzero(region)) for region in (a & b, a, b))
                overlaps[first, second].append((shared, in_a, in_b))
                overlaps[second, first].append((shared, in_b, in_a))
    return overlaps


def relations_of(overlaps: Overlaps) -> set[Relation]:
    return {relation_of(*map(sum, zip(*areas, strict=True))) for areas in overlaps.values()}


def relation_of(shared: int, first: int, second: int) -> Relation:
    """Two people's outlines of one thing mostly coincide. A class inside a larger one, as a pupil in an eye, does not."""
    iou = shared / max(first + second - shared, 1)
    if iou > _IOU_OF_REPEATS:
        return "repeats"
    return "parts" if iou <= _IOU_OF_NEIGHBOURS or shared >= _INSIDE * min(first, second) else "unclear"


def _region(path: Path) -> np.ndarray | None:
    try:
        with open_raster(path) as file:
            mask = at_a_glance(glimpse(file), _SIDE_LOOKED_AT)
            small = Preview(mask.height, mask.width, _SIDE_LOOKED_AT)
            for window in blocks(mask.height, mask.width):
                small.add(window, region=region_of(mask, window))
            return small.layers["region"]
    except FileError:
        return None


Parts = Mapping[tuple[Path, Path], PartName]
"""By image and label file."""


def join_parts(candidates: Candidates, options: DataOptions) -> dict[Path, Label] | None:
    """One label for each image, or None unless its several files are the parts of one."""
    labels = [label for found in candidates.values() for label in found]
    has_several = len(labels) > sum(map(bool, candidates.values()))
    if not labels or not (has_several or options.class_field == FILE_NAME or options.overlapping):
        return None
    files = {image: [label.path for label in found] for image, found in candidates.items() if found}
    if all(label.shapes is None for label in labels):
        return _join_masks(files, name_parts(files, notes.root()), options)
    if not has_several and options.class_field != FILE_NAME:
        return None
    if all(label.shapes is not None and (not label.shapes or has_map_features(label)) for label in labels):
        return _join_features(candidates, name_parts(files, notes.root()), options)
    return None


def _join_masks(files: Mapping[Path, list[Path]], parts: Parts, options: DataOptions) -> dict[Path, Label] | None:
    asked = options.class_field == FILE_NAME
    several = [{path: parts[image, path].with_numbers for path in paths} for image, paths in files.items()]
    several = [keys for keys in several if len(keys) > 1]
    overlaps = overlaps_of(several)
    if overlaps is None or not hold_one_class_each([path for _, path in parts]):
        if asked:
            raise notes.stop("classes", "These masks contain several values each, so a file cannot be one class.")
        return None
    are_numbered = _repeats_a_name(parts)
    names_are_classes = all(part.could_be_a_class for part in parts.values())
    names_are_absent = not any(part.name for part in parts.values())
    are_pieces = names_are_absent and are_numbered and _differ_only_in_numbers(parts)
    if options.overlapping and not asked:  # With one mask for each image, only the names can show several classes.
        asked = bool(several) or (names_are_classes and 1 < len({part.name for part in parts.values()}) < len(parts))
        if not asked:
            return None
    if not (asked or ((names_are_classes or are_pieces) and relations_of(overlaps) <= {"parts"})):
        return None
    if are_numbered and not all(_are_told_apart(keys) for keys in several):
        return None

    numbers_are_objects = are_numbered and _numbers_are_objects(parts, options)
    keeps_numbers = not numbers_are_objects and (are_numbered or names_are_absent)
    names = {key: (part.with_numbers if keeps_numbers else part.name) or UNNAMED_OBJECT for key, part in parts.items()}
    if options.overlapping and not numbers_are_objects:
        names = _as_spelled(names, parts)
    are_objects = bool(options.objects) or (numbers_are_objects and len(several) >= len(files) / 2)
    are_objects &= not options.overlapping
    what = "an object" if numbers_are_objects else "a class"
    notes.assume(f"Each mask file is {what}, named by its path: {some(sorted(set(names.values())), 12)}.")
    lacking = _lacking_a_usual_class(names) if options.overlapping and not numbers_are_objects else {}
    if lacking:
        _tell_of_lacking_classes(lacking, options)
    labels = {}
    for image, paths in files.items():
        if image in lacking and options.missing_labels == "skip":
            notes.leave_out("file(s) of images that lack a class's mask", image, *paths)
            continue
        layers = Layers(tuple(Layer(path, names[image, path]) for path in paths))
        labels[image] = Label(paths[0], others=tuple(paths[1:]), form=layers, are_objects=are_objects)
    return labels


def _as_spelled(names: Mapping[tuple[Path, Path], str], parts: Parts) -> dict[tuple[Path, Path], str]:
    """`1stHO` and `vertebrae_L1` as their paths have them, and not in the order of their words and numbers."""

    def words(text: str) -> list[str]:
        return sorted(fold(word) for word in _words_of_name(text))

    spelled = {}
    for name, key in {name: key for key, name in names.items()}.items():
        pieces = [
            piece
            for text in (stem_of(key[1]), *path_words.folders(key[1], notes.root()))
            for piece in path_words.chunks(text)
        ]
        runs = {
            tuple(words(text)): text
            for text in ("_".join(pieces[a:b]) for a, b in combinations(range(len(pieces) + 1), 2))
        }
        spelled[name] = runs.get(tuple(words(name))) or runs.get(tuple(words(parts[key].with_numbers)), name)
    return {key: spelled[name] for key, name in names.items()}


def _lacking_a_usual_class(names: Mapping[tuple[Path, Path], str]) -> dict[Path, set[str]]:
    """By image: the classes that have a file for nearly every other one. A rarer class is simply absent."""
    held = defaultdict(set)
    for (image, _), name in names.items():
        held[image].add(name)
    uses = Counter(chain.from_iterable(held.values()))
    usual = {name for name, images in uses.items() if images >= _NEARLY_EVERY_IMAGE * len(held)}
    return {image: usual - own for image, own in held.items() if usual - own}


def _tell_of_lacking_classes(lacking: Mapping[Path, set[str]], options: DataOptions) -> None:
    start = f"{count(len(lacking), 'image')} without a mask of {some(sorted(set().union(*lacking.values())))}"
    if options.missing_labels == "skip":
        notes.assume(f"{start} will not be used.")
    elif options.missing_labels is None:
        remedy = "If the class is absent, pass --missing-labels background. If it was not labelled, pass --missing-labels skip."
        raise notes.stop("missing-class", f"{start}, which the others have. {remedy}", *lacking)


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
    allowed = max(_FRACTION_NAMED_MANUALLY * len(wordings), len(wordings) > 2)
    return sum(len(found) > 1 for found in wordings.values()) <= allowed


def _are_told_apart(keys: Mapping[Path, str]) -> bool:
    """`a.png` and `a.tif` are one mask saved twice."""
    return len(set(keys.values())) == len(keys)


def _numbers_are_objects(parts: Parts, options: DataOptions) -> bool:
    """Objects are counted off, so their count varies and no number is skipped. Classes can be numbered too."""
    if options.objects is not None:
        return options.objects
    words = frozenset.intersection(*(part.words for part in parts.values()))
    if options.class_field == FILE_NAME or words & _WORDS_FOR_CLASSES:
        return False
    if words & _WORDS_FOR_OBJECTS or len({part.numbers for part in parts.values()}) > _MAX_NUMBERED_CLASSES:
        return True
    if are_counted_off(parts):
        return not options.overlapping or any(part.name for part in parts.values())
    if options.overlapping:
        return False
    message = (
        "Each image has several masks that differ by a number. If each is an object, pass --objects. "
        "If each number is a class, pass --no-objects."
    )
    raise notes.stop("ambiguous", message, *(path for _, path in list(parts)[:4]))


def are_counted_off(parts: Parts) -> bool:
    by_image, of_class, names_of = defaultdict(set), defaultdict(set), defaultdict(set)
    for (image, _), part in parts.items():
        by_image[image].add(part.numbers)
        of_class[image, part.name].add(part.numbers)
        names_of[part.numbers].add(part.name)
    sets = sorted(by_image.values(), key=len)
    return (
        any(() in numbers and len(numbers) > 1 for numbers in of_class.values())  # `a_mask` and `a_mask_1`.
        or (len(by_image) > 1 and len(names_of) == len(parts))  # Identifiers that never recur.
        # `car_0`, `tree_1` and `car_2` for one image, and `tree_0` for another.
        or (sum(map(len, sets)) == len(parts) and max(map(len, names_of.values())) > 1)
        # Files 1 to 3 for one image, 1 to 5 for another and 1 to 2 for a third.
        or (all(smaller <= larger for smaller, larger in pairwise(sets)) and len(set(map(len, sets))) >= 3)
    )


def _join_features(candidates: Candidates, parts: Parts, options: DataOptions) -> dict[Path, Label] | None:
    """Vector files without classes, such as `water.shp` and `forest.shp`; or files that each have other classes."""
    names_in = {
        label.path: {shape.name for shape in label.shapes or ()} for found in candidates.values() for label in found
    }
    if set().union(*names_in.values()) <= {UNNAMED_OBJECT}:
        asked = options.class_field == FILE_NAME or options.overlapping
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


def _as_classes(candidates: Candidates, root: Path) -> str:
    """How to read masks that were not joined as classes, if that is sensible."""
    files = {image: [label.path for label in found] for image, found in candidates.items() if len(found) > 1}
    if not files or any(label.shapes is not None for found in candidates.values() for label in found):
        return ""
    parts = name_parts(files, root)
    keys = [{path: parts[image, path].with_numbers for path in paths} for image, paths in files.items()]
    overlaps = overlaps_of(keys) if all(part.with_numbers for part in parts.values()) else None
    if overlaps is None or not all(map(_are_told_apart, keys)):
        return ""
    totals = (np.sum(areas, axis=0) for areas in overlaps.values())
    if all(shared <= MUCH_OVERLAP * min(areas) for shared, *areas in totals):
        return " If each set is one class, pass --class-field file."
    advice = " If each set is a class, and a pixel can have several, pass --overlapping."
    if "repeats" in relations_of(overlaps):
        return advice
    return f"{advice} If it has only the smaller one, pass --class-field file --no-overlapping."


def warn_of_classes_in_names(labels: Mapping[Path, Label]) -> None:
    """One mask each, as `a_tumor.png` and `b_vessel.png`. The words could also be the names of those who drew them."""
    if any(label.shapes is not None for label in labels.values()):
        return
    parts = name_parts({image: [label.path] for image, label in labels.items()}, notes.root())
    examples = {part.name: path for (_, path), part in reversed(list(parts.items()))}
    if not 2 <= len(examples) < len(parts) or not all(part.could_be_a_class for part in parts.values()):
        return
    if hold_one_class_each([label.path for label in labels.values()]):
        message = (
            f"Each mask contains one class, and their names differ: {some(sorted(examples), 8)}. They are read by their "
            "values alone. If those are the names of classes, pass --class-field file."
        )
        notes.warn("classes-in-names", message, *sorted(examples.values()))


def one_label_each(candidates: Candidates, options: DataOptions) -> dict[Path, Label]:
    candidates, passed_over = _without_secondary(candidates, options)
    if joined := join_parts(candidates, options):
        if passed_over and hold_one_class_each(passed_over):  # Where each file is a class, `edge` may be one more.
            message = "These masks are named like edges or instances, and are not used. If they are classes too, pass"
            notes.warn("unused-labels", f"{message} --class-field file.", *passed_over)
        return joined
    pairs = {image: labels[0] for image, labels in candidates.items() if len(labels) == 1}
    contested = {image: labels for image, labels in candidates.items() if len(labels) > 1}
    _report_contested(contested, pairs, len(candidates))
    if pairs and not options.class_field:
        warn_of_classes_in_names(pairs)
    return pairs


def _without_secondary(candidates: Candidates, options: DataOptions) -> tuple[Candidates, list[Path]]:
    """The labels that stay, and the files of those that give way."""
    candidates = {image: candidates[image] for image in sorted(candidates, key=str)}
    kept = {image: preferred(labels, image, notes.root()) for image, labels in candidates.items()}
    fewer = (image for image, labels in kept.items() if len(labels) < len(candidates[image]))
    passed_over = [label.path for image in fewer for label in candidates[image] if label not in kept[image]]
    if not passed_over or _are_classes_too(passed_over, candidates, options, notes.root()):
        return candidates, []
    notes.leave_out("instance, colour or edge mask(s)", *passed_over)
    notes.assume(
        f"Instance, colour or edge masks such as {notes.name(passed_over[0])} are ignored in favour of the class masks."
    )
    return kept, passed_over


def _are_classes_too(secondary: list[Path], candidates: Candidates, options: DataOptions, root: Path) -> bool:
    """`foreign_object` beside `car` names a class of its own. `car_edge` may only be drawn from `car`."""
    if any(label.shapes is not None for labels in candidates.values() for label in labels):
        return False
    if options.class_field == FILE_NAME:
        return hold_one_class_each(secondary)
    parts = name_parts({image: [label.path for label in labels] for image, labels in candidates.items()}, root)
    giving_way = set(secondary)
    others = [part for (_, path), part in parts.items() if path not in giving_way]
    own_words = set().union(*(part.words for (_, path), part in parts.items() if path in giving_way))
    own_words = own_words.difference(path_words.KNOWN, *(part.words for part in others))
    are_named = all(part.could_be_a_class for part in others) and any(word.isalpha() for word in own_words)
    return are_named and hold_one_class_each(secondary)


def preferred(labels: list[Label], image: Path, root: Path) -> list[Label]:
    """Those that do not give way. If all would, as a file for each object in a folder `instances` does, none does."""
    if len(labels) < 2:
        return labels
    return [label for label in labels if not _gives_way(label, labels, image, root)] or labels


def _gives_way(label: Label, rivals: list[Label], image: Path, root: Path) -> bool:
    """Instance and edge masks give way to any other. A coloured one does only to its plain twin."""
    if label.shapes is not None:
        return False
    words = path_words.words_in(label.path, root)
    secondary = (words - path_words.words_in(image, root)) & path_words.SECONDARY
    if secondary and all(word.startswith(("colo", "rgb")) for word in secondary):
        label_words = words & path_words.LABEL
        return any(label_words <= path_words.words_in(rival.path, root) for rival in rivals if rival != label)
    return bool(secondary)


def _report_contested(contested: Candidates, pairs: dict[Path, Label], images: int) -> None:
    max_slips = max(images // _FRACTION_THAT_IS_A_SLIP, 1 if pairs else 0)
    if len(contested) > max_slips:
        rivals = [(image, [label.path]) for image, labels in contested.items() for label in labels]
        settled = [(image, [label.path]) for image, label in pairs.items()]
        message = f"Several sets of labels match the same images. {suggest_flags('--masks', rivals, settled)}"
        message += _as_classes(contested, notes.root())
        raise notes.stop("ambiguous", message, *(label.path for label in next(iter(contested.values()))))
    if contested:
        message = f"Several labels match {count(len(contested), 'image')}. Keep one for each, or choose with --masks."
        files = ((image, *(label.path for label in labels)) for image, labels in contested.items())
        notes.error("duplicate", message, *chain.from_iterable(files))
