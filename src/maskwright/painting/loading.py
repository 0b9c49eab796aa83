"""Labels that exist already, as strokes that can be corrected."""

import uuid
from collections import Counter
from collections.abc import Sequence

import numpy as np

from maskwright.errors import MaskwrightError, count, some
from maskwright.painting.gallery import Gallery
from maskwright.painting.store import Store
from maskwright.rasters.display.colors import palette
from maskwright.rasters.sample_reader import SampleReader
from maskwright.schema.catalog import Catalog
from maskwright.schema.classes import IGNORE, Classes, rgb_as_hex
from maskwright.schema.painting import MOST_VALUE, NO_CLASS, Mark, Patch
from maskwright.schema.window import blocks
from maskwright.support.console import progress, say

_PATCH_SIDE = 2048


def new_fill() -> Mark:
    return Mark(id=uuid.uuid4().hex, tool="fill")


def numbers_of(classes: Classes, store: Store) -> list[int]:
    """Each class's number in the painting. Those that it lacks are added to it."""
    _require_distinct(classes.names)
    colors = (rgb_as_hex(rgba) if rgba[3] else "#606060" for rgba in palette(classes))
    values = [item.value if item.value in range(MOST_VALUE + 1) else None for item in classes.items]
    if classes.reading == "color" and classes.background != IGNORE:
        values[classes.background] = 0
    found = zip(classes.names, colors, values, strict=True)
    return [
        store.loaded_class(name, color, None if value is None else int(value)).number for name, color, value in found
    ]


def _require_distinct(names: Sequence[str]) -> None:
    spellings = Counter(name.casefold() for name in names)
    alike = [name for name in names if spellings[name.casefold()] > 1]
    if alike:
        raise MaskwrightError(
            f"The classes {some(alike)} differ only in case, so a painting would merge them. Rename them with --classes."
        )


def load_labels(catalog: Catalog, store: Store, gallery: Gallery) -> None:
    """Store the mask of each image that has never been painted on, as one fill."""
    keys = {sources.path: key for key, sources in gallery.sources.items()}
    samples = [one for one in catalog.samples if one.image in keys and not store.has_had_strokes(keys[one.image])]
    if not samples:
        return
    numbers = np.array([*numbers_of(catalog.classes, store), NO_CLASS], np.uint8)  # IGNORE picks the last.
    with progress("Loading labels", len(samples)) as advance:
        for sample in samples:
            with SampleReader.of(sample, catalog.classes, catalog.bands) as reader:
                windows = blocks(sample.height, sample.width, _PATCH_SIDE)
                patches = [Patch.of(numbers[reader.labels(window)], window) for window in windows]
            store.add(keys[sample.image], new_fill(), patches, "model" if sample.is_model_made else "file")
            advance()
    say(f"Loaded the labels of {count(len(samples), 'image')}.")
    if catalog.objects is not None:
        say(
            "  warning: a painting holds classes alone, so objects that touch have become one. Keep your own labels for counting."
        )
