"""The validation split and the folds, chosen the same way on every run, and the samples that `--split` names."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import PurePosixPath
from typing import TypeVar

import numpy as np

from maskwright.data import notes
from maskwright.data.splits import spatial
from maskwright.data.splits.leakage import seen_among, which_are_seen
from maskwright.data.text import fold
from maskwright.errors import FileError, MaskwrightError, count, some
from maskwright.io.sides import with_cut
from maskwright.schema.catalog import Catalog
from maskwright.schema.classes import Classes
from maskwright.schema.metrics import MIN_GROUPS
from maskwright.schema.run_record import DataRecord
from maskwright.schema.sample import GAP, SPLITS, Sample
from maskwright.schema.spec import Bands
from maskwright.schema.splits import ImageFingerprint
from maskwright.support.console import say
from maskwright.support.files import suffix_of

_FRACTION = 0.15
_FRACTION_BESIDE_A_TEST_SPLIT = _FRACTION / 3
"""Smaller, because the final score then comes from the test split."""
_FRACTION_OF_NEW = 0.3
"""At most, in fine-tuning, where the new images are what there is to learn from."""
_MAX_HELD_OUT = 200
_ENOUGH_TO_SPARE = 200
"""With a test split, fewer training images than this are all trained on."""
_MIN_GOOD_TO_SPARE = 10
_MIN_OF_WANTED = 1 / 3
_MAX_OF_WANTED = 1.5
"""If whole groups give less or more than these, the ends of series are held out."""
_GAP_PER_END = 1 / 4
"""The frames before the end of a series that are not trained on, for each that is held out."""
_MIN_FRACTION_LEFT = 1 / 3
_UNPLACED = ""
NO_VALIDATION = "With a test split and little training data, none is held back for validation."
T = TypeVar("T")


def shuffled_groups(samples: Sequence[Sample]) -> list[list[Sample]]:
    """In an order that depends on their names alone."""
    groups = defaultdict(list)
    for sample in samples:
        groups[sample.group].append(sample)
    return [groups[name] for name in sorted(groups, key=_hash_without_suffix)]


def _hash_without_suffix(name: str) -> bytes:
    stem = fold(name).removesuffix(fold(suffix_of(PurePosixPath(name))))
    return hashlib.sha256(stem.encode("utf-8", "replace")).digest()


def complete_splits(samples: list[Sample], classes: Classes, bands: Bands, fewest: int = 0) -> list[Sample]:
    """Give every sample a split. Those that the data does not place have the split "". Under `fewest`, none is held out."""
    stated = {sample.split for sample in samples}
    trained = split_to_train_on(stated)
    if trained == "val" and len(stated) > 1:
        notes.assume("There is no training split, so the validation split is trained on.")
    samples = [replace(sample, split="train") if sample.split == trained else sample for sample in samples]
    splits = {sample.split for sample in samples}
    if "val" in splits:
        return samples
    training = [sample for sample in samples if sample.split == "train"]
    if "test" in splits and len(training) < _ENOUGH_TO_SPARE:
        notes.assume(NO_VALIDATION)
        return samples
    if len(training) < fewest and not spatial.are_few_scenes(training):
        notes.warn(
            "split",
            f"All good images are trained on, so false alarms cannot be scored. That needs {fewest} good images.",
        )
        return samples

    whole_groups = partial(
        _with_groups_held_out, fraction=_FRACTION_BESIDE_A_TEST_SPLIT if "test" in splits else _FRACTION
    )
    parts = partial(_with_parts_held_out, classes=classes, bands=bands)
    for way in (parts, whole_groups) if spatial.are_few_scenes(training) else (whole_groups, parts):
        placed = {sample.name: sample for sample in way(training)}
        if placed:
            return [placed.get(sample.name, sample) for sample in samples]
    noun = samples[0].noun
    notes.warn("split", f"No {noun} can be held out, so scores will come from training {noun}s. Label more {noun}s.")
    return samples


def with_good_for_training(samples: list[Sample], classes: Classes, bands: Bands) -> list[Sample]:
    """For anomaly detection: as `complete_splits`, but images with an anomaly are only ever scored.

    So are the good images of their groups, unless those are most of the good ones, as in a video of the line.
    """
    trained = {"train", split_to_train_on({sample.split for sample in samples})}
    defective = {one.name: replace(one, split="val") for one in samples if one.has_anomaly and one.split in trained}
    others = [sample for sample in samples if sample.name not in defective]
    if not any(sample.split in trained for sample in others):
        raise notes.stop("layout", "--anomaly learns from good images, and there is none to train on. Add some.")
    if defective:
        notes.assume(
            f"Held out all {count(len(defective), 'image')} with a defect. They are scored, and never learned."
        )
    groups, good = {one.group for one in defective.values()}, [one for one in others if one.split in trained]
    related = {one.name: replace(one, split="val") for one in good if one.group in groups}
    if 0 < len(related) <= len(good) / 2:
        notes.assume(f"Also held out {count(len(related), 'good image')} of the same groups.")
        defective, others = defective | related, [one for one in others if one.name not in related]
    placed = {sample.name: sample for sample in complete_splits(others, classes, bands, _MIN_GOOD_TO_SPARE)} | defective
    return [placed[sample.name] for sample in samples]


def _with_parts_held_out(samples: list[Sample], classes: Classes, bands: Bands) -> list[Sample]:
    """Empty if none can be."""
    if not spatial.can_be_cut(samples) or not any(sample.pixels.any() for sample in samples):
        return []
    cut = spatial.with_cuts(samples, classes, bands)
    chosen = spatial.choose_clusters(cut)
    if not chosen:  # Each block has the last of some rare class, as in a scene of many fields.
        cut = spatial.with_cuts(samples, classes, bands, by_region=True)
        chosen = spatial.choose_clusters(cut)
        if len(chosen) < MIN_GROUPS:
            return []
    samples = spatial.holding_out(cut, chosen)
    notes.assume(spatial.describe_parts(samples))
    waiting = [sample.name for sample in samples if sample.split == GAP]
    if waiting:
        notes.assume(f"Not scored, and trained on only in the refit, for overlapping another scene: {some(waiting)}.")
    return samples


def _with_groups_held_out(samples: list[Sample], fraction: float) -> list[Sample]:
    """Or else the ends of series. Empty if neither can be."""
    held, noun = hold_out(samples, fraction), samples[0].noun
    least = _MIN_OF_WANTED * _wanted(samples, fraction)
    if len(held) < least or _cost_too_much(held, samples):
        placed = _with_ends_held_out(samples, _wanted(samples, fraction))
        ends, gap = (sum(sample.split == split for sample in placed) for split in ("val", GAP))
        if ends > len(held) or ends >= least:
            after = f", after a gap of {count(gap, noun)}" if gap else ""
            notes.assume(f"Held out {count(ends, noun)} for validation, at the end of each series or mosaic{after}.")
            return placed
    if not held:
        return []
    notes.assume(
        f"Held out {count(len(held), noun)} for validation, chosen by name. Duplicates and groups stay together."
    )
    return holding_out(samples, held)


def _cost_too_much(held: Collection[str], samples: list[Sample]) -> bool:
    """Whole groups do if they are far over the usual fraction, or if training loses one of only a few series."""
    has_series = any(sample.membership.place is not None for sample in samples if sample.name in held)
    are_few = len({sample.group for sample in samples}) < MIN_GROUPS
    return len(held) > _MAX_OF_WANTED * _FRACTION * len(samples) or (has_series and are_few)


def _human_made(groups: list[list[Sample]]) -> list[list[Sample]]:
    """If there are any, since a score on predictions would flatter."""
    return [group for group in groups if not any(sample.is_model_made for sample in group)] or groups


def _with_ends_held_out(samples: list[Sample], wanted: int) -> list[Sample]:
    """Each series or mosaic gives in proportion to its length, unless training cannot spare its end."""
    groups = _human_made([group for group in shuffled_groups(samples) if len(in_order_of_series(group)) > 1])
    left = sum(map(len, groups))
    for group in sorted(groups, key=len, reverse=True):
        end, gap = _end_of_series(group, math.ceil(wanted * len(group) / left))
        left -= len(group)
        placed = [replace(one, split=GAP) if one.name in gap else one for one in samples]
        placed = holding_out(placed, end)
        if any(one.pixels.any() for one in group if one.name in end) and _has_enough_left(placed):
            samples, wanted = placed, wanted - len(end)
    return samples


def _end_of_series(group: list[Sample], wanted: int) -> tuple[set[str], set[str]]:
    """The names of its end, which is at most half of it, and of the gap before. A mosaic's gap is what overlaps its end."""
    rest = in_order_of_series(group)
    length = len(rest)
    end: set[str] = set()
    while len(end) < wanted and len(end) + len(rest[-1]) <= len(group) / 2:
        end.update(sample.name for sample in rest.pop())
    gap = 0 if group[0].footprint else min(math.ceil(_GAP_PER_END * (length - len(rest))), len(rest) - 1)
    return end, {sample.name for copies in rest[len(rest) - gap :] for sample in copies}


def holding_out(samples: Sequence[Sample], held: Collection[str]) -> list[Sample]:
    """These names become validation images, and those that overlap them lie in the gap."""

    def split_of(sample: Sample) -> str:
        if sample.name in held:
            return "val"
        return sample.split if sample.membership.overlaps.isdisjoint(held) else GAP

    return [
        sample if (split := split_of(sample)) == sample.split else replace(sample, split=split) for sample in samples
    ]


def _has_enough_left(samples: list[Sample]) -> bool:
    training = [sample for sample in samples if sample.split == "train"]
    keeps_classes = bool(training) and np.array_equal(_images_by_class(training) > 0, _images_by_class(samples) > 0)
    return keeps_classes and len(training) >= _MIN_FRACTION_LEFT * len(samples)


def in_order_of_series(group: Sequence[Sample]) -> list[list[Sample]]:
    """Its images, each with its copies. A group that is no series or mosaic cannot be parted, and is one item."""
    if any(sample.membership.place is None for sample in group):
        return [list(group)]
    by_original = defaultdict(list)
    for sample in sorted(group, key=lambda sample: sample.membership.place or 0):
        by_original[sample.membership.original].append(sample)
    return list(by_original.values())


def _wanted(samples: list[Sample], fraction: float) -> int:
    return min(max(1, round(fraction * len(samples))), _MAX_HELD_OUT)


def split_to_train_on(splits: set[str]) -> str:
    """The split that joins `train`: the only one, even `test`; `val` if nothing else is left; or the unplaced."""
    if len(splits) == 1:
        return next(iter(splits))
    return _UNPLACED if "train" in splits or _UNPLACED in splits else "val"


def hold_out(samples: list[Sample], fraction: float) -> set[str]:
    """The names of about `fraction` of the samples, and never more than half, in whole groups.

    Groups that bring a new class to validation are taken first, so that a rare class gets a score.
    """
    wanted = _wanted(samples, fraction)
    groups = shuffled_groups(samples)
    groups.sort(key=lambda group: max(len(group), _MAX_OF_WANTED * wanted))  # Large ones last, smallest first.
    groups = _human_made(groups)
    in_all = _images_by_class(samples)
    in_validation = np.zeros_like(in_all)
    held: set[str] = set()
    for needs_a_new_class in (True, False):
        for group in groups:
            if len(held) >= wanted:
                return held
            if needs_a_new_class and in_validation[in_all > 0].all():
                break
            comes_no_nearer = bool(held) and len(held) + len(group) / 2 > wanted
            if group[0].name in held or comes_no_nearer or len(held) + len(group) > len(samples) / 2:
                continue
            in_group = _images_by_class(group)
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
    return (np.array([sample.pixels for sample in samples]) > 0).sum(0)


def as_in_run(sample: Sample, record: DataRecord) -> Sample:
    """In the split that it had in the run, and cut as it was."""
    cut = record.cuts.get(sample.name)
    if cut and not cut.fits(sample.window):
        raise FileError(sample.image, "has another size than the run trained on. Put the earlier file back.")
    return with_cut(replace(sample, split=record.splits.get(sample.name, sample.split)), cut)


def with_held_out(record: DataRecord, catalog: Catalog) -> Catalog:
    """With the images and parts held out that the run held out. Another release may choose others."""

    def is_our_choice(sample: Sample) -> bool:
        return {sample.split, record.splits.get(sample.name)} <= set(Catalog.REFITTED)

    if catalog.own_validation:
        return catalog
    return replace(catalog, samples=tuple(as_in_run(s, record) if is_our_choice(s) else s for s in catalog.samples))


def with_unseen_held_out(catalog: Catalog, seen: Sequence[ImageFingerprint]) -> Catalog:
    """For fine-tuning: with a validation split of groups that the starting weights have not trained on, if there are any."""
    own = list(catalog.split(*Catalog.REFITTED))
    if catalog.own_validation or catalog.cuts or not seen_among(catalog.split("val"), catalog, seen):
        return catalog
    known = {one.group for one, is_seen in zip(own, which_are_seen(own, catalog, seen), strict=True) if is_seen}
    unseen = [sample for sample in own if sample.group not in known]
    held = hold_out(unseen, min(_wanted(own, _FRACTION) / len(unseen), _FRACTION_OF_NEW)) if unseen else set()
    if not held:
        say(
            "  warning: --init has trained on these images or related ones, so none can give a held-out score. Add new ones."
        )
        return catalog
    say(
        f"  --init has trained on some of those, so {count(len(held), own[0].noun)} that it has not seen are held out instead."
    )
    return catalog.with_changed(holding_out([replace(one, split="train") for one in own], held))


def for_folds(catalog: Catalog, folds: int) -> Catalog:
    """With nothing held out but the data's own validation split. Too few files for the folds are cut into parts."""
    taken_back = ("train", GAP) if catalog.own_validation else Catalog.REFITTED
    kept = set(never_learned(catalog))
    samples = [
        with_cut(replace(sample, split="train"), None) if sample.split in taken_back and sample not in kept else sample
        for sample in catalog.samples
    ]
    training = [sample for sample in samples if sample.split == "train"]
    if spatial.can_be_cut(training) and (spatial.are_few_scenes(training) or max_folds(training) < folds):
        cut = {sample.name: sample for sample in spatial.with_cuts(training, catalog.classes, catalog.bands)}
        samples = [cut.get(sample.name, sample) for sample in samples]
    return replace(catalog, samples=tuple(samples))


def never_learned(catalog: Catalog) -> tuple[Sample, ...]:
    """The defective images that anomaly detection holds out, with their groups. Each is scored in one fold."""
    held = catalog.split("val") if catalog.options.anomaly else ()
    groups = {one.group for one in held if one.has_anomaly}
    return tuple(one for one in held if one.group in groups)


def max_folds(samples: Sequence[Sample]) -> int:
    if any(sample.cut for sample in samples):
        return sum(len(cluster.parts) for cluster in spatial.clusters_of(samples))
    return sum(len(in_order_of_series(group)) for group in shuffled_groups(samples))


def deal(catalog: Catalog, folds: int) -> list[Catalog]:
    """For each fold, the training images with that fold as their validation split."""
    samples = catalog.split("train")
    if catalog.cuts:
        dealt = [spatial.holding_out(samples, fold) for fold in _deal_parts(spatial.clusters_of(samples), folds)]
    else:
        dealt = [holding_out(samples, {sample.name for sample in fold}) for fold in _deal_files(samples, folds)]
    defective = never_learned(catalog)
    return [replace(catalog, samples=(*fold, *defective[index::folds])) for index, fold in enumerate(dealt)]


def _deal_files(samples: Sequence[Sample], folds: int) -> list[list[Sample]]:
    """Folds of about one size. A series is parted only if there are too few groups."""
    groups = shuffled_groups(samples)
    if len(groups) < folds:
        in_order = [copies for group in groups for copies in in_order_of_series(group)]
        return [[sample for copies in stretch for sample in copies] for stretch in _stretches(in_order, folds)]
    dealt: list[list[Sample]] = [[] for _ in range(folds)]
    for group in sorted(groups, key=len, reverse=True):
        min(dealt, key=len).extend(group)
    return dealt


def _deal_parts(clusters: list[spatial.Cluster], folds: int) -> list[list[spatial.Cluster]]:
    """In turn, so that each class is spread over the folds."""
    if len(clusters) < folds:
        return _stretches([cluster._replace(parts=(part,)) for cluster in clusters for part in cluster.parts], folds)
    totals = np.sum([cluster.pixels for cluster in clusters], axis=0).clip(min=1)
    by_class = sorted(clusters, key=lambda cluster: int((cluster.pixels / totals).argmax()))
    return [by_class[first::folds] for first in range(folds)]


def _stretches(items: list[T], number: int) -> list[list[T]]:
    return [items[index * len(items) // number : (index + 1) * len(items) // number] for index in range(number)]


def samples_of(catalog: Catalog, split: str) -> tuple[Sample, ...]:
    """Those of one split, under any of its usual names. `all` is every sample that has a label."""
    split = SPLITS.get(split, split)
    samples = (
        tuple(sample for sample in catalog.samples if sample.has_label) if split == "all" else catalog.split(split)
    )
    if not samples:
        choices = [name for name in catalog.splits if name]
        raise MaskwrightError(f"{catalog.root} has no split {split!r}. Choose from {some([*choices, 'all'])}.")
    return samples


def held_out_split(catalog: Catalog) -> str:
    """The split that says most about new images."""
    return next((split for split in ("test", "val") if catalog.split(split)), "all")
