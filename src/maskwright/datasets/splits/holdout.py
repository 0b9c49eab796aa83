"""Completing the data's own splits, the same way on every run."""

import hashlib
from collections import defaultdict
from dataclasses import replace
from pathlib import PurePosixPath

import numpy as np

from maskwright.datasets.text import fold
from maskwright.errors import count
from maskwright.schema.catalog import Notes
from maskwright.schema.sample import Sample
from maskwright.support.names import suffix_of

_SHARE = 0.15
_SHARE_BESIDE_A_TEST_SPLIT = _SHARE / 3
"""Smaller, because the final score then comes from the test split."""
_MOST_HELD_OUT = 200
_ENOUGH_TO_SPARE = 200
"""With a test split, fewer training images than this are all trained on."""
_UNPLACED = ""


def shuffled_groups(samples: list[Sample] | tuple[Sample, ...]) -> list[list[Sample]]:
    """Groups of copies, in an order that depends on their names alone."""
    groups = defaultdict(list)
    for sample in samples:
        groups[sample.group].append(sample)
    return [groups[name] for name in sorted(groups, key=_hash_without_suffix)]


def _hash_without_suffix(name: str) -> bytes:
    stem = fold(name).removesuffix(fold(suffix_of(PurePosixPath(name))))
    return hashlib.sha256(stem.encode("utf-8", "replace")).digest()


def complete_splits(samples: list[Sample], notes: Notes) -> list[Sample]:
    """Give every sample a split. Those that the data does not place have the split ""."""
    trained = split_to_train_on({sample.split for sample in samples}, notes)
    samples = [replace(sample, split="train") if sample.split == trained else sample for sample in samples]
    splits = {sample.split for sample in samples}
    if "val" in splits:
        return samples
    training = [sample for sample in samples if sample.split == "train"]
    if "test" in splits and len(training) < _ENOUGH_TO_SPARE:
        notes.assume("With a test split and few images, none is held back for validation.")
        return samples
    held = hold_out(training, share=_SHARE_BESIDE_A_TEST_SPLIT if "test" in splits else _SHARE)
    if held:
        notes.assume(f"Held out {count(len(held), 'image')} for validation, chosen by name. Copies stay together.")
    else:
        notes.warn("split", "No image can be held out, so scores will come from training images. Label more images.")
    return [replace(sample, split="val") if sample.name in held else sample for sample in samples]


def split_to_train_on(splits: set[str], notes: Notes) -> str:
    """The split that joins `train`: the only one, even `test`; `val` if nothing else is left; or the unplaced."""
    if len(splits) == 1:
        return next(iter(splits))
    if "train" in splits or _UNPLACED in splits:
        return _UNPLACED
    notes.assume("There is no training split, so the validation split is trained on.")
    return "val"


def hold_out(samples: list[Sample], share: float) -> set[str]:
    """The names of about `share` of the samples, and never more than half, in whole groups of copies.

    Groups that bring a new class to validation are taken first, so that a rare class gets a score.
    """
    wanted = min(max(1, round(share * len(samples))), _MOST_HELD_OUT)
    groups = [(group, _images_by_class(group)) for group in shuffled_groups(samples)]
    in_all = _images_by_class(samples)
    in_validation = np.zeros_like(in_all)
    held: set[str] = set()
    for needs_a_new_class in (True, False):
        for group, in_group in groups:
            if len(held) >= wanted:
                return held
            if group[0].name in held or len(held) + len(group) > len(samples) / 2:
                continue
            if needs_a_new_class and not in_group[in_validation == 0].any():
                continue
            if can_be_spared(in_group, in_training=in_all - in_validation):
                held.update(sample.name for sample in group)
                in_validation += in_group
    return held


def can_be_spared(in_group: np.ndarray, in_training: np.ndarray) -> bool:
    """Whether a group has labels, and leaves an image of each of its classes behind. Both count images by class.

    [1, 1] can be spared from [5, 2], but not from [5, 1].
    """
    present = in_group > 0
    return bool(present.any() and (in_training[present] > in_group[present]).all())


def _images_by_class(samples: list[Sample]) -> np.ndarray:
    return np.sum([sample.pixels > 0 for sample in samples], axis=0)
