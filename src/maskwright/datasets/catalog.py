"""The order in which a folder becomes a Catalog."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import cv2
import numpy as np

from maskwright.datasets.accounting import account_for_files
from maskwright.datasets.audit import audit
from maskwright.datasets.classes.align import align
from maskwright.datasets.classes.class_files import side_files
from maskwright.datasets.classes.counting import ClassCounts, count_classes, count_objects, thickness
from maskwright.datasets.classes.decision import decide_classes
from maskwright.datasets.classes.drawn import Drawn, name_drawn_classes
from maskwright.datasets.classes.objects import as_numbered, find_numbered_objects
from maskwright.datasets.layout.listing import list_files
from maskwright.datasets.layout.sources import Layout, find_layout
from maskwright.datasets.modalities import find_ct_bands
from maskwright.datasets.painted.folder import PaintFolder
from maskwright.datasets.painted.layout import read_painting
from maskwright.datasets.plausibility import warn_of_implausible_labels
from maskwright.datasets.scan.bands import choose_bands, locate_bands
from maskwright.datasets.scan.facts import SampleFacts
from maskwright.datasets.scan.samples import scan_samples
from maskwright.datasets.splits.duplicates import find_copies, fingerprint
from maskwright.datasets.splits.families import Relation, find_relations
from maskwright.datasets.splits.given import own_splits
from maskwright.datasets.splits.holdout import complete_splits
from maskwright.datasets.volume_set import of_one_kind
from maskwright.schema.card import Card
from maskwright.schema.catalog import Catalog, DataOptions, Notes
from maskwright.schema.classes import IGNORE, Classes
from maskwright.schema.sample import Sample
from maskwright.schema.window import Window

T = TypeVar("T")
_LOOK_SIDE = 4


def read_catalog(
    root: Path, options: DataOptions, model: Card | None = None, *, split: str | None = None, by_value: bool = False
) -> Catalog:
    """Read and check every file. Pairs with an error are left out, and the error is among the catalog's problems.

    For a `model`, the data is read in the same way, and its classes are then aligned to the model's.
    If the data has the `split` that is asked for, its splits stay as they are.
    With `by_value`, the class files in the folder are passed over.
    """
    root = Path(os.path.abspath(root))
    notes = Notes(root)
    files, class_files, layout, drawn = _find_labels(options, notes, by_value=by_value)
    codes = drawn.codes if drawn else {}

    scanned = _any_left(scan_samples(layout.sources, codes, notes), notes)
    scanned = _any_left(of_one_kind(scanned, options, model, notes), notes)
    bands = model.bands if model else choose_bands([facts.picture for facts in scanned], options.bands, notes)
    positions = {facts.image: found for facts, found in locate_bands(scanned, bands, notes).items()}
    scanned = _any_left([facts for facts in scanned if facts.image in positions], notes)
    scanned = _with_gaps_of_chosen_bands(scanned, layout, codes, positions, notes)

    expected = model.classes if model else None
    masks = [facts.mask for facts in scanned if facts.label.is_plain_mask]
    numbered = find_numbered_objects(masks, options, class_files, expected, notes)
    if numbered:
        sources = [replace(facts.sources, label=as_numbered(facts.label, numbered)) for facts in scanned]
        scanned = _any_left(scan_samples(sources, codes, notes, positions), notes)

    masks = [facts.mask for facts in scanned if not facts.is_empty]
    form = next((facts.label.form for facts in scanned if not facts.is_empty), None)
    if masks:
        table = decide_classes(masks, options, class_files, notes, drawn=drawn, expected=expected, form=form)
        classes, unscored = align(table, model.classes, options, notes) if model else (table.classes, frozenset[int]())
    else:
        classes, unscored = _classes_without_labels(expected, notes), frozenset()
    counts = count_classes(scanned, classes, bands, notes)
    scanned = _any_left(counts, notes)

    given = own_splits(
        layout.labels, [path for path in files if path not in notes.left_out], options.split_lists, notes
    )
    copies = find_copies(scanned)
    scans = [facts.picture.scan for facts in scanned if facts.picture.scan]
    splits = [given.get(facts.image, "") for facts in scanned]
    samples = _samples(scanned, counts, splits, find_relations(scanned, copies, splits, options.group, notes), notes)
    if model is None and (not split or split not in given.values()):
        samples = complete_splits(samples, classes, bands, notes)
    training = [counts[facts] for facts, sample in zip(scanned, samples, strict=True) if sample.split == "train"]
    catalog = Catalog(
        root=root,
        options=options,
        samples=tuple(samples),
        classes=classes,
        unscored=unscored,
        bands=bands,
        moments={notes.name(facts.image): facts.picture.moments[:, positions[facts.image]] for facts in scanned},
        thickness=thickness(training or list(counts.values())),
        objects=count_objects(scanned, classes),
        own_validation=_has_own_validation(samples, given),
        ct_bands=find_ct_bands(scans, bands, files, notes) if scans and not model else frozenset(),
    )
    if model is None:
        audit(catalog, scanned, notes)
    warn_of_implausible_labels(catalog, notes, for_training=model is None)
    left_out = account_for_files(files, samples, options, notes)
    return replace(catalog, assumptions=tuple(notes.assumptions), problems=tuple(notes.problems), left_out=left_out)


def _find_labels(
    options: DataOptions, notes: Notes, *, by_value: bool
) -> tuple[list[Path], list[Path], Layout, Drawn | None]:
    """All files, the class files among them, each image's label, and the classes if labels have them by name."""
    painted = PaintFolder(notes.root)
    if painted.exists():
        if options.images or options.masks or options.classes or options.objects:
            raise notes.stop(
                "layout",
                "A painting has its own images and classes, and no objects. Leave out --images, --masks, --classes and --objects.",
            )
        return [], [], *read_painting(painted, notes)
    files = list_files(notes.root, notes)
    layout = find_layout(files, options, notes)
    class_files = [] if by_value else side_files(files, notes.root)
    drawn = name_drawn_classes(layout.labels.values(), layout.categories, options.class_file, class_files, notes)
    return files, class_files, layout, drawn


def _with_gaps_of_chosen_bands(
    scanned: list[SampleFacts],
    layout: Layout,
    codes: Mapping[str, int],
    positions: Mapping[Path, list[int]],
    notes: Notes,
) -> list[SampleFacts]:
    """The first scan took a gap in any band for no data, because the bands were not chosen yet."""
    stale = {f.image for f in scanned if f.picture.missing and len(set(positions[f.image])) < f.picture.bands}
    if not stale:
        return scanned
    again = scan_samples([sources for sources in layout.sources if sources.path in stale], codes, notes, positions)
    by_image = {facts.image: facts for facts in again}
    return [by_image.get(facts.image, facts) for facts in scanned]


def _classes_without_labels(expected: Classes | None, notes: Notes) -> Classes:
    """Images that all hold nothing can still show a model's false alarms."""
    if expected is None:
        raise notes.stop("layout", "No image has a usable label. Add labels, or say where they are with --masks.")
    if expected.background == IGNORE:
        raise notes.stop("layout", "No image has a usable label, and the model has no background class. Add labels.")
    return expected


def _any_left(samples: Collection[T], notes: Notes) -> list[T]:
    if not samples:
        raise notes.stop("layout", "No pair of image and label is usable.")
    return list(samples)


def _samples(
    scanned: Sequence[SampleFacts],
    counts: Mapping[SampleFacts, ClassCounts],
    splits: Sequence[str],
    relations: Sequence[Relation],
    notes: Notes,
) -> list[Sample]:
    return [
        Sample(
            name=notes.name(facts.image),
            sources=facts.sources,
            window=Window(0, 0, facts.picture.height, facts.picture.width),
            split=split,
            digest=facts.digest,
            pixels=counts[facts].pixels,
            look=_look(facts.thumbnail),
            group=relation.group,
            bands=facts.picture.bands,
            scan=facts.picture.scan,
            kin=relation.kin,
            fingerprint=fingerprint(facts.thumbnail),
            footprint=relation.footprint,
        )
        for facts, split, relation in zip(scanned, splits, relations, strict=True)
    ]


def _look(thumbnail: np.ndarray) -> np.ndarray:
    return cv2.resize(thumbnail.astype(np.float32), (_LOOK_SIDE, _LOOK_SIDE), interpolation=cv2.INTER_AREA).ravel()


def _has_own_validation(samples: Sequence[Sample], given: Mapping[Path, str]) -> bool:
    """A folder `val` that holds all of the data is no validation split."""
    kept_for_validation = any(sample.split == "val" == given.get(sample.image) for sample in samples)
    return kept_for_validation and len({given.get(sample.image) for sample in samples}) > 1
