"""Which files are split lists, and the splits that they give together."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from maskwright.datasets.layout import path_words
from maskwright.datasets.layout.listing import is_raster
from maskwright.datasets.splits.list_forms import Section, read_split_list
from maskwright.datasets.splits.lookup import ImageLookup
from maskwright.datasets.splits.names import SPLIT_WORDS, split_hint, splits_of_twins
from maskwright.datasets.text import TABLE_SUFFIXES, TREE_SUFFIXES, fold
from maskwright.errors import FileError, count, some
from maskwright.schema.catalog import Notes
from maskwright.schema.sample import Label

_SUFFIXES = (".txt", ".lst", ".list", *TABLE_SUFFIXES, *TREE_SUFFIXES)
_SUFFIXES_WITH_ANY_STEM = (*TABLE_SUFFIXES, ".yaml", ".yml")


def likely_lists(pairs: dict[Path, Label], files: list[Path], root: Path) -> list[Path]:
    """The files to try as split lists. Those in a folder such as `ImageSets/Segmentation` displace all others."""
    labels = {label.path for label in pairs.values()}
    picture_stems = {path.stem for path in files if is_raster(path)}
    others = (path for path in files if path not in labels and path.stem not in picture_stems)
    lists = [path for path in others if may_list_splits(path, root)]
    for_segmentation = [path for path in lists if "segmentation" in path_words.words_in_folders(path, root)]
    return for_segmentation or lists


def may_list_splits(path: Path, root: Path) -> bool:
    """`val_ids.txt` and `splits.json` may, and so may any table or YAML file at most one folder deep."""
    suffix = path.suffix.lower()
    if suffix not in _SUFFIXES:
        return False
    if split_hint(path.stem) or "split" in fold(path.stem):
        return True
    return suffix in _SUFFIXES_WITH_ANY_STEM and len(path_words.folders(path, root)) <= 1


def splits_from_lists(pairs: dict[Path, Label], lists: list[Path], notes: Notes) -> dict[Path, str]:
    """The split of each listed image. Beside a list for training, the other images get the split `unlisted`."""
    if not lists:
        return {}
    lookup = ImageLookup(pairs, notes.root)
    twins = splits_of_twins(path.stem for path in lists)
    splits_by_image: dict[Path, set[str]] = defaultdict(set)
    used = []
    for path in lists:
        file_split = path_words.split_named(path.stem) or twins.get(path.stem)
        placements = _read_and_report(path, file_split, lookup, notes)
        if placements:
            used.append(path)
        for image, split in placements:
            splits_by_image[image].add(split)
    if not used:
        return {}

    shown = some(map(notes.name, used))
    in_two_splits = sorted(image for image, splits in splits_by_image.items() if len(splits) > 1)
    if in_two_splits:
        remedy = "Choose lists with --split-lists GLOB, or use none with --split-lists none."
        raise notes.stop("split", f"{shown} put these images in two splits. {remedy}", *in_two_splits)
    notes.consulted.update(used)
    notes.assume(f"The splits are the data's own, from {shown}.")

    splits = {image: split for image, (split,) in splits_by_image.items()}
    unlisted = [image for image in pairs if image not in splits]
    if unlisted and "train" in splits.values():
        notes.warn("split", f"{count(len(unlisted), 'labelled image')} in no split list will not be used.", *unlisted)
        splits |= dict.fromkeys(unlisted, "unlisted")
    return splits


class _Placement(NamedTuple):
    image: Path
    split: str


def _read_and_report(path: Path, file_split: str | None, lookup: ImageLookup, notes: Notes) -> list[_Placement]:
    """What one list says. That `train.txt` is of no use is reported; `metadata.csv` was only tried."""
    is_named_as_a_list = file_split is not None or "split" in fold(path.stem)
    try:
        sections = read_split_list(path, file_split)
    except FileError as error:
        if is_named_as_a_list:
            notes.error("split", f"This split list {error.cause}", path)
        return []
    strange = [s.split for s in sections if s.split not in SPLIT_WORDS and _names_an_image(s, lookup)]
    if strange:
        message = (
            f"No split is called {some(map(repr, strange))}, so those rows are not used. Write train, val or test."
        )
        notes.warn("split", message, path)
    sections = [section for section in sections if section.split in SPLIT_WORDS]
    placements, unknown = _look_up(sections, path, lookup, notes, may_start_with_a_header=file_split is not None)
    if placements and unknown:
        notes.warn("split", f"No labelled image fits {count(len(unknown), 'name')} here: {some(unknown)}.", path)
    if not placements and not strange and is_named_as_a_list:
        notes.warn("split", "This looks like a split list, but names no labelled image. It is not used.", path)
    return placements


def _names_an_image(section: Section, lookup: ImageLookup) -> bool:
    return any(fits for _, fits in lookup.best_column(section.rows))


def _look_up(
    sections: list[Section], path: Path, lookup: ImageLookup, notes: Notes, *, may_start_with_a_header: bool
) -> tuple[list[_Placement], list[str]]:
    """The images that a list names, and the names in it that fit none."""
    placements: list[_Placement] = []
    unknown = []
    for section in sections:
        for place, (cell, fits) in enumerate(lookup.best_column(section.rows)):
            if len(fits) > 1:
                raise notes.stop("split", f"{cell!r} could be several images. List it with its folder.", path, *fits)
            images = fits or lookup.in_folder(cell)
            placements += [_Placement(image, section.split) for image in images]
            may_be_the_header = may_start_with_a_header and place == 0
            if not images and not may_be_the_header:
                unknown.append(cell)
    return placements, unknown
