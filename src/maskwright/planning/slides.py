"""The level at which a model sees whole slides."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from maskwright.errors import MaskwrightError
from maskwright.planning.profile import class_fractions, profile_of, thin_width
from maskwright.schema.catalog import Catalog
from maskwright.schema.plan import ModelSpec
from maskwright.schema.profile import Profile
from maskwright.schema.request import Request
from maskwright.schema.sample import USUAL_MICRONS, Slide

_WIDTH = 24
"""In pixels. The thinner classes are made no narrower, and wider ones are known by their texture, not their outline."""
_MIN_WIDTH = 12
_MAX_MICRONS = 2.0
"""At 5x nuclei still show."""
_MAX_MICRONS_IN_HASTE = 4.0
_MIN_PIXELS = 1024**2
_PIXELS_PER_SECOND = 1e6
"""More labels than so many for each second of a laptop's budget would never be seen."""
_TOLERANCE = 1.1


class SlideLevel(NamedTuple):
    microns: float | None
    downsample: float
    reason: str


def choose_level(catalog: Catalog, request: Request, trained: ModelSpec | None, seconds: float) -> SlideLevel:
    """The usual slide is halved for as long as its structures stay wide, and further if the `seconds` are few."""
    training = [sample for sample in catalog.split("train") if sample.slide]
    stated = sorted(sample.slide.microns for sample in training if sample.slide and sample.slide.microns)
    usual = stated[len(stated) // 2] if stated else None
    asked = request.changes_under("model.")
    try:
        spec = ModelSpec(microns=asked.get("microns"), downsample=asked.get("downsample"))
    except ValueError:
        raise MaskwrightError("model.microns and model.downsample are numbers above 0, such as 2.") from None
    if spec.microns and not usual and not spec.downsample:
        raise MaskwrightError("These slides state no pixel size. Use --set model.downsample=N.")
    if spec.microns or spec.downsample:
        return _level(usual, spec.microns, spec.downsample, "as asked")
    if trained and (trained.microns or trained.downsample):
        return _level(usual, trained.microns, trained.downsample, "as in the model of --init or the teacher")
    if any(not sample.slide for sample in catalog.split("train")):
        return _level(usual, None, 1, "to match the images that are not slides")

    sides = np.array(
        [(one.slide and one.slide.microns and usual and one.slide.microns / usual) or 1 for one in training]
    )
    pixels = np.array([sample.pixels.sum() for sample in training], float)
    width = thin_width(catalog.thickness, class_fractions(catalog)) * float(np.average(sides, weights=pixels))
    area, downsample = float(pixels @ sides**2), 1

    def may_halve(least_width: float, most_microns: float) -> bool:
        is_fine = 2 * downsample * (usual or USUAL_MICRONS) <= _TOLERANCE * most_microns
        return is_fine and width / (2 * downsample) >= least_width and area / (2 * downsample) ** 2 >= _MIN_PIXELS

    while may_halve(_WIDTH, _MAX_MICRONS):
        downsample *= 2
    across = f"{width * usual:,.0f} microns" if usual else f"{width:,.0f} pixels"
    why = f"the coarsest level at which the thinner classes, about {across} wide, keep their outline and their texture"
    if area / (2 * downsample) ** 2 < _MIN_PIXELS:
        why = "since a coarser level would leave few labelled pixels"
    while area / downsample**2 > _PIXELS_PER_SECOND * seconds and may_halve(_MIN_WIDTH, _MAX_MICRONS_IN_HASTE):
        downsample *= 2
        why = f"since the thinner classes are about {across} wide, and the budget is too small for a finer level"
    return _level(
        usual, None, downsample, f"{why}. --set model.{'microns' if usual else 'downsample'}=N chooses another"
    )


def _level(usual: float | None, microns: float | None, downsample: float | None, why: str) -> SlideLevel:
    """Whichever of the two is missing follows from the `usual` microns of level 0."""
    downsample = Slide(usual, (1.0,)).downsample_for(microns, downsample)
    microns = microns or (usual and float(f"{usual * downsample:.4g}"))
    size = (
        f"{microns:g} microns a pixel, a downsample of {downsample:.3g}"
        if microns
        else f"a downsample of {downsample:g}"
    )
    return SlideLevel(microns, downsample, f"{size}, {why}.")


def profile_of_slides(as_read: Catalog, pieces: Catalog, level: SlideLevel) -> Profile:
    """`pieces` are the labelled tissue at that level."""
    profile = profile_of(pieces)
    return replace(
        profile,
        thickness=tuple(width and min(width, _WIDTH) for width in profile.thickness),
        needs_refit=bool(as_read.cuts) or profile.needs_refit,
        level=(level.microns, level.downsample),
        reasons={"level": level.reason},
    )
