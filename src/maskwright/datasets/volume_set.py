"""Whether a set is one of volumes, and what there is to say about its geometry."""

from collections import defaultdict
from collections.abc import Collection, Iterable

import numpy as np

from maskwright.datasets.scan.facts import SampleFacts
from maskwright.errors import count, some
from maskwright.rasters.volume_rasters import AS_CHANNELS
from maskwright.schema.bands import Bands
from maskwright.schema.card import Card
from maskwright.schema.catalog import Notes
from maskwright.schema.volume import (
    Spacing,
    show_spacing,
    slice_axis_of,
    thick_axes_of,
    usual_spacing,
    with_first,
)

_FAR_FROM_USUAL = 20
"""Thin and thick slices differ by less. Metres and millimetres differ by more."""


def of_one_kind(
    scanned: Collection[SampleFacts], spacing: Spacing | None, model: Card | None, notes: Notes
) -> list[SampleFacts]:
    """Volumes or pictures: those that the model takes, or else those that most are. The others are errors."""
    volumes = [facts for facts in scanned if facts.picture.scan]
    pictures = [facts for facts in scanned if not facts.picture.scan]
    takes_volumes = model.model.volume is not None if model else len(volumes) > len(pictures)
    others = "the model trained on" if model else "the other images are"

    if takes_volumes and pictures:
        message = f"These images are single pictures, but {others} volumes. Save all slices in one file."
        notes.error("bands", message, *(facts.image for facts in pictures))
    if not takes_volumes and volumes:
        message = f"These images are volumes, but {others} single pictures. {AS_CHANNELS}"
        notes.error("bands", message, *(facts.image for facts in volumes))
    if not takes_volumes and spacing:
        raise notes.stop("layout", "--spacing with three sides is for volumes, and these images are pictures.")
    return volumes if takes_volumes else pictures


def tell_of_intensities(ct_bands: frozenset[int], bands: Bands, notes: Notes) -> None:
    if not ct_bands:
        notes.assume("Each volume is standardised by its own values, as MRI and microscopy need.")
        return
    which = "The volumes are" if len(bands.chosen) == 1 else f"Band {some(band + 1 for band in sorted(ct_bands))} is"
    notes.assume(f"{which} CT, clipped and standardised by the values under the training labels.")


def tell_of_geometry(scanned: Iterable[SampleFacts], notes: Notes) -> None:
    scans = {facts.image: facts.picture.scan for facts in scanned if facts.picture.scan}
    if not scans:
        return
    usual, axes = usual_spacing([*scans.values()]), thick_axes_of([*scans.values()])
    shapes = [with_first(scan.shape, slice_axis_of(scan.spacing, axes)) for scan in scans.values()]
    shape = " x ".join(str(int(side)) for side in np.median(shapes, axis=0))
    unmeasured = [path for path, scan in scans.items() if not scan.is_measured]
    size = "" if len(unmeasured) == len(scans) else f" of {show_spacing(usual)} mm"
    notes.assume(f"The images are volumes, usually {shape} voxels{size} (slices, rows, columns).")
    if unmeasured:
        taken = "as large as the others'" if size else "cubes"
        message = f"These volumes do not say how large their voxels are, so they are taken to be {taken}."
        notes.warn("spacing", f"{message} If they are not, pass --spacing SLICES,ROWS,COLUMNS in mm.", *unmeasured)

    ratios = {path: np.divide(sorted(scan.spacing), sorted(usual)) for path, scan in scans.items() if scan.is_measured}
    far = [path for path, ratio in ratios.items() if np.abs(np.log(ratio)).max() > np.log(_FAR_FROM_USUAL)]
    if far:
        message = f"Their voxels are over {_FAR_FROM_USUAL} times as large or as small as usual. Mend their headers."
        notes.warn("spacing", message, *far)
    unplaced = [path for path, scan in scans.items() if not scan.is_placed]
    if 0 < len(unplaced) < len(scans):
        notes.warn(
            "orientation", "These volumes do not say which way they lie, so they are taken as stored.", *unplaced
        )

    resampled = sum(scan.label_was_resampled for scan in scans.values())
    if resampled:
        notes.assume(f"Resampled {count(resampled, 'label')} from another grid, by position.")
    doubted = defaultdict(list)
    for path, scan in scans.items():
        for doubt in scan.warnings:
            doubted[doubt].append(path)
    for doubt, paths in doubted.items():
        notes.warn("geometry", doubt, *paths)
