"""Holding out parts of a few scenes, where no whole file can be spared."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from maskwright.datasets.splits.cutting import coarse_classes, cut_scene, stride_of
from maskwright.schema.bands import Bands
from maskwright.schema.classes import Classes
from maskwright.schema.cut import Cut
from maskwright.schema.sample import GAP, Digest, Sample
from maskwright.schema.scores import LEAST_GROUPS

_MOST_FILES = 12
_LEAST_SIDE = 64
_LEAST_SIDE_OF_SCENES = 768
"""A smaller picture with no place on the map is one of a kind of pictures, and says most if it is held out whole."""
_SHARE_OF_BLOCKS = 0.2
_SHARE_OF_REGIONS = 0.3
_MOST_REGIONS_OF_A_CLASS = 40
_LEAST_SHARE_KEPT = 0.2
"""Of each class's pixels, for training."""


class Cluster(NamedTuple):
    """Parts of one scene that are held out together."""

    group: str
    parts: tuple[int, ...]
    pixels: np.ndarray


def can_be_cut(samples: Sequence[Sample]) -> bool:
    are_large = all(min(sample.height, sample.width) >= _LEAST_SIDE and not sample.scan for sample in samples)
    return len(samples) <= _MOST_FILES and are_large


def are_few_scenes(samples: Sequence[Sample]) -> bool:
    """Too few for an interval, so that holding out one of them would say less than parts of all."""
    are_scenes = all(sample.footprint or sample.window.area >= _LEAST_SIDE_OF_SCENES**2 for sample in samples)
    return are_scenes and len({sample.kin.unit for sample in samples}) < LEAST_GROUPS and can_be_cut(samples)


def with_cuts(samples: Sequence[Sample], classes: Classes, bands: Bands) -> list[Sample]:
    """Each scene in parts. A file that shows the same ground or picture as an earlier one shares its cut, or waits."""
    done: dict[str, Sample] = {}
    for sample in sorted(samples, key=lambda sample: -sample.pixels.sum()):
        twins = [one for one in done.values() if one.cut and _show_the_same(one, sample)]
        if twins:
            is_alike = len(twins) == 1 and _have_the_same_labels(twins[0], sample)
            sample = replace(sample, cut=twins[0].cut, group=twins[0].group) if is_alike else replace(sample, split=GAP)
        elif sample.pixels.any():
            cut = cut_scene(coarse_classes(sample, classes, bands), stride_of(sample))
            sample = replace(sample, cut=cut, group=sample.name)
        done[sample.name] = sample
    return [done[sample.name] for sample in samples]


def _show_the_same(one: Sample, other: Sample) -> bool:
    return one.kin.original == other.kin.original or one.name in other.kin.overlaps


def _have_the_same_labels(one: Sample, other: Sample) -> bool:
    """As two dates of one place have."""
    return one.window == other.window and Digest.parse(one.digest).label == Digest.parse(other.digest).label


def clusters_of(samples: Sequence[Sample]) -> list[Cluster]:
    """In an order that is random, and the same on every run."""
    classes = len(samples[0].pixels)
    found = []
    for group, cut in _cuts_by_group(samples).items():
        cells = cut.part_of_cells.astype(np.int64) * (classes + 1) + cut.class_of_cells + 1
        counts = np.bincount(cells.ravel(), minlength=(cut.parts + 1) * (classes + 1)).reshape(-1, classes + 1)
        found += [Cluster(group, parts, counts[list(parts), 1:].sum(0) * cut.stride**2) for parts in cut.clusters]
    return [found[index] for index in np.random.RandomState(0).permutation(len(found))]


def _cuts_by_group(samples: Sequence[Sample]) -> dict[str, Cut]:
    return {sample.group: sample.cut for sample in sorted(samples, key=lambda one: one.name) if sample.cut}


def holding_out(samples: Sequence[Sample], clusters: Sequence[Cluster]) -> list[Sample]:
    parts: dict[str, tuple[int, ...]] = defaultdict(tuple)
    for cluster in clusters:
        parts[cluster.group] += cluster.parts
    return [replace(one, cut=one.cut.holding_out(parts[one.group])) if one.cut else one for one in samples]


def choose_clusters(samples: Sequence[Sample]) -> list[Cluster]:
    """A share of the blocks, and of each class's regions. Each class stays in training, and is held out if it can be."""
    clusters, cuts = clusters_of(samples), _cuts_by_group(samples)
    totals = np.sum([cluster.pixels for cluster in clusters], axis=0)
    left = {group: cut.apart_from(()).pixels(len(totals)) for group, cut in cuts.items()}
    chosen: list[Cluster] = []

    def take(candidates: Sequence[Cluster], wanted: int) -> None:
        for cluster in candidates:
            taken = tuple(part for one in chosen if one.group == cluster.group for part in one.parts)
            if not wanted or cluster.parts[0] in taken:
                continue
            then = left | {cluster.group: cuts[cluster.group].apart_from(taken + cluster.parts).pixels(len(totals))}
            if (sum(then.values()) >= _LEAST_SHARE_KEPT * totals).all():
                left.update(then)
                chosen.append(cluster)
                wanted -= 1

    blocks = [cluster for cluster in clusters if cuts[cluster.group].kind == "block"]
    regions = [cluster for cluster in clusters if cuts[cluster.group].kind == "region"]
    take(blocks, max(1, round(_SHARE_OF_BLOCKS * len(blocks))))
    for index in np.flatnonzero(totals).tolist():
        of_class = [cluster for cluster in regions if cluster.pixels.argmax() == index]
        take(of_class, min(round(_SHARE_OF_REGIONS * len(of_class)), _MOST_REGIONS_OF_A_CLASS))
        if not any(cluster.pixels[index] for cluster in chosen):
            take([cluster for cluster in clusters if cluster.pixels[index]], 1)
    return chosen


def describe_parts(samples: Sequence[Sample]) -> str:
    cuts = _cuts_by_group(samples).values()
    held, parts = sum(len(cut.held_out) for cut in cuts), sum(cut.parts for cut in cuts)
    gap = max(cut.gap * cut.stride for cut in cuts)
    if not gap:
        return f"Held out {held:,} of {parts:,} whole polygons or strokes for validation."
    return f"Held out {held:,} of {parts:,} blocks for validation, with a gap of {gap:,} pixels that is not trained on."
