"""Reading every file once, on several threads. A file that cannot be used becomes a problem in the notes."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from maskwright.datasets.scan.cache import load_facts, store_facts
from maskwright.datasets.scan.facts import MaskFacts, SampleFacts
from maskwright.datasets.scan.fit import Misfit, check_mask_fits, check_size, place_features
from maskwright.datasets.scan.statistics import ImageStatistics
from maskwright.datasets.shapes.features import has_map_features
from maskwright.errors import FileError
from maskwright.rasters.composed import open_image
from maskwright.rasters.images import from_side_files
from maskwright.rasters.labels import stored_codes
from maskwright.rasters.raster import has_side_file, open_raster
from maskwright.rasters.sample_reader import SampleReader
from maskwright.schema.catalog import Notes
from maskwright.schema.sample import Label, Sources
from maskwright.schema.window import blocks
from maskwright.support.cache import ArrayCache, cache_key
from maskwright.support.files import digest
from maskwright.support.threads import in_threads

_SOUND_PAIRS_FOR_EACH_BLANK = 40


def scan_samples(pairs: Sequence[Sources], drawn: Mapping[str, int], notes: Notes) -> list[SampleFacts]:
    """The facts of the pairs that can be read. `drawn` is the code of each name that shapes have."""
    cache = ArrayCache()
    results = list(in_threads("Reading", lambda sources: _scan_or_load(sources, drawn, cache), pairs))
    sound = [result for result in results if isinstance(result, SampleFacts)]
    faults_are_rare = len(sound) >= _SOUND_PAIRS_FOR_EACH_BLANK * (len(pairs) - len(sound))
    for sources, result in zip(pairs, results, strict=True):
        if isinstance(result, Misfit):
            _report_misfit(result, sources, notes, faults_are_rare=faults_are_rare)
        elif isinstance(result, FileError):
            _report_unreadable(result, sources, notes)
    return sound


def scan_masks(paths: Sequence[Path], notes: Notes) -> list[MaskFacts]:
    """The facts of the masks that can be read, for masks that come without their images."""
    sound = []
    for result in in_threads("Reading", _scan_mask, paths):
        if isinstance(result, FileError):
            notes.unreadable(result)
        else:
            sound.append(result)
    return sound


def _report_misfit(misfit: Misfit, sources: Sources, notes: Notes, *, faults_are_rare: bool) -> None:
    """Some tools export an image that nobody labelled as a blank of another size. Leaving that out loses nothing."""
    files = Path(str(misfit.path)), sources.images[0]
    if misfit.blank and faults_are_rare:
        notes.warn("size", f"This label {misfit.cause} It is blank, so the pair is left out.", *files)
    else:
        notes.error("size", f"This label {misfit.cause}", *files)


def _report_unreadable(error: FileError, sources: Sources, notes: Notes) -> None:
    """An image that cannot be opened must not hide that its mask cannot be either."""
    notes.unreadable(error)
    if error.path in sources.images and sources.label and sources.label.shapes is None:
        try:
            open_raster(sources.label.path).close()
        except FileError as second:
            notes.unreadable(second)


def _scan_mask(path: Path) -> MaskFacts:
    with open_raster(path) as mask:
        facts = MaskFacts.of(mask)
        for window in blocks(mask.height, mask.width):
            facts.add(stored_codes(mask, window))
    return facts


def _scan_or_load(sources: Sources, drawn: Mapping[str, int], cache: ArrayCache) -> SampleFacts:
    label = sources.label
    assert label is not None
    image_digest = label_digest = ""
    with suppress(OSError):  # The scan names the file and the cause.
        image_digest = digest(*sources.images)
        label_digest = digest(*label.files) if label.shapes is None else ""
    # Shapes depend on the class list, and GDAL reads side files, so the files' content does not settle their facts.
    if label.shapes is not None or any(map(has_side_file, sources.files)):
        return _scan(sources, label, drawn, image_digest, label_digest)
    key = cache_key("scan", image_digest, label_digest)
    facts = load_facts(cache, key, sources)
    if facts is None:
        facts = _scan(sources, label, drawn, image_digest, label_digest)
        store_facts(cache, key, facts)
    return facts


def _scan(
    sources: Sources, label: Label, drawn: Mapping[str, int], image_digest: str, label_digest: str
) -> SampleFacts:
    if has_map_features(label):
        with open_image(sources.images) as image:
            sources = replace(sources, label=place_features(image, label))
    with SampleReader.as_stored(sources, drawn) as reader:
        mask = _fitting_label(reader, label)
        statistics = ImageStatistics(reader.image)
        label_hash = hashlib.sha256(f"{label_digest} {from_side_files(reader.image)}".encode())
        for window in reader.blocks():
            stored = reader.stored(window)
            statistics.add(window, stored.pixels, stored.missing)
            mask.add(stored.codes)
            if label.shapes is not None:  # One file can label many images, so shapes are hashed as they are drawn.
                label_hash.update(np.ascontiguousarray(stored.whole_label).data)
    return SampleFacts(sources, statistics.facts(), mask, f"{image_digest}-{label_hash.hexdigest()[:16]}")


def _fitting_label(reader: SampleReader, label: Label) -> MaskFacts:
    """The label's facts with nothing counted yet. Raises unless it lies on its image."""
    if label.size:
        check_size(reader.image, label.path, *label.size)
    if reader.label.mask is None:
        return MaskFacts(label.path)
    check_mask_fits(reader.image, reader.label.mask)
    return MaskFacts.of(reader.label.mask)
