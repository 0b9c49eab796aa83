"""The order in which a folder becomes a Catalog."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from maskwright.datasets.audit import audit
from maskwright.datasets.classes.align import fit_drawn_classes, fit_known_classes
from maskwright.datasets.classes.class_files import side_files
from maskwright.datasets.classes.encoding import Encoding, codes_as_read, find_encoding
from maskwright.datasets.classes.names import name_drawn_classes
from maskwright.datasets.classes.table import build_classes
from maskwright.datasets.layout.listing import list_files
from maskwright.datasets.layout.sources import Pairs, find_sources
from maskwright.datasets.scan.bands import choose_bands
from maskwright.datasets.scan.cache import recall_or_survey
from maskwright.datasets.scan.samples import MaskFacts, Misfit, PairFacts
from maskwright.datasets.splits.duplicates import find_copies
from maskwright.datasets.splits.given import own_splits
from maskwright.datasets.splits.holdout import complete_splits
from maskwright.errors import FileError, count, some
from maskwright.rasters.images import band_positions
from maskwright.rasters.raster import open_raster
from maskwright.rasters.sample_reader import SampleReader
from maskwright.schema.bands import Bands
from maskwright.schema.catalog import Catalog, DataOptions, Notes
from maskwright.schema.classes import UNKNOWN, Classes, value_of
from maskwright.schema.sample import Sample, Sources
from maskwright.schema.window import Window
from maskwright.support.cache import ArrayCache
from maskwright.support.threads import in_threads


def read_catalog(
    root: Path, options: DataOptions, known: tuple[Classes, Bands] | None = None, *, split: str | None = None
) -> Catalog:
    """Read and check every file. Pairs with an error are left out, and the error is among the catalog's problems.

    With a model's `known` classes and bands, the data is read their way, and nothing is decided anew.
    If the data has the `split` that is asked for, its splits stay as they are.
    """
    root = Path(os.path.abspath(root))
    notes = Notes(root)
    files = list_files(root, notes)
    sources = find_sources(files, options, notes)
    sides = side_files(files, root)
    shapes = None
    if any(label.shapes is not None for label in sources.pairs.values()):
        used = {shape.name for label in sources.pairs.values() for shape in label.shapes or ()}
        shapes = name_drawn_classes(
            used, sources.categories, Path(options.classes) if options.classes else None, sides, notes
        )
        if known:
            known = (fit_drawn_classes(known[0], shapes, used, options, notes), known[1])

    pairs = _survey(sources, known[0].drawn if known else shapes[0] if shapes else {}, notes)
    bands = known[1] if known else choose_bands(pairs, options.bands, notes)
    positions = _band_positions(pairs, bands, notes)
    pairs = _any_left([pair for pair in pairs if pair.image in positions], notes)
    masks = [pair.mask for pair in pairs]
    if known:
        classes = fit_known_classes(known[0], masks, options, sides, notes)
    else:
        encoding = _drawn_encoding(masks) if shapes else find_encoding(masks, notes)
        classes = build_classes(encoding, masks, options, sides, notes, shapes)
    counted = _count_classes(pairs, classes, notes)
    pairs = _any_left([pair for pair in pairs if pair.image in counted], notes)

    splits, copies = own_splits(sources.pairs, files, options.split_lists, notes), find_copies(pairs)
    samples = [
        Sample(
            name=notes.name(pair.image),
            sources=Sources((pair.image,), pair.label),
            window=Window(0, 0, pair.height, pair.width),
            split=splits.get(pair.image, ""),
            digest=pair.digest,
            pixels=counted[pair.image][0],
            look=cv2.resize(pair.thumbnail.astype(np.float32), (4, 4), interpolation=cv2.INTER_AREA).ravel(),
            group=notes.name(pairs[first].image),
        )
        for pair, first in zip(pairs, copies, strict=True)
    ]
    if not known:
        samples = samples if split and split in splits.values() else complete_splits(samples, notes)
        audit(samples, pairs, classes, notes)
    area, inner = np.sum(list(counted.values()), axis=0).tolist()
    return Catalog(
        root=root,
        options=options,
        samples=tuple(samples),
        classes=classes,
        bands=bands,
        moments={notes.name(pair.image): pair.moments[:, positions[pair.image]] for pair in pairs},
        thickness=tuple(2 * a / (a - i) if a else None for a, i in zip(area, inner, strict=True)),
        own_validation=any(sample.split == "val" == splits.get(sample.image) for sample in samples)
        and len({splits.get(s.image) for s in samples}) > 1,
        assumptions=tuple(notes.assumptions),
        problems=tuple(notes.problems),
    )


def _any_left(pairs: list[PairFacts], notes: Notes) -> list[PairFacts]:
    if not pairs:
        raise notes.stop("layout", "No pair of image and label is usable.")
    return pairs


def _survey(sources: Pairs, drawn: dict[str, int], notes: Notes) -> list[PairFacts]:
    items = list(sources.pairs.items())
    cache = ArrayCache()
    results = list(in_threads("Reading", lambda item: recall_or_survey(*item, drawn, cache), items))
    pairs = [result for result in results if isinstance(result, PairFacts)]
    for (image, label), result in zip(items, results, strict=True):
        if isinstance(result, Misfit):
            # Some tools export an image that nobody labelled as a blank of another size. Leaving it out loses nothing.
            harmless = result.blank and len(pairs) >= 40 * (len(items) - len(pairs))
            report = notes.warn if harmless else notes.error
            report(
                "size",
                f"This label {result.cause}" + " It is blank, so the pair is left out." * harmless,
                label.path,
                image,
            )
        elif isinstance(result, FileError):
            notes.error("unreadable", f"This file {result.cause}", Path(str(result.path)))
            if result.path == image and label.shapes is None:
                try:
                    open_raster(label.path).close()
                except FileError as error:
                    notes.error("unreadable", f"This file {error.cause}", label.path)
    return _any_left(pairs, notes)


def _band_positions(pairs: Sequence[PairFacts], bands: Bands, notes: Notes) -> dict[Path, list[int]]:
    positions = {}
    for pair in pairs:
        try:
            positions[pair.image] = band_positions(pair.bands, pair.band_names, pair.dtype, bands)
        except ValueError as error:
            notes.error("bands", f"This image {error}", pair.image)
    return positions


def _drawn_encoding(masks: Sequence[MaskFacts]) -> Encoding:
    counts: Counter[int] = Counter()
    for mask in masks:
        counts.update(dict(zip(mask.codes.tolist(), mask.counts.tolist(), strict=True)))
    return Encoding("index", counts)


def _count_classes(pairs: Sequence[PairFacts], classes: Classes, notes: Notes) -> dict[Path, np.ndarray]:
    """By image, int64 [2, classes]: the pixels of each class, and those away from its edges."""
    if classes.snap:
        recounted = in_threads("Counting", lambda pair: _recount(pair, classes), pairs)
    counted = {}
    for pair in pairs:
        facts = pair.mask
        try:
            if classes.snap:
                result = next(recounted)
                if isinstance(result, FileError):
                    raise ValueError(result.cause)
                facts, indices = result, result.codes
            else:
                codes = codes_as_read(facts, classes.reading)
                indices = classes.lookup(codes)
                if strays := [value_of(code, classes.reading) for code in codes[indices == UNKNOWN].tolist()]:
                    verb = count(len(strays), "value")
                    raise ValueError(f"holds {verb} of no known class: {some(strays)}. Leave them out with --ignore.")
        except ValueError as error:
            notes.error("values", f"This mask {error}", facts.path)
            continue
        kept = indices >= 0
        sums = [np.bincount(indices[kept], weights[kept], len(classes)) for weights in (facts.counts, facts.inner)]
        counted[pair.image] = np.array(sums, np.int64)
    if classes.snap:
        next(recounted, None)
    return counted


def _recount(pair: PairFacts, classes: Classes) -> MaskFacts:
    """The facts of a noisy mask after snapping, with class indices as codes."""
    facts = MaskFacts(pair.label.path)
    with SampleReader.as_stored(Sources((pair.image,), pair.label), {}) as reader:
        for window in reader.blocks():
            facts.add(reader.label.to_indices(reader.stored(window).codes, classes))
    return facts
