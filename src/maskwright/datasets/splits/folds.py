"""Dealing the training data into folds: whole groups, stretches of a series, or parts of scenes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from maskwright.datasets.splits import scenes
from maskwright.datasets.splits.holdout import holding_out, in_order_of_series, shuffled_groups
from maskwright.schema.catalog import Catalog
from maskwright.schema.sample import GAP, Sample

T = TypeVar("T")


def for_folds(catalog: Catalog, folds: int) -> Catalog:
    """With nothing held out but the data's own validation split. Too few files for the folds are cut into parts."""
    taken_back = (GAP,) if catalog.own_validation else ("val", GAP)
    samples = [
        replace(sample, split="train", cut=None) if sample.split in ("train", *taken_back) else sample
        for sample in catalog.samples
    ]
    training = [sample for sample in samples if sample.split == "train"]
    if scenes.can_be_cut(training) and (scenes.are_few_scenes(training) or most_folds(training) < folds):
        cut = {sample.name: sample for sample in scenes.with_cuts(training, catalog.classes, catalog.bands)}
        samples = [cut.get(sample.name, sample) for sample in samples]
    return replace(catalog, samples=tuple(samples))


def most_folds(samples: Sequence[Sample]) -> int:
    if any(sample.cut for sample in samples):
        return sum(len(cluster.parts) for cluster in scenes.clusters_of(samples))
    return sum(len(in_order_of_series(group)) for group in shuffled_groups(samples))


def deal(catalog: Catalog, folds: int) -> list[Catalog]:
    """For each fold, the training images with that fold as their validation split."""
    samples = catalog.split("train")
    if catalog.cuts:
        dealt = [scenes.holding_out(samples, fold) for fold in _deal_parts(scenes.clusters_of(samples), folds)]
    else:
        dealt = [holding_out(samples, {sample.name for sample in fold}) for fold in _deal_files(samples, folds)]
    return [replace(catalog, samples=tuple(fold)) for fold in dealt]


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


def _deal_parts(clusters: list[scenes.Cluster], folds: int) -> list[list[scenes.Cluster]]:
    """In turn, so that each class is spread over the folds."""
    if len(clusters) < folds:
        return _stretches([cluster._replace(parts=(part,)) for cluster in clusters for part in cluster.parts], folds)
    totals = np.sum([cluster.pixels for cluster in clusters], axis=0).clip(min=1)
    by_class = sorted(clusters, key=lambda cluster: int((cluster.pixels / totals).argmax()))
    return [by_class[first::folds] for first in range(folds)]


def _stretches(items: list[T], number: int) -> list[list[T]]:
    return [items[index * len(items) // number : (index + 1) * len(items) // number] for index in range(number)]
