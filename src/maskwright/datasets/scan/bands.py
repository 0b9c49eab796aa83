"""Finding the chosen bands, by their names and in each image."""

from collections.abc import Sequence

from maskwright.datasets.scan.facts import SampleFacts
from maskwright.datasets.text import fold, whole_number
from maskwright.rasters.images import band_positions
from maskwright.rasters.scaling import check_scaling
from maskwright.schema.bands import Bands
from maskwright.schema.catalog import Notes


def find_band(text: str, total: int, names: Sequence[str]) -> int | None:
    """The position, from 0, of a band that is numbered from 1 or named: `4` and `NIR` can both be 3."""
    number = whole_number(text)
    if number is not None and 1 <= number <= total:
        return number - 1
    return {fold(name): position for position, name in enumerate(names)}.get(fold(text))


def locate_bands(samples: Sequence[SampleFacts], bands: Bands, notes: Notes) -> dict[SampleFacts, list[int]]:
    """Where the chosen bands are in each image. One that lacks them, or scales them otherwise, is left out as an error."""
    positions = {}
    for sample in samples:
        image = sample.picture
        try:
            found = band_positions(image.bands, image.band_names, image.dtype, bands)
            check_scaling(image.scaling, found, bands)
            positions[sample] = found
        except ValueError as error:
            notes.error("bands", f"This image {error}", sample.image)
    return positions
