"""Completing the data's own splits, the same way on every run."""

import hashlib
from collections import defaultdict
from dataclasses import replace

import numpy as np

from maskwright.datasets.text import fold
from maskwright.errors import count
from maskwright.schema.catalog import Notes
from maskwright.schema.sample import Sample

_SHARE = 0.15
_MOST_HELD_OUT = 200
_ENOUGH_TO_SPARE = 200


def shuffled_groups(samples: list[Sample] | tuple[Sample, ...]) -> list[list[Sample]]:
    """Groups of copies, in an order that depends on their names alone."""
    groups = defaultdict(list)
    for sample in samples:
        groups[sample.group].append(sample)

    def draw(name: str) -> bytes:
        return hashlib.sha256(fold(name).rpartition(".")[0].encode("utf-8", "replace")).digest()

    return [groups[name] for name in sorted(groups, key=draw)]


def complete_splits(samples: list[Sample], notes: Notes) -> list[Sample]:
    """Give every sample a split. Those that the data does not place have the split ""."""
    own = {sample.split for sample in samples}
    if len(own) == 1 and own != {""}:
        rename = {own.pop(): "train"}
    elif not own & {"", "train"}:
        notes.assume("There is no training split, so the validation split is trained on.")
        rename = {"val": "train"}
    else:
        rename = {"": "train"}
    samples = [replace(sample, split=rename.get(sample.split, sample.split)) for sample in samples]
    splits = {sample.split for sample in samples}
    training = [sample for sample in samples if sample.split == "train"]
    if "val" in splits:
        return samples
    if "test" in splits and len(training) < _ENOUGH_TO_SPARE:
        notes.assume("With a test split and few images, none is held back for validation.")
        return samples
    held = _hold_out(training, share=_SHARE / 3 if "test" in splits else _SHARE)
    if held:
        notes.assume(f"Held out {count(len(held), 'image')} for validation, chosen by name. Copies stay together.")
    else:
        notes.warn("split", "No image can be held out, so scores will come from training images. Label more images.")
    return [replace(sample, split="val") if sample.name in held else sample for sample in samples]


def _hold_out(samples: list[Sample], share: float) -> set[str]:
    wanted = min(max(1, round(share * len(samples))), _MOST_HELD_OUT)
    left = np.sum([sample.pixels > 0 for sample in samples], axis=0)
    groups = [(group, np.sum([s.pixels > 0 for s in group], axis=0)) for group in shuffled_groups(samples)]
    held: set[str] = set()
    seen = np.zeros(len(left), bool)
    for only_new_classes in (True, False):
        for group, present in groups:
            spare = (left[present > 0] > present[present > 0]).all() and present.any()
            useful = not only_new_classes or (present > 0)[~seen].any()
            if (
                len(held) < wanted
                and len(held) + len(group) <= len(samples) / 2
                and spare
                and useful
                and group[0].name not in held
            ):
                held.update(sample.name for sample in group)
                left, seen = left - present, seen | (present > 0)
    return held
