"""The data's own splits: from folders, lists or file names, in that order."""

from collections import Counter
from pathlib import Path

from maskwright.datasets.layout import path_words
from maskwright.datasets.layout.globs import select
from maskwright.datasets.splits.lists import likely_lists, splits_from_lists
from maskwright.datasets.splits.names import splits_of_twins
from maskwright.schema.catalog import Notes
from maskwright.schema.mask_forms import Empty
from maskwright.schema.sample import Label
from maskwright.support.names import stem_of


def own_splits(pairs: dict[Path, Label], files: list[Path], chosen: str | None, notes: Notes) -> dict[Path, str]:
    """The split of each image that the data puts in one. `chosen` is the glob of --split-lists."""
    root = notes.root
    if chosen is not None and chosen != "none":
        by_list = splits_from_lists(pairs, select(root, files, chosen, "--split-lists"), notes)
        if not by_list:
            raise notes.stop(
                "split", f"--split-lists {chosen} names no image of a split. docs/data.md shows the forms."
            )
        return by_list

    by_folder = splits_from_folders(pairs, root)
    if _trains_on_nothing(by_folder, pairs):
        notes.assume("No image in the training folders has a label file, so the folders are not taken for splits.")
        by_folder = {}
    if len(set(by_folder.values())) > 1:
        notes.assume("The splits are the data's own, from its folder names.")
        return by_folder

    if chosen is None:
        by_list = splits_from_lists(pairs, likely_lists(pairs, files, root), notes)
        if by_list:
            return by_list

    by_name = splits_from_file_names(list(pairs))
    if by_name:
        notes.assume("The splits are the data's own, from its file names.")
        return by_name
    return by_folder


def _trains_on_nothing(splits: dict[Path, str], pairs: dict[Path, Label]) -> bool:
    """A set for anomaly detection trains on flawless parts alone, from which no class can be learned."""
    training = [pairs[image] for image, split in splits.items() if split == "train"]
    return bool(training) and all(isinstance(label.form, Empty) for label in training)


def splits_from_folders(pairs: dict[Path, Label], root: Path) -> dict[Path, str]:
    """By the image's folders, the label's folders, the name of a file of shapes (`val.json`), or a twin folder."""
    images_under = Counter(folder for image in pairs for folder in set(path_words.folders(image, root)))
    common = {folder for folder, images in images_under.items() if images == len(pairs)}
    twins = splits_of_twins(images_under)
    splits = {}
    for image, label in pairs.items():
        split = path_words.split_of_folders(image, root, common) or path_words.split_of_folders(label.path, root)
        if not split and label.shapes is not None:
            split = path_words.split_named(stem_of(label.path))
        if not split:
            nearest_first = reversed(path_words.folders(image, root))
            split = next((twins[folder] for folder in nearest_first if folder in twins), None)
        if split:
            splits[image] = split
    return splits


def splits_from_file_names(images: list[Path]) -> dict[Path, str]:
    """`01_training.tif` beside `21_test.tif`. Every name must tell a split: one `test_tube.jpg` makes none."""
    splits = {}
    for image in images:
        split = path_words.split_named(stem_of(image))
        if not split:
            return {}
        splits[image] = split
    return splits if len(set(splits.values())) > 1 else {}
