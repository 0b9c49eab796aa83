"""The bands that a set of images has in common, and the choice among them."""

from collections import Counter
from collections.abc import Sequence

from maskwright.datasets.scan.bands import find_band
from maskwright.datasets.scan.facts import ImageFacts
from maskwright.errors import count
from maskwright.rasters.scaling import PLAIN
from maskwright.schema.bands import Bands
from maskwright.schema.catalog import Notes

_MOST_SETS_OF_NAMES = 2
"""The bands' names, and none. With more, the descriptions are dates or file names, and no guide to the bands."""


def choose_bands(images: Sequence[ImageFacts], wanted: Sequence[str], notes: Notes) -> Bands:
    """The commonest kind of image, with the bands that `--bands` asks for."""
    dtype = Counter(image.dtype for image in images).most_common(1)[0][0]
    images = [image for image in images if image.dtype == dtype]
    total = _usual_band_count(images, notes)
    images = [image for image in images if image.bands == total]
    names = _usual_band_names(images, notes)
    chosen = []
    for text in wanted:
        position = find_band(text, total, names)
        if position is None:
            choices = f"1 to {total}" + (f", or {', '.join(names)}" if names else "")
            raise notes.stop("bands", f"--bands {text} is not a band of these images. Choose from {choices}.")
        chosen.append(position)
    scaling = _usual_scaling(images, names)
    bands = Bands(count=total, dtype=dtype, names=names, chosen=tuple(chosen or range(total)), scaling=scaling)
    if images[0].scan and total > 1:
        notes.assume(f"Volumes have {count(total, 'band')}; {len(bands.chosen)} used.")
    elif not images[0].scan and (chosen or not bands.is_photo):
        held = f"{count(total, 'band')} of {dtype}"
        notes.assume(f"Images have {held}; {len(bands.chosen)} used, normalised from the data.")
    return bands


def _usual_band_count(images: Sequence[ImageFacts], notes: Notes) -> int:
    counts = Counter(image.bands for image in images)
    if images[0].dtype == "uint8" and counts[1] and counts[3]:
        notes.assume(f"{count(counts[1], 'grey image')} among colour ones are read as colour.")
        counts[3] += counts.pop(1)
    return counts.most_common(1)[0][0]


def _usual_band_names(images: Sequence[ImageFacts], notes: Notes) -> tuple[str, ...]:
    orders = Counter(image.band_names for image in images)
    if len({frozenset(names) for names in orders}) > _MOST_SETS_OF_NAMES:
        notes.assume("Band descriptions differ from file to file, so bands are taken by position.")
        return ()
    names = next((names for names, _ in orders.most_common() if names), ())
    if names and len(orders) > 1:
        notes.assume(f"Bands are put in the order {', '.join(names)}, by their descriptions where files have them.")
    return names


def _usual_scaling(images: Sequence[ImageFacts], names: tuple[str, ...]) -> tuple[tuple[float, float], ...] | None:
    in_order = [image for image in images if not names or image.band_names in ((), names)]
    stated = Counter(tuple(map(tuple, image.scaling.tolist())) for image in in_order if image.scaling is not None)
    if not stated:
        return None
    usual = max(stated, key=stated.__getitem__)
    return () if set(usual) == {PLAIN} else usual
