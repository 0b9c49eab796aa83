"""What a score is worth: whether its images were held out, and what flatters it."""

from collections.abc import Collection, Sequence
from pathlib import Path

from maskwright.data.splits.leakage import seen_among, seen_by
from maskwright.errors import count
from maskwright.schema.catalog import Catalog
from maskwright.schema.model_config import ModelConfig
from maskwright.schema.run_folder import Run, is_saved
from maskwright.schema.run_record import DataRecord
from maskwright.schema.sample import SPARSE_FRACTION, Sample
from maskwright.schema.scores import Scores
from maskwright.schema.splits import SeenImages

UNKNOWN_TRAINING = "Not known to be held out: the record of the model's training images is incomplete."


def described(
    scores: Scores, folder: Path, samples: Sequence[Sample], catalog: Catalog, record: DataRecord | None
) -> Scores:
    """With their split, and with whether the model in `folder` trained on these labelled pixels."""
    splits = {sample.split for sample in samples}
    common_split = splits.pop() if len(splits) == 1 else None
    scores = scores.replace(split=common_split or None, leak=flattery(samples))
    held_out, doubt = is_held_out(samples, catalog, seen_by(folder))
    if not held_out:
        return scores.replace(held_out=held_out, note=doubt)
    if record is None:
        return scores.replace(held_out=True, note=f"Held out.{of_sparse_labels(samples)}")

    before_refit = Run(folder.parent).held_out_model
    refitted = is_saved(before_refit) and folder != before_refit
    names = record.trained_on(refitted=refitted)
    digests = {record.digests[name] for name in names}
    related = related_among(samples, [sample for sample in catalog.samples if sample.digest in digests])
    refit = " The final model was then refitted on these labels too." if folder == before_refit else ""
    note = f"Held out.{refit}{_of_fitting(folder, samples, record)}{of_sparse_labels(samples)}"
    return scores.replace(held_out=True, note=note, leak=flattery(samples, related))


def is_held_out(samples: Sequence[Sample], catalog: Catalog, seen: SeenImages) -> tuple[bool | None, str]:
    """None where that is not known. With the reason, unless they are."""
    if number := seen_among(samples, catalog, seen.images):
        return False, f"Not held out: the model, or one that it learned from, trained on {number:,} of these."
    return (True, "") if seen.is_complete else (None, UNKNOWN_TRAINING)


def _of_fitting(folder: Path, scored: Sequence[Sample], record: DataRecord) -> str:
    """It follows a note."""
    config = ModelConfig.in_folder(folder)
    validation = record.validation_digests()
    is_fitted = config.thresholds or (config.postprocessing and config.postprocessing.validation_objects)
    if is_fitted and any(one.side or one.digest in validation for one in scored):
        fitted = "Its thresholds" if config.thresholds else "Its post-processing settings"
        return f" {fitted} were fitted on these labels, so the score is slightly optimistic."
    return ""


def related_among(scored: Sequence[Sample], trained: Collection[Sample]) -> int:
    """Parts of scenes are left out. That they lie beside trained ones goes without saying."""
    groups, names = {sample.group for sample in trained}, {sample.name for sample in trained}
    return sum(one.group in groups or bool(one.membership.near_copies & names) for one in scored if not one.side)


def flattery(scored: Sequence[Sample], related: int = 0) -> str:
    """What makes a score on these look better than it is. So many of them are `related` to training images."""
    return f"{_of_leak(related)} {_of_model_made(scored)}".strip()


def _of_leak(related: int) -> str:
    if not related:
        return ""
    return (
        f"The splits leak, so the score is optimistic. Related to training images (same series, source or patient, or "
        f"near-copies): {count(related, 'image')}."
    )


def _of_model_made(scored: Sequence[Sample]) -> str:
    number = sum(sample.is_model_made for sample in scored)
    return f"The labels of {count(number, 'image')} are model-made, so the score is optimistic." if number else ""


def of_sparse_labels(scored: Sequence[Sample]) -> str:
    """It follows a note."""
    are_sparse = (
        all(
            sample.side.cut.kind == "region"
            if sample.side
            else sample.pixels.sum() < SPARSE_FRACTION * sample.window.area
            for sample in scored
        )
        and not any(sample.sources.label and sample.sources.label.is_bounded for sample in scored)
        and any(sample.pixels.any() for sample in scored)
    )
    objects = " Spurious objects outside the labels are not counted."
    has_objects = any(sample.sources.has_objects for sample in scored)
    return (
        f" Sparse labels rarely cover boundaries, so judge those by eye.{objects * has_objects}" if are_sparse else ""
    )
