"""The labels that `score` compares predictions with: a mask, a folder of masks, or a whole data set."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from maskwright.datasets.catalog import read_catalog
from maskwright.datasets.layout.globs import select_all
from maskwright.datasets.layout.kinds import only_pictures, with_series
from maskwright.datasets.layout.listing import is_picture, is_raster, list_files
from maskwright.datasets.layout.roles import split_roles
from maskwright.datasets.lone_masks import read_masks
from maskwright.datasets.shapes.finders import holds_drawings
from maskwright.datasets.splits.given import own_splits
from maskwright.datasets.splits.groups import group_keys, joined
from maskwright.errors import some
from maskwright.schema.bands import Bands
from maskwright.schema.catalog import DataError, DataOptions, Notes, Problem
from maskwright.schema.classes import Classes
from maskwright.schema.sample import Label, Sources
from maskwright.schema.spec import is_spec
from maskwright.volumes.opening import is_medical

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


def read_truth(
    truth: Path, predictions: Collection[Path], options: DataOptions, split: str | None, notes: Notes
) -> Truth:
    if is_spec(truth):
        return _from_data_set(truth, options, split, notes)
    files = [truth] if truth.is_file() else list_files(truth, notes)
    kind = with_series if any(map(is_medical, predictions)) or not any(map(is_picture, files)) else only_pictures
    rasters = [path for path in kind(files) if is_raster(path)]
    if options.images or _is_data_set(files, rasters, notes.root):
        return _from_data_set(truth, options, split, notes)
    rasters = [path for path in rasters if path not in predictions] or rasters
    if options.masks:
        rasters = [path for path in kind(select_all(notes.root, files, options.masks, "--masks")) if is_raster(path)]
    if split or options.split_lists:
        rasters = _in_split(rasters, files, split, options.split_lists, notes)
    found = read_masks(rasters, files, notes.root, options, notes)
    if found is None:
        message = "There are no readable masks here. For labels that are shapes, pass the whole data set."
        raise notes.stop("layout", message)
    table = found.classes(options, notes)
    groups = _groups([one.path for one in found.facts], options.group, notes)
    labels = {
        one.path: TrueLabel(Sources((), one, spacing=options.spacing), notes.name(one.path), group)
        for one, group in zip(found.facts, groups, strict=True)
    }
    return Truth(labels, table.classes, None)


def _in_split(masks: list[Path], files: list[Path], split: str | None, lists: str | None, notes: Notes) -> list[Path]:
    """All of them if no split is asked for. `lists` is the glob of --split-lists."""
    splits = own_splits({mask: Label(mask) for mask in masks}, files, lists, notes)
    if split and split not in splits.values():
        raise _no_such_split(split, sorted(set(splits.values())), notes)
    return [mask for mask in masks if not split or splits.get(mask) == split]


def _no_such_split(split: str | None, splits: Collection[str], notes: Notes) -> DataError:
    remedy = f"Choose from {some(splits)}." if splits else "Leave out --split, or pass --split-lists."
    return notes.stop("split", f"There is no split {split!r}. {remedy}")


def _groups(masks: list[Path], pattern: str | None, notes: Notes) -> list[str]:
    """For each mask, the first of its group. `pattern` is that of --group."""
    keys = group_keys(pattern, [notes.name(mask) for mask in masks], notes) if pattern else masks
    return [str(masks[first]) for first in joined(keys)]


def _is_data_set(files: list[Path], rasters: list[Path], root: Path) -> bool:
    unheard = Notes(root)
    roles = split_roles(rasters, unheard, need_masks=True)
    return bool(roles.images and (roles.masks or holds_drawings(files, root)))


def _from_data_set(root: Path, options: DataOptions, split: str | None, notes: Notes) -> Truth:
    """From then on, `notes` names files from the root of the data set's spec."""
    catalog = read_catalog(root, options, split=split or "all")
    notes.root = catalog.spec.root
    notes.assumptions += catalog.assumptions
    notes.problems += filter(_bears_on_scores, catalog.problems)
    samples = catalog.split(split) if split else catalog.samples
    if any(sample.side for sample in samples):
        raise notes.stop("split", "This data's splits are parts of its scenes. `maskwright evaluate RUN` scores those.")
    if not samples:
        raise _no_such_split(split, catalog.splits, notes)
    labels = {sample.image: TrueLabel(sample.sources, sample.name, sample.kin.unit) for sample in samples}
    return Truth(labels, catalog.classes, catalog.bands)


def _bears_on_scores(problem: Problem) -> bool:
    if problem.severity == "error":
        return bool(problem.files) or problem.kind != "classes"  # One class is enough to score.
    return problem.kind not in _ONLY_FOR_TRAINING
