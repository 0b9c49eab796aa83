"""Planning for volumes: their resampling and profile, and the patches of a 3-D network."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import combinations

import numpy as np
from pydantic import ValidationError

from maskwright.io.codes import lookup
from maskwright.models.families import family_of
from maskwright.planning.augmentation import for_passes
from maskwright.planning.inputs import Draft, Overhead, PlannerInput, Reasons, usable
from maskwright.planning.profile import class_fractions, named_sides
from maskwright.planning.stages import (
    fill_time,
    forward_seconds,
    grow_batch,
    less_validation,
    plan_validation,
    wants_refit,
)
from maskwright.schema.catalog import Catalog
from maskwright.schema.classes import Classes
from maskwright.schema.plan import ModelSpec, Stage
from maskwright.schema.profile import Profile, Size, VolumeProfile
from maskwright.schema.request import Request
from maskwright.schema.volume import (
    AIR,
    NEAR_CUBIC,
    NEIGHBOURS,
    Intensities,
    Scan,
    Shape3,
    Spacing,
    VolumeSpec,
    show_spacing,
    thick_axes_of,
    usual_spacing,
)

_VOXELS_PER_SECOND = 2_800
_PIXELS_PER_SECOND = 170
"""Of the budget on a laptop: how large a volume, or a slice, can be learned in that time."""
_VOXELS_IN_ANY_TIME = 650_000
"""Both come to about twenty patches. A patch that shows less takes other tissue for the organs."""
_MIN_WIDTH = 5
"""In voxels, of the thinnest class, when they are made larger."""
_WORTH_RESAMPLING = 1.15
_CLIPPED_PERCENT = 0.5
_MIN_CT_DEVIATION = 20.0
_CT_REACH = 3
"""Deviations on either side of the mean that are never clipped."""
_WHOLE_CT_RANGE = Intensities(low=-1000, high=1000, mean=0, std=500)
_PREFIX = "model.volume."
_NEARLY_EVERY = 0.85
_APART = 0.25
"""Of the sum of two classes' deviations, by how much their centres must differ."""
_MIDDLE = -1
"""In place of a class: the middle of the volume."""
_MAX_CLASSES_COMPARED = 200
_MIN_PATCH = 32**3
_MAX_PATCH_ON_CPU = 96**3
_MAX_PATCH_ON_GPU = 128**3
_MAX_PATCH_VALUES = 10 << 20
"""Voxels times classes and bands, on a CPU. A step holds about eight float32 copies."""
_MAX_TILE_VALUES = 1 << 25
_MAX_TILE = (96, 192)
"""Its slices, and its height and width."""
_MAX_OVERLAP = 16
_WANTED_STEPS = 1500
"""Patches are no larger than leaves time for these."""
_MIN_DEEPEST_SIDE = 5
"""Levels are added while the deepest keeps this many cells along a patch's longest side."""
_WIDTHS_FROM_STEPS = {0: (32, 48, 64, 96, 128), 6000: (48, 64, 96, 128, 192), 40_000: (64, 96, 128, 192, 256)}
_MIN_LEVELS = 3


def choose_resampling(
    catalog: Catalog, request: Request, *, in_3d: bool | None, seconds: float
) -> tuple[VolumeSpec, Reasons]:
    """`in_3d` is None unless the request names a model. `seconds` is what a laptop would need for the same work."""
    scans = [sample.scan for sample in catalog.split("train") if sample.scan]
    usual = usual_spacing(scans)
    as_scanned = VolumeSpec(
        spacing=usual,
        thick_axes=thick_axes_of(scans),
        ct=tuple(_ct_range(scans, band) if band in catalog.spec.ct_bands else None for band in catalog.bands.chosen),
        usual_spacing=usual,
        given_spacing=catalog.options.spacing,
        is_placed=2 * sum(scan.is_placed for scan in scans) > len(scans),
    )
    extent = np.median([as_scanned.prepared_shape(scan) for scan in scans], axis=0) * usual
    widest = _thinnest_class(catalog, usual) / _MIN_WIDTH

    spacing = _coarsened(usual, extent, range(3), max(_VOXELS_PER_SECOND * seconds, _VOXELS_IN_ANY_TIME), widest)
    if in_3d is None:
        in_3d = max(spacing) <= NEAR_CUBIC * min(spacing)
    if not in_3d:
        spacing = _coarsened(usual, extent, (1, 2), _PIXELS_PER_SECOND * seconds, widest)

    spec = as_scanned.replace(spacing=spacing, in_slices=not in_3d)
    changes = request.changes_under(_PREFIX)
    with suppress(ValidationError):  # Plan.override says what is wrong.
        spec = spec.replace(**changes)
    return spec, {} if "spacing" in changes else {"spacing": _spacing_reason(spec, scans)}


def _thinnest_class(catalog: Catalog, usual: Spacing) -> float:
    """In millimetres."""
    widths = [width for width in catalog.thickness if width]
    return min(widths, default=math.inf) * min(usual)


def _coarsened(usual: Spacing, extent: np.ndarray, axes: Sequence[int], most: float, widest: float) -> Spacing:
    """The finest of these axes grow together, until they have at most so many voxels or are as wide as they may be."""
    spacing, axes = np.array(usual), list(axes)
    finest = least = spacing[axes].min()
    while np.prod(extent[axes] / spacing[axes].clip(min=least)) > most and least * 2 ** (1 / 8) <= widest:
        least *= 2 ** (1 / 8)
    if least >= _WORTH_RESAMPLING * finest:
        spacing[axes] = spacing[axes].clip(min=float(f"{least:.3g}"))
    slices, rows, columns = spacing.tolist()
    return slices, rows, columns


def _ct_range(scans: Sequence[Scan], band: int) -> Intensities:
    """Each volume counts alike."""
    values = np.ravel([scan.foreground[band] for scan in scans if scan.foreground])
    if not len(values):
        return _WHOLE_CT_RANGE
    low, high = np.percentile(values, [_CLIPPED_PERCENT, 100 - _CLIPPED_PERCENT])
    mean, std = float(values.clip(low, high).mean()), float(values.clip(low, high).std())
    # What lies around a uniform class must stay apart from it.
    std = max(std, _MIN_CT_DEVIATION)
    return Intensities(
        low=min(low, mean - _CT_REACH * std),
        high=max(high, mean + _CT_REACH * std),
        mean=mean,
        std=std,
        has_air=bool(np.median([scan.lows[band] for scan in scans]) <= AIR),
    )


def _spacing_reason(spec: VolumeSpec, scans: Sequence[Scan]) -> str:
    unit = "mm" if any(scan.is_measured for scan in scans) else "stored voxels"
    if spec.spacing == spec.usual_spacing:
        return f"volumes are resampled to the median spacing, {show_spacing(spec.spacing)} {unit}."
    return (
        f"volumes are resampled to {show_spacing(spec.spacing)} {unit} to fit the budget. "
        f"A larger one would stay closer to the median spacing, {show_spacing(spec.usual_spacing)} {unit}."
    )


def profile_of_volumes(catalog: Catalog, spec: VolumeSpec, reasons: Reasons) -> Profile:
    training, validation = ([one.scan for one in catalog.split(name) if one.scan] for name in ("train", "val"))
    zoom = min(spec.usual_spacing) / min(spec.spacing)
    return Profile(
        sizes=_sizes(training, spec),
        validation_sizes=_sizes(validation, spec),
        may_refit=not catalog.own_validation,
        fractions=class_fractions(catalog),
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
        indices = lookup(classes, np.array([code for code, _, _ in scan.across], np.int64)).tolist()
        if classes.combinations:  # The innermost class stands for a value that is in several.
            indices = [max(classes.combinations[index], default=-1) if index >= 0 else index for index in indices]
        places = {index: (mean, spread) for index, (_, mean, spread) in zip(indices, scan.across, strict=True)}
        compared = [index for index in sorted(places) if index >= 0][:_MAX_CLASSES_COMPARED]
        for first, second in combinations([_MIDDLE, *compared], 2):
            mean, spread = places[second]
            other_mean, other_spread = (0.5, spread) if first == _MIDDLE else places[first]
            is_apart = abs(mean - other_mean) > _APART * (spread + other_spread)
            sides[first, second].append(np.sign(mean - other_mean) * is_apart)

    for (_, second), signs in sides.items():
        if max(signs.count(1), signs.count(-1)) >= _NEARLY_EVERY * len(signs) and len(signs) >= min(3, len(scans)):
            return classes.names[second]
    return None


def plan_on_patches(inputs: PlannerInput, spec: ModelSpec, volumes: VolumeProfile) -> Draft:
    speed, profile = inputs.speed, inputs.profile
    recipe = family_of(spec).recipe()
    stage = recipe.stage

    probed = stage.replace(patch=_patch(inputs, spec, volumes, _MIN_PATCH))
    affordable = speed.left() / speed.step(spec, probed) * math.prod(probed.crop_shape)
    most = min(max(affordable / _WANTED_STEPS, _MIN_PATCH), _max_voxels(inputs))
    patch = _patch(inputs, spec, volumes, most)
    if recipe.grows and "detail" not in inputs.fixed:
        spec = _sized(spec, patch, steps=affordable / math.prod(patch))
    stage = grow_batch(inputs, spec, stage.replace(patch=_patch(inputs, spec, volumes, most)), speed.left())
    depth, side = _tile_shape(inputs)
    spec = spec.replace(tile=side, overlap=min(_MAX_OVERLAP, side // 4), volume=volumes.spec.replace(depth=depth))

    tile = np.minimum(_typical_shape(volumes), (depth, side, side)).prod()
    forward = forward_seconds(stage, speed.step(spec, stage), float(tile))
    validation = plan_validation(inputs, spec, once=0, each_time=forward, available=volumes.validation_cases)
    seconds = less_validation(inputs, usable(speed.left()), validation)
    timed = fill_time(speed, spec, stage, seconds, _patches_reason(stage), refit=wants_refit(profile))
    overheads = {stage.name: Overhead(after=validation.seconds)}
    augment = for_passes(inputs.augment, _passes(volumes, timed.stages))
    return Draft(spec, timed.stages, validation.tiles, validation.reasons | timed.reasons, overheads, augment=augment)


def _passes(volumes: VolumeProfile, stages: list[Stage]) -> float:
    """How often training sees a voxel."""
    seen = sum(stage.steps * stage.batch_pixels for stage in stages)
    return seen / sum(map(math.prod, volumes.shapes))


def _typical_shape(volumes: VolumeProfile) -> np.ndarray:
    return np.median(volumes.shapes, axis=0)


def _max_voxels(inputs: PlannerInput) -> float:
    return (
        _MAX_PATCH_ON_GPU
        if inputs.gpus
        else min(_MAX_PATCH_ON_CPU, _MAX_PATCH_VALUES / inputs.profile.values_per_pixel)
    )


def _patch(inputs: PlannerInput, spec: ModelSpec, volumes: VolumeProfile, most: float) -> Shape3:
    """A typical volume, from which the side that is longest in millimetres is cut until it is small enough."""
    unit = np.array(family_of(spec).patch_multiple())
    sides = np.maximum(np.round(_typical_shape(volumes) / unit + 0.25), 1).astype(int) * unit
    while sides.prod() > min(most, _max_voxels(inputs)) and (sides > unit).any():
        longest = np.where(sides > unit, sides * np.array(volumes.spec.spacing), 0).argmax()
        sides[longest] -= unit[longest]
    slices, rows, columns = sides.tolist()
    return slices, rows, columns


def _sized(spec: ModelSpec, patch: Shape3, steps: float) -> ModelSpec:
    """As deep as the patch has room for, and as wide as the time can train."""
    widths = [widths for least, widths in _WIDTHS_FROM_STEPS.items() if max(steps, 0) >= least][-1]
    levels = int(math.log2(max(patch) / _MIN_DEEPEST_SIDE))
    return spec.replace(detail=widths[: max(levels, _MIN_LEVELS)])


def _tile_shape(inputs: PlannerInput) -> tuple[int, int]:
    """Its slices, and its height and width."""
    max_depth, max_side = _MAX_TILE
    voxels = _MAX_TILE_VALUES / inputs.profile.values_per_pixel
    depth = min(max_depth, int((voxels / 4) ** (1 / 3)))
    return depth, min(max_side, int(math.sqrt(voxels / depth)))


def _patches_reason(stage: Stage) -> str:
    return f"random patches of {' x '.join(map(str, stage.crop_shape))} voxels, in batches of {stage.batch}."
