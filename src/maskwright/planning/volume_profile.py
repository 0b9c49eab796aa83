"""Summing up volumes for the planner, from their scans alone."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations

import numpy as np

from maskwright.planning.draft import Reasons
from maskwright.planning.profile import class_shares, named_sides
from maskwright.schema.catalog import Catalog
from maskwright.schema.classes import Classes
from maskwright.schema.profile import Profile, Size, VolumeProfile
from maskwright.schema.volume import NEIGHBOURS, Scan, VolumeSpec

_NEARLY_EVERY = 0.85
_APART = 0.25
"""Of the sum of two classes' deviations, by how much their centres must differ."""
_MIDDLE = -1
"""In place of a class: the middle of the volume."""
_MOST_CLASSES_COMPARED = 200


def profile_of_volumes(catalog: Catalog, spec: VolumeSpec, reasons: Reasons) -> Profile:
    training, validation = ([one.scan for one in catalog.split(name) if one.scan] for name in ("train", "val"))
    zoom = min(spec.usual_spacing) / min(spec.spacing)
    return Profile(
        sizes=_sizes(training, spec),
        validation_sizes=_sizes(validation, spec),
        may_refit=not catalog.own_validation,
        shares=class_shares(catalog),
        thickness=tuple(width and width * zoom for width in catalog.thickness),
        upright=None,
        imagery="grey",
        bands=len(catalog.bands.chosen) * (NEIGHBOURS if spec.in_slices else 1),
        named_sides=named_sides(catalog),
        has_objects=catalog.objects is not None,
        reasons=reasons,
        volume=VolumeProfile(
            spec=spec,
            shapes=tuple(map(spec.prepared_shape, training)),
            validation_cases=len(validation),
            keeps_a_side=class_that_keeps_a_side(training, catalog.classes),
        ),
    )


def _sizes(scans: Sequence[Scan], spec: VolumeSpec) -> tuple[Size, ...]:
    shapes = map(spec.prepared_shape, scans)
    if not spec.in_slices:
        return tuple((slices * rows, columns) for slices, rows, columns in shapes)
    return tuple((rows, columns) for slices, rows, columns in shapes for _ in range(slices))


def class_that_keeps_a_side(scans: Sequence[Scan], classes: Classes) -> str | None:
    """Few volumes soon seem to show one. That only costs the mirror, where missing one would swap left and right."""
    sides = defaultdict(list)
    for scan in scans:
        indices = classes.lookup(np.array([code for code, _, _ in scan.across], np.int64)).tolist()
        places = {index: (mean, spread) for index, (_, mean, spread) in zip(indices, scan.across, strict=True)}
        compared = [index for index in sorted(places) if index >= 0][:_MOST_CLASSES_COMPARED]
        for first, second in combinations([_MIDDLE, *compared], 2):
            mean, spread = places[second]
            other_mean, other_spread = (0.5, spread) if first == _MIDDLE else places[first]
            is_apart = abs(mean - other_mean) > _APART * (spread + other_spread)
            sides[first, second].append(np.sign(mean - other_mean) * is_apart)

    for (_, second), signs in sides.items():
        if max(signs.count(1), signs.count(-1)) >= _NEARLY_EVERY * len(signs) and len(signs) >= min(3, len(scans)):
            return classes.names[second]
    return None
