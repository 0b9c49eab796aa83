"""The loader: from a dataset spec to a Catalog. It guesses nothing."""

from collections.abc import Mapping, Sequence, Sized
from pathlib import Path
from typing import TypeVar

import cv2
import numpy as np

from maskwright.datasets.audit import audit
from maskwright.datasets.classes.counting import ClassCounts, count_objects, thickness
from maskwright.datasets.pairs import PairReader
from maskwright.datasets.plausibility import warn_of_implausible_labels
from maskwright.datasets.scan.bands import locate_bands
from maskwright.datasets.scan.facts import SampleFacts
from maskwright.datasets.splits.fingerprints import fingerprint
from maskwright.datasets.splits.groups import relations
from maskwright.datasets.splits.holdout import complete_splits
from maskwright.datasets.volume_set import of_one_kind, tell_of_intensities
from maskwright.schema.card import Card
from maskwright.schema.catalog import Catalog, DataOptions, Notes
from maskwright.schema.sample import Sample
from maskwright.schema.spec import DatasetSpec
from maskwright.schema.window import Window

_Sized = TypeVar("_Sized", bound=Sized)
_LOOK_SIDE = 4


def load(
    spec: DatasetSpec, reader: PairReader, data: Path, options: DataOptions, model: Card | None, split: str | None
) -> Catalog:
    """Read and check every pair. What is wrong goes to the reader's notes. `data` is what the user named.

    Some images are held out for validation, unless the data is read for a `model` or has the `split` that is wanted.
    """
    notes, classes, bands = reader.notes, spec.classes, spec.bands
    positions = usable_images(spec, reader, model)
    remedy = "Leave them out with --ignore."
    if spec.places:
        remedy = f"List them under `classes` or `ignore` in {spec.places['classes']}."
    counts = any_left(reader.count(positions, classes, bands, remedy), notes)
    scanned = list(counts)

    samples = _samples(counts, spec, notes)
    if model is None and split not in ("all", *spec.splits.values()):
        samples = complete_splits(samples, classes, bands, notes)
    training = [counts[facts] for facts, sample in zip(scanned, samples, strict=True) if sample.split == "train"]
    catalog = Catalog(
        root=data,
        options=options,
        spec=spec,
        samples=tuple(samples),
        classes=classes,
        unscored=frozenset(),
        bands=bands,
        moments={notes.name(facts.image): facts.picture.moments[:, positions[facts]] for facts in scanned},
        thickness=thickness(training or list(counts.values())),
        objects=count_objects(scanned, classes),
        own_validation=_has_own_validation(samples, spec.splits),
    )
    if model is None:
        if catalog.has_volumes:
            tell_of_intensities(spec.ct_bands, bands, notes)
        audit(catalog, scanned, notes)
    warn_of_implausible_labels(catalog, notes, for_training=model is None)
    return catalog


def usable_images(spec: DatasetSpec, reader: PairReader, model: Card | None) -> dict[SampleFacts, list[int]]:
    """The facts of the pairs that can be read and have the spec's bands, each with where those lie in its files."""
    notes = reader.notes
    scanned = any_left(reader.scan(spec.pairs, spec.classes.drawn, spec.bands), notes)
    alike = any_left(of_one_kind(scanned.values(), spec.spacing, model, notes), notes)
    return any_left(locate_bands(alike, spec.bands, notes), notes)


def any_left(samples: _Sized, notes: Notes) -> _Sized:
    if not samples:
        raise notes.stop("layout", "No pair of image and label is usable.")
    return samples


def _samples(counts: Mapping[SampleFacts, ClassCounts], spec: DatasetSpec, notes: Notes) -> list[Sample]:
    names = [notes.name(facts.image) for facts in counts]
    return [
        Sample(
            name=name,
            sources=facts.sources,
            window=Window(0, 0, facts.picture.height, facts.picture.width),
            split=spec.splits.get(name, ""),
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
        for facts, name, relation in zip(counts, names, relations(list(counts), names, spec.related), strict=True)
    ]


def _look(thumbnail: np.ndarray) -> np.ndarray:
    return cv2.resize(thumbnail.astype(np.float32), (_LOOK_SIDE, _LOOK_SIDE), interpolation=cv2.INTER_AREA).ravel()


def _has_own_validation(samples: Sequence[Sample], given: Mapping[str, str]) -> bool:
    """A split `val` that holds all of the data is no validation split."""
    kept_for_validation = any(sample.split == "val" == given.get(sample.name) for sample in samples)
    return kept_for_validation and len({given.get(sample.name) for sample in samples}) > 1
