"""Whether a model has trained on the labelled pixels that it is scored on, by hashes, fingerprints and places."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from maskwright.data.splits import groups
from maskwright.data.splits.spatial import coarse_classes, stride_of
from maskwright.io.geo import moved_between
from maskwright.io.sides import apart_from
from maskwright.schema.catalog import Catalog
from maskwright.schema.classes import IGNORE
from maskwright.schema.model_config import WEIGHTS_FILE
from maskwright.schema.plan import Plan
from maskwright.schema.run_folder import SEEN_FILE, Run, is_saved
from maskwright.schema.run_record import DataRecord
from maskwright.schema.sample import Digest, Sample
from maskwright.schema.splits import ImageFingerprint, PackedGrid, SeenImages

MIN_COPY_LIKENESS = 0.92
"""The correlation of two textures from which they show one image."""
_PRINTED_FREQUENCIES = slice(4, 20)
_PRINT_SIDE = _PRINTED_FREQUENCIES.stop - _PRINTED_FREQUENCIES.start
_MIN_CONTRAST = 0.005
_MIN_NORM = 4.0
"""The texture of a flat image stays shorter than 1, and so matches nothing."""
_MAX_WITH_GRIDS = 32
"""Of more images than this, each counts as labelled all over."""
_WHOLLY_LABELLED = 0.9
_MAX_OTHER_BITS = 24
_SAME_MINORITY = 0.02
"""Images from a fixed camera look like copies. Those are told apart by their labels."""
_MIN_FRACTION_SEEN = 0.01
"""Of an image's labelled cells. Two regions that only touch can share a cell."""


def fingerprint(thumbnail: np.ndarray) -> str:
    """256 bits in hexadecimal, of which a copy in the same orientation has nearly all. Runs store it. Empty if it is flat."""
    texture = texture_of(thumbnail)
    if np.linalg.norm(texture) < MIN_COPY_LIKENESS:
        return ""
    return np.packbits(cv2.dct(texture)[_PRINTED_FREQUENCIES, _PRINTED_FREQUENCIES] > 0).tobytes().hex()


def as_bytes(fingerprints: Sequence[str]) -> np.ndarray:
    return np.array([list(bytes.fromhex(one) or bytes(_PRINT_SIDE**2 // 8)) for one in fingerprints], np.uint8)


def bits_apart(one: str, others: np.ndarray) -> np.ndarray:
    """[orientations, others], from a fingerprint in each flip and turn, the plain one first. A flat image has no orientations.

    A flip turns the signs of the odd frequencies along its axis.
    """
    if not one:
        return np.zeros((0, len(others)), int)
    bits = np.unpackbits(as_bytes([one])).reshape(_PRINT_SIDE, _PRINT_SIDE)
    odd = np.arange(_PRINTED_FREQUENCIES.start, _PRINTED_FREQUENCIES.stop, dtype=np.uint8) % 2
    orientations = [
        side ^ down ^ across for side in (bits, bits.T) for down in (0, odd[:, None]) for across in (0, odd)
    ]
    return np.array([np.bitwise_count(others ^ np.packbits(orientation)).sum(1) for orientation in orientations])


def texture_of(thumbnail: np.ndarray) -> np.ndarray:
    """Fine structure with its contrast evened out, so that a shared frame or vignette does not make a match."""
    plane = thumbnail.astype(np.float32)
    detail = plane - cv2.blur(plane, (3, 3))
    ordered = np.sort(np.abs(detail), axis=None)  # `np.median` takes ten times as long.
    median = (ordered[(ordered.size - 1) // 2] + ordered[ordered.size // 2]) / 2
    detail = np.tanh(detail / (median + _MIN_CONTRAST))
    return detail / max(float(np.linalg.norm(detail)), _MIN_NORM)


class _Trained(NamedTuple):
    known: ImageFingerprint
    cells: np.ndarray | None
    """Where its labels were trained on. None stands for everywhere."""


def fingerprints_of(catalog: Catalog) -> dict[str, ImageFingerprint]:
    """Of all images that a run on this data may train on."""
    samples = catalog.split(*Catalog.REFITTED)
    fingerprints = {}
    for sample in samples:
        known = ImageFingerprint(fingerprint=sample.fingerprint, minority=_minority(sample), footprint=sample.footprint)
        is_partly_labelled = sample.pixels.sum() < _WHOLLY_LABELLED * sample.window.area
        if sample.cut or (is_partly_labelled and len(samples) <= _MAX_WITH_GRIDS and not sample.scan):
            labelled = coarse_classes(sample, catalog.classes, catalog.bands) != IGNORE
            known = known.replace(labelled=PackedGrid.of(labelled), stride=_cell_fractions(sample))
        fingerprints[sample.name] = known
    return fingerprints


def _minority(sample: Sample) -> float:
    return float(1 - sample.pixels.max() / sample.pixels.sum()) if sample.pixels.any() else 0.0


def _cell_fractions(sample: Sample) -> tuple[float, float]:
    return stride_of(sample) / sample.width, stride_of(sample) / sample.height


def _seen_in(record: DataRecord, *, refitted: bool) -> SeenImages:
    """All images whose labels shaped a run's model, each as far as they did."""
    earlier = record.seen_earlier()
    found = list(earlier.images)
    for name in record.trained_on(refitted=refitted):
        known = record.traces.get(name, ImageFingerprint()).replace(digest=Digest.parse(record.digests[name]).image)
        cut = record.cuts.get(name)
        if cut and known.labelled and not refitted:
            kept = known.labelled.unpacked() * apart_from(cut, cut.held_out).cells
            known = known.replace(labelled=PackedGrid.of(kept))
        found.append(known)
    return earlier.replace(images=found)


def seen_by(source: Path) -> SeenImages:
    """The images that shaped a run, a model folder or a file of weights: by the run that wrote it, or else by its folder."""
    source = source.parent if source.name == WEIGHTS_FILE else source
    for run in map(Run, (source, *source.parents[:2])):
        is_own = source in (run.folder, run.model, run.held_out_model) or source.parent == run.checkpoints
        if is_own and run.data.is_file() and run.plan.is_file():
            refitted = is_saved(run.held_out_model) and source != run.held_out_model
            return _seen_in(DataRecord.load(run.data), refitted=refitted)
    stored = (Run(source).model if is_saved(Run(source).model) else source) / SEEN_FILE
    return SeenImages.load(stored) if stored.is_file() else SeenImages(is_complete=False)


def write_seen(run: Run) -> None:
    """Into its model folders, which may be copied away from it."""
    for folder in filter(is_saved, (run.model, run.held_out_model)):
        seen_by(folder).without_places().save(folder / SEEN_FILE)


def inherited_by(plan: Plan) -> list[SeenImages]:
    """The images that shaped the plan's starting weights and its teacher."""
    return [seen_by(Path(source)) for source in (plan.init, plan.teacher and plan.teacher.model) if source]


def seen_among(samples: Sequence[Sample], catalog: Catalog, fingerprints: Sequence[ImageFingerprint]) -> int:
    """How many have labelled pixels that a model trained on, by the fingerprints of what it saw."""
    return sum(which_are_seen(samples, catalog, fingerprints))


def which_are_seen(samples: Sequence[Sample], catalog: Catalog, fingerprints: Sequence[ImageFingerprint]) -> list[bool]:
    if not fingerprints:
        return [False] * len(samples)
    trained = [_Trained(one, one.labelled.unpacked() > 0 if one.labelled else None) for one in fingerprints]
    boxes = {crs: groups.boxes_of([one.known.footprint for one in trained], crs) for crs in _systems(samples)}
    digests = np.array([one.known.digest for one in trained])
    prints = as_bytes([one.known.fingerprint for one in trained])

    def is_seen(sample: Sample) -> bool:
        same = [trained[index] for index in np.flatnonzero(digests == sample.image_digest)]
        other_bits = bits_apart(sample.fingerprint, prints)
        for orientation, index in np.argwhere(other_bits <= _MAX_OTHER_BITS).tolist():
            if not _is_copy(sample, trained[index], other_bits[orientation, index]):
                continue
            is_turned = other_bits[orientation, index] < other_bits[0, index]
            same.append(trained[index]._replace(cells=None) if is_turned else trained[index])
        if any(one.cells is None for one in same):
            return True
        meeting = []
        if sample.footprint:
            (box,) = groups.boxes_of([sample.footprint])
            overlaps = groups.overlap(groups.shared_sides(box, boxes[sample.footprint.crs]))
            meeting = [trained[index] for index in np.flatnonzero(overlaps)]
        return bool(same or meeting) and _fraction_seen(sample, catalog, same, meeting) > _MIN_FRACTION_SEEN

    return list(map(is_seen, samples))


def _systems(samples: Sequence[Sample]) -> set[str]:
    return {sample.footprint.crs for sample in samples if sample.footprint}


def _is_copy(sample: Sample, alike: _Trained, other_bits: int) -> bool:
    """Of an image whose fine structure is nearly the same."""
    if alike.known.minority == 0:
        return False
    is_labelled_alike = abs(_minority(sample) / alike.known.minority - 1) <= _SAME_MINORITY
    return is_labelled_alike or alike.cells is not None or (other_bits == 0 and _minority(sample) > 0)


def _fraction_seen(sample: Sample, catalog: Catalog, same: list[_Trained], meeting: list[_Trained]) -> float:
    """`same` show the same image, and `meeting` some of the same ground."""
    rows, columns = np.nonzero(coarse_classes(sample, catalog.classes, catalog.bands) != IGNORE)
    fractions = np.minimum((np.stack([columns, rows]) + 0.5) * np.array(_cell_fractions(sample))[:, None], 1 - 1e-9)
    is_seen = np.zeros(len(rows), bool)
    for one in same:
        is_seen |= _was_trained_at(one, fractions)
    for one in meeting:
        here, there = sample.footprint, one.known.footprint
        assert here is not None
        assert there is not None
        is_seen |= _was_trained_at(one, there.in_image(moved_between(here.on_map(fractions), here.crs, there.crs)))
    return float(is_seen.mean()) if len(rows) else 0.0


def _was_trained_at(trained: _Trained, fractions: np.ndarray) -> np.ndarray:
    """`fractions` are of its width and height, [2, points]."""
    is_inside = np.asarray(((fractions >= 0) & (fractions < 1)).all(0))
    if trained.cells is not None:
        columns, rows = (fractions[:, is_inside] / np.array(trained.known.stride)[:, None]).astype(int)
        is_inside[is_inside] = trained.cells[rows, columns]
    return is_inside
