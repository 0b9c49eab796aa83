"""The order in which a folder becomes a Catalog."""

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import cv2
import numpy as np

from maskwright.datasets.audit import audit
from maskwright.datasets.classes.align import align
from maskwright.datasets.classes.class_files import side_files
from maskwright.datasets.classes.counting import ClassCounts, count_classes, thickness
from maskwright.datasets.classes.decision import decide_classes
from maskwright.datasets.classes.drawn import name_drawn_classes
from maskwright.datasets.layout.listing import list_files
from maskwright.datasets.layout.sources import find_layout
from maskwright.datasets.scan.bands import choose_bands, locate_bands
from maskwright.datasets.scan.facts import SampleFacts
from maskwright.datasets.scan.samples import scan_samples
from maskwright.datasets.splits.duplicates import find_copies
from maskwright.datasets.splits.given import own_splits
from maskwright.datasets.splits.holdout import complete_splits
from maskwright.schema.card import Card
from maskwright.schema.catalog import Catalog, DataOptions, Notes
from maskwright.schema.sample import Sample
from maskwright.schema.window import Window

_LOOK_SIDE = 4


def read_catalog(root: Path, options: DataOptions, model: Card | None = None, *, split: str | None = None) -> Catalog:
    """Read and check every file. Pairs with an error are left out, and the error is among the catalog's problems.

    For a `model`, the data is read in the same way, and its classes are then aligned to the model's.
    If the data has the `split` that is asked for, its splits stay as they are.
    """
    notes = Notes(Path(os.path.abspath(root)))
    files = list_files(notes.root, notes)
    layout = find_layout(files, options, notes)
    class_files = side_files(files, notes.root)
    drawn = name_drawn_classes(layout, options.class_file, class_files, notes) if layout.is_drawn else None

    scanned = _any_left(scan_samples(layout.sources, drawn.codes if drawn else {}, notes), notes)
    bands = model.bands if model else choose_bands([facts.picture for facts in scanned], options.bands, notes)
    positions = locate_bands(scanned, bands, notes)
    scanned = _any_left(positions, notes)

    masks = [facts.mask for facts in scanned]
    table = decide_classes(masks, options, class_files, notes, drawn=drawn, expected=model.classes if model else None)
    classes, unscored = align(table, model.classes, options, notes) if model else (table.classes, frozenset[int]())
    counts = count_classes(scanned, classes, bands, notes)
    scanned = _any_left(counts, notes)

    given = own_splits(layout.labels, files, options.split_lists, notes)
    samples = _samples(scanned, counts, given, notes)
    if model is None:
        if not split or split not in given.values():
            samples = complete_splits(samples, notes)
        audit(samples, scanned, classes, notes)
    return Catalog(
        root=notes.root,
        options=options,
        samples=tuple(samples),
        classes=classes,
        unscored=unscored,
        bands=bands,
        moments={notes.name(facts.image): facts.picture.moments[:, positions[facts]] for facts in scanned},
        thickness=thickness(list(counts.values())),
        own_validation=_has_own_validation(samples, given),
        assumptions=tuple(notes.assumptions),
        problems=tuple(notes.problems),
    )


def _any_left(samples: Collection[SampleFacts], notes: Notes) -> list[SampleFacts]:
    if not samples:
        raise notes.stop("layout", "No pair of image and label is usable.")
    return list(samples)


def _samples(
    scanned: Sequence[SampleFacts], counts: Mapping[SampleFacts, ClassCounts], splits: Mapping[Path, str], notes: Notes
) -> list[Sample]:
    return [
        Sample(
            name=notes.name(facts.image),
            sources=facts.sources,
            window=Window(0, 0, facts.picture.height, facts.picture.width),
            split=splits.get(facts.image, ""),
            digest=facts.digest,
            pixels=counts[facts].pixels,
            look=_look(facts.thumbnail),
            group=notes.name(scanned[first_copy].image),
        )
        for facts, first_copy in zip(scanned, find_copies(scanned), strict=True)
    ]


def _look(thumbnail: np.ndarray) -> np.ndarray:
    return cv2.resize(thumbnail.astype(np.float32), (_LOOK_SIDE, _LOOK_SIDE), interpolation=cv2.INTER_AREA).ravel()


def _has_own_validation(samples: Sequence[Sample], given: Mapping[Path, str]) -> bool:
    """A folder `val` that holds all of the data is no validation split."""
    kept_for_validation = any(sample.split == "val" == given.get(sample.image) for sample in samples)
    return kept_for_validation and len({given.get(sample.image) for sample in samples}) > 1
