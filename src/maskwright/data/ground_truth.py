"""The ground truth of `score`: a data set, or masks that come without their images, as predictions do too."""

import os
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from maskwright.data import notes
from maskwright.data.align import (
    ClassTable,
)
from maskwright.data.audit import warn_of_model_made
from maskwright.data.facts import MaskFacts
from maskwright.data.infer.class_files import side_files
from maskwright.data.infer.class_names import Drawn, Entries, name_drawn_classes
from maskwright.data.infer.classes import decide_classes
from maskwright.data.infer.globs import select_all
from maskwright.data.infer.groups import named_patients, patients_of
from maskwright.data.infer.images import only_2d, with_series
from maskwright.data.infer.instances import as_numbered, find_numbered_objects
from maskwright.data.infer.layout import with_mask_forms
from maskwright.data.infer.mask_forms import declared_segments
from maskwright.data.infer.pairing import plain_name
from maskwright.data.infer.regions import classes_of_regions, find_regions
from maskwright.data.infer.roles import split_roles
from maskwright.data.infer.shapes import holds_drawings
from maskwright.data.infer.splits import own_splits
from maskwright.data.listing import is_image_file, is_raster, list_data
from maskwright.data.overlaps import (
    as_overlapping,
    follows_model,
    held_classes,
    settle_overlaps,
    with_found_combinations,
)
from maskwright.data.reading import read_catalog, warn_of_unused_flags
from maskwright.data.scan import scan_masks
from maskwright.data.splits.groups import group_keys, joined
from maskwright.data.text import fold
from maskwright.errors import some
from maskwright.io.marks import MarkReader
from maskwright.io.opening import is_medical
from maskwright.schema.catalog import DataError, DataOptions, Problem
from maskwright.schema.classes import IGNORE, Classes
from maskwright.schema.sample import Label, Sources
from maskwright.schema.spec import Bands, Layer, Layers, is_spec
from maskwright.support.files import stem_of

_ONLY_FOR_TRAINING = (
    "absent-class",
    "class-missing-from-split",
    "class-in-one-file",
    "duplicate",
    "duplicate-across-splits",
    "empty-mask",
    "rare-class",
    "split",
)


@dataclass(frozen=True)
class LoneMasks:
    facts: dict[Label, MaskFacts]
    class_files: list[Path]
    drawn: Drawn | None

    def classes(
        self, options: DataOptions, expected: Classes | None = None, implied: Entries | None = None
    ) -> ClassTable:
        form = next(iter(self.facts)).form
        masks = list(self.facts.values())
        return decide_classes(
            masks, options, self.class_files, drawn=self.drawn, expected=expected, form=form, implied=implied
        )


def read_masks(
    paths: list[Path],
    files: list[Path],
    folder: Path,
    options: DataOptions,
    expected: Classes | None = None,
    *,
    layers: Sequence[Label] = (),
) -> LoneMasks | None:
    """`files` are all that lie in their `folder`. `layers` are the same masks, if each is of one class. None if no mask can be read."""
    labels = list(layers or with_mask_forms({path: Label(path) for path in paths}, files, options).values())
    class_files = side_files(files, folder)
    drawn = name_drawn_classes(labels, declared_segments(labels), options.class_file, class_files)
    facts = scan_masks(labels, drawn.codes if drawn else {}, overlapping=bool(options.overlapping))
    plain = [mask for label, mask in facts.items() if label.is_plain_mask]
    numbered = find_numbered_objects(plain, options, class_files, expected)
    # The connected regions of a prediction with one value are found strip by strip, as it is scored.
    if numbered and not (
        expected and all(np.count_nonzero(mask.visible_codes) <= 1 for mask in plain) and numbered.by_region
    ):
        facts = scan_masks([as_numbered(label, numbered) for label in facts], {})
    return LoneMasks(facts, class_files, drawn) if facts else None


def by_top_folder(paths: Collection[Path], folder: Path) -> dict[Path, dict[str, Path]]:
    """The files in subfolders, by the path that they would have without the first of those, and then by its name."""
    found: dict[Path, dict[str, Path]] = defaultdict(dict)
    for path in paths:
        top, *rest = path.relative_to(folder).parts
        if rest:
            found[folder.joinpath(*rest)][top] = path
    return found


def _subfolders(paths: list[Path], regions: Collection[str]) -> tuple[dict[Path, dict[str, Path]], bool]:
    """As `by_top_folder`, if names recur in them. And whether they are cases: `p1/a.png`, `anna/seg.png`, `7/liver.png`."""
    root = Path(os.path.commonpath([path.parent for path in paths] or [notes.root()]))
    found = by_top_folder(paths, root)
    if all(len(own) < 2 for own in found.values()):
        return {}, True
    folders, stems = set().union(*found.values()), list(map(stem_of, found))
    if regions:
        return found, set(map(fold, regions)).isdisjoint(map(fold, folders))
    are_counted = all(map(_has_number, folders)) and not any(map(_has_number, stems))
    return found, are_counted or not any(map(plain_name, stems)) or bool(
        named_patients([root / name for name in folders], root)
    )


def _has_number(name: str) -> bool:
    return any(map(str.isdecimal, name))


def _ask_about_subfolders(found: dict[Path, dict[str, Path]], are_cases: bool, overlapping: bool | None) -> None:
    """Masks of two values, which may be one for each class, are never pooled into one class in silence."""
    names = sorted({stem_of(path) for path in found} if are_cases else set().union(*found.values()))
    is_grid = len(found) > 1 and len({frozenset(own) for own in found.values()}) == 1
    if (
        not (is_grid or overlapping)
        or len(names) < 2
        or any(_has_number(name) or not plain_name(name) for name in names)
    ):
        return
    remedy = f"score one at a time, as with --masks '**/{min(found).name}'" if are_cases else "pass --overlapping"
    message = f"If {some(names)} are classes with a mask each, {remedy}. If each mask is of another image, pass --no-overlapping."
    raise notes.stop("ambiguous", message)


def _as_layers(images: Collection[dict[str, Path]], options: DataOptions) -> list[Label]:
    """Each image's masks are by the name of their class's folder."""
    names = set().union(*images)
    if options.missing_labels != "background" and (
        partial := [min(own.values()) for own in images if len(own) < len(names)]
    ):
        message = "These images have no mask in some class's folder. If that class is absent, pass --missing-labels background."
        raise notes.stop("unpaired", message, *partial)
    forms = (Layers(tuple(Layer(path, name) for name, path in own.items())) for own in images)
    return [Label(form.items[0].path, others=tuple(one.path for one in form.items[1:]), form=form) for form in forms]


class TrueLabel(NamedTuple):
    sources: Sources
    name: str
    group: str


@dataclass(frozen=True)
class Truth:
    labels: dict[Path, TrueLabel]
    """By the path that predictions are named after: the image's, or else the mask's."""
    classes: Classes
    bands: Bands | None
    """None if the labels came without their images."""
    held: set[int]
    """Where classes overlap, the indices of those that have pixels."""


def read_truth(truth: Path, predictions: Collection[Path], options: DataOptions, split: str | None) -> Truth:
    if is_spec(truth):
        return _from_data_set(truth, options, split)
    files = [truth] if truth.is_file() else list_data(truth)
    kind = with_series if any(map(is_medical, predictions)) or not any(map(is_image_file, files)) else only_2d
    rasters = [path for path in kind(files) if is_raster(path)]
    if options.images or _is_data_set(files, rasters):
        return _from_data_set(truth, options, split)
    rasters = [path for path in rasters if path not in predictions] or rasters
    if options.masks:
        rasters = [path for path in kind(select_all(notes.root(), files, options.masks, "--masks")) if is_raster(path)]
    if split or options.split_lists:
        rasters = _in_split(rasters, files, split, options.split_lists)
    class_files = [options.class_file] if options.class_file else side_files(files, notes.root())
    regions = None if options.overlapping is False or options.objects else find_regions(class_files)
    options = follows_model(options.replace(overlapping=True) if regions else options, None)
    as_classes = options.replace(objects=False) if options.overlapping else options
    nested, are_cases = _subfolders(rasters, regions.values if regions else ())
    layers = _as_layers(nested.values(), options) if options.overlapping and not are_cases else []
    found = read_masks(rasters, files, notes.root(), as_classes, layers=layers)
    if found is None:
        message = "There are no readable masks here. For labels that are shapes, pass the whole data set."
        raise notes.stop("layout", message)
    are_label_maps = all(label.is_plain_mask for label in found.facts)
    if regions and are_label_maps:
        classes = classes_of_regions(regions, options.ignore)
    else:
        classes = found.classes(options).classes
        if are_label_maps and len(classes) == 2 and options.overlapping is not False:
            _ask_about_subfolders(nested, are_cases, options.overlapping)
        if options.overlapping:
            classes = as_overlapping(classes, is_label_map=are_label_maps)
        else:
            counted = [(label, mask, _pixels(mask, classes)) for label, mask in found.facts.items()]
            settle_overlaps(counted, classes, may_ask=options.overlapping is None and not options.objects)
    classes = with_found_combinations(classes, found.facts.values())
    groups = _groups([one.path for one in found.facts], options.group)
    labels = {
        _without_class(one): TrueLabel(Sources((), one, spacing=options.spacing), notes.name(one.path), group)
        for one, group in zip(found.facts, groups, strict=True)
    }
    warn_of_unused_flags(options, list(found.facts))
    warn_of_model_made([label.path for label in map(MarkReader().marked, found.facts) if label.is_model_made])
    for flag in sorted(options.flags().keys() & {"bands", "missing_labels", "partial_labels"}):
        if not (flag == "missing_labels" and any(isinstance(label.form, Layers) for label in found.facts)):
            notes.warn(
                "unused-flag", f"--{flag.replace('_', '-')} has no effect: these labels come without their images."
            )
    return Truth(labels, classes, None, held_classes(classes, found.facts.values()))


def _without_class(label: Label) -> Path:
    """The path of a lone label, without the folder of its first class."""
    if not isinstance(label.form, Layers):
        return label.path
    folder = next(one for one in label.path.parents if one.name == label.form.items[0].name)
    return folder.parent / label.path.relative_to(folder)


def _pixels(mask: MaskFacts, classes: Classes) -> np.ndarray:
    """By class, of a mask that can have overlaps."""
    pixels = np.zeros(len(classes) + 1, np.int64)
    for code, number in mask.code_counts():
        pixels[classes.table.get(code, IGNORE)] += number
    return pixels[:-1]


def _in_split(masks: list[Path], files: list[Path], split: str | None, lists: str | None) -> list[Path]:
    """All of them if no split is asked for. `lists` is the glob of --split-lists."""
    splits = own_splits({mask: Label(mask) for mask in masks}, files, lists)
    if split and split not in splits.values():
        raise _no_such_split(split, sorted(set(splits.values())))
    return [mask for mask in masks if not split or splits.get(mask) == split]


def _no_such_split(split: str | None, splits: Collection[str]) -> DataError:
    remedy = f"Choose from {some(splits)}." if splits else "Leave out --split, or pass --split-lists."
    return notes.stop("split", f"There is no split {split!r}. {remedy}")


def _groups(masks: list[Path], pattern: str | None) -> list[str]:
    """For each mask, the first of its group. `pattern` is that of --group."""
    keys = (
        patients_of(masks, [""], notes.root()) if all(map(is_medical, masks)) else named_patients(masks, notes.root())
    )
    keys = group_keys(pattern, [notes.name(mask) for mask in masks]) if pattern else keys or [*masks]
    return [str(masks[first]) for first in joined(keys)]


def _is_data_set(files: list[Path], rasters: list[Path]) -> bool:
    with notes.collecting():
        roles = split_roles(rasters, need_masks=True)
    return bool(roles.images and (roles.masks or holds_drawings(files)))


def _from_data_set(root: Path, options: DataOptions, split: str | None) -> Truth:
    """From then on, the notes name files from the root of the data set's spec."""
    catalog = read_catalog(root, options, split=split or "all")
    notes.current().root = catalog.spec.root
    notes.assume(*catalog.assumptions)
    notes.current().problems += filter(matters_beyond_training, catalog.problems)
    samples = catalog.split(split) if split else catalog.samples
    if any(sample.side for sample in samples):
        raise notes.stop("split", "This data's splits are parts of its scenes. `maskwright evaluate RUN` scores those.")
    if not samples:
        raise _no_such_split(split, catalog.splits)
    labels = {sample.image: TrueLabel(sample.sources, sample.name, sample.membership.unit) for sample in samples}
    held = np.any([sample.pixels[: len(catalog.classes)] for sample in catalog.samples], 0)
    return Truth(labels, catalog.classes, catalog.bands, set(np.flatnonzero(held).tolist()))


def matters_beyond_training(problem: Problem) -> bool:
    if problem.severity == "error":
        return bool(problem.files) or problem.kind != "classes"  # One class is enough to score.
    return problem.kind not in _ONLY_FOR_TRAINING
