"""What a score is worth: whether its images were held out, and what flatters it."""

from collections.abc import Collection, Sequence
from pathlib import Path

from maskwright.data.splits.leakage import seen_among, seen_in
from maskwright.errors import count
from maskwright.schema.catalog import Catalog
from maskwright.schema.model_config import ModelConfig
from maskwright.schema.run_folder import Run, is_saved
from maskwright.schema.run_record import DataRecord
from maskwright.schema.sample import SPARSE_FRACTION, Sample
from maskwright.schema.scores import Scores


def described(
    scores: Scores, folder: Path, samples: Sequence[Sample], catalog: Catalog, record: DataRecord | None
) -> Scores:
    """With their split, and with whether the model in `folder` trained on these labelled pixels."""
    splits = {sample.split for sample in samples}
    common_split = splits.pop() if len(splits) == 1 else None
    scores = scores.replace(split=common_split or None, leak=flattery(samples))
    if record is None:
        return scores
    before_refit = Run(folder.parent).held_out_model
    refitted = is_saved(before_refit) and folder != before_refit
    seen = seen_among(samples, catalog, seen_in(record, refitted=refitted))
    if seen:
        note = f"Not held out: the model, or one that it learned from, trained on {count(seen, 'image')} of these."
        return scores.replace(held_out=False, note=note)

    names = record.trained_on(refitted=refitted)
    digests = {record.digests[name] for name in names}
    related = related_among(samples, [sample for sample in catalog.samples if sample.digest in digests])
    refit = ", scored with the model from before its refit on them" if folder == before_refit else ""
    note = f"Held out{refit}.{_of_fitting(folder, samples, record)}{of_sparse_labels(samples)}"
    return scores.replace(held_out=True, note=note, leak=flattery(samples, related))


def _of_fitting(folder: Path, scored: Sequence[Sample], record: DataRecord) -> str:
    """It follows a note."""
    settings = ModelConfig.in_folder(folder).postprocessing
    validation = {record.digests[name] for name, split in record.splits.items() if split == "val"}
    if settings and settings.validation_objects and any(one.side or one.digest in validation for one in scored):
        return " Four settings of its post-processing were fitted on these labels, which flatters a little."
    return ""


def related_among(scored: Sequence[Sample], trained: Collection[Sample]) -> int:
    """Parts of scenes are left out. That they lie beside trained ones goes without saying."""
    groups = {sample.group for sample in trained}
    return sum(sample.group in groups for sample in scored if not sample.side)


def flattery(scored: Sequence[Sample], related: int = 0) -> str:
    """What makes a score on these look better than it is. So many of them are `related` to training images."""
    return f"{_of_leak(related)} {_of_model_made(scored)}".strip()


def _of_leak(related: int) -> str:
    if not related:
        return ""
    return (
        f"The splits leak: {count(related, 'image')} of these share a series, a parent or a patient with training "
        "images, or are near-copies. Expect less on unrelated ones."
    )


def _of_model_made(scored: Sequence[Sample]) -> str:
    number = sum(sample.is_model_made for sample in scored)
    return f"The labels of {count(number, 'image')} of these are model-made, which flatters." if number else ""


def of_sparse_labels(scored: Sequence[Sample]) -> str:
    """It follows a note."""
    are_sparse = all(
        sample.side.cut.kind == "region" if sample.side else sample.pixels.sum() < SPARSE_FRACTION * sample.window.area
        for sample in scored
    )
    return " Sparse labels seldom lie on edges, so judge those by eye." if are_sparse else ""
