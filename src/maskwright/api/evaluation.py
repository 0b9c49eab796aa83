"""`evaluate` scores a model, and `score` scores masks."""

from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from maskwright.api.reading import DataFlags, PathLike, data_options, tell
from maskwright.api.runs import find_record, held_out_split, read_for_model, samples_of
from maskwright.console import progress, say
from maskwright.errors import FileError, MaskwrightError, count, some
from maskwright.readers import read_mask_pairs
from maskwright.schema.card import Card
from maskwright.schema.catalog import Catalog, Sample
from maskwright.schema.plan import Precision
from maskwright.schema.run import DataRecord, Run
from maskwright.schema.scores import Scores

if TYPE_CHECKING:
    import torch


def evaluate(
    run: PathLike,
    data: PathLike | None = None,
    *,
    split: str | None = None,
    device: str = "auto",
    precision: Precision = "fp32",
    module: "torch.nn.Module | None" = None,
    **flags: Unpack[DataFlags],
) -> Scores:
    """Score a model at the labels' own size: on the run's held-out images, or on all of `data`, unless a split is named.

    `module` is a fresh copy of your own module, if the run trained one.
    """
    from maskwright import kit
    from maskwright.models.segmenter import find_model

    folder = find_model(Path(run))
    record = find_record(folder)
    options = data_options(data or (record.root if record else None), flags)
    with kit.process_group(device) as found:
        catalog = read_for_model(Card.load(folder / "model.json"), record, data, options)
        if data is None and record:
            _check_complete(catalog, record, split or held_out_split(catalog), skip_bad=options.skip_bad)
        split = split or (None if data is None else "all")
        scores = score_run(
            folder, catalog, record, split, found, precision=precision, custom=module, as_saved=data is not None
        )
    say(str(scores))
    return scores


def _check_complete(catalog: Catalog, record: DataRecord, split: str, *, skip_bad: bool) -> None:
    now = {sample.name: sample.digest for sample in catalog.samples}
    names = [name for name, own in record.splits.items() if split in (own, "all")]
    if (gone := [name for name in names if name not in now]) and not skip_bad:
        raise MaskwrightError(
            f"These images of the run are gone from {catalog.root}: {some(gone)}. Use --skip-bad to go on."
        )
    if changed := [name for name in names if now.get(name, record.digests[name]) != record.digests[name]]:
        say(f"  warning: these images or their labels have changed since training: {some(changed)}.")


def score_run(
    folder: Path,
    catalog: Catalog,
    record: DataRecord | None,
    split: str | None,
    device: "torch.device",
    *,
    precision: Precision = "fp32",
    custom: "torch.nn.Module | None" = None,
    as_saved: bool = False,
) -> Scores:
    """Score the model in `folder`, and say whether it trained on these images.

    After a refit, the validation split is scored with the model from before it, unless `as_saved`.
    """
    import copy

    from maskwright.inference.model import Predictor
    from maskwright.inference.scoring import score_samples
    from maskwright.models.segmenter import load_segmenter

    run = Run(folder.parent)
    samples = samples_of(catalog, split or held_out_split(catalog))
    splits = {sample.split for sample in samples}
    refitted = run.held_out_model.exists() and folder != run.held_out_model
    before_refit = refitted and folder == run.model and splits == {"val"} and not as_saved
    model = load_segmenter(run.held_out_model if before_refit else folder, copy.deepcopy(custom))
    scores = score_samples(Predictor(model, device, precision), samples, catalog.classes)
    scores = scores.replace(split=(splits.pop() or None) if len(splits) == 1 else None)
    if record is None:
        return scores
    seen = _seen(samples, record, ("train", "val") if refitted and not before_refit else ("train",))
    if seen:
        return scores.replace(
            held_out=False, note=f"Not held out: the model trained on {count(seen, 'image')} of these."
        )
    refit = ", scored with the model from before its refit on them" if before_refit else ""
    return scores.replace(held_out=True, note=f"Held out{refit}.")


def _seen(samples: tuple[Sample, ...], record: DataRecord, trained: tuple[str, ...]) -> int:
    images = {digest.partition("-")[0] for name, digest in record.digests.items() if record.splits[name] in trained}
    return sum(sample.digest.partition("-")[0] in images for sample in samples)


def score(
    predicted: PathLike,
    truth: PathLike,
    *,
    split: str | None = None,
    **flags: Unpack[DataFlags],
) -> Scores:
    """Score a folder of masks from any tool against a folder of true masks, or against a whole data set."""
    from maskwright.inference.scoring import count_mask, new_matrix, to_scores

    options = data_options(truth, flags)
    found = read_mask_pairs(Path(predicted), Path(truth), options, split)
    total, scored = new_matrix(found.classes), 0
    with progress("Scoring", len(found.pairs)) as advance:
        for pair in found.pairs:
            matrix = new_matrix(found.classes)
            try:
                count_mask(pair.predicted, pair.truth, pair.image, (found.predicted_classes, found.classes), matrix)
                total.add_state(matrix.state_dict())
                scored += 1
            except FileError as error:
                found.notes.error("mismatch", f"This file {error.cause}", Path(str(error.path)))
            advance()
    tell(found.notes.assumptions, found.notes.problems, skip_bad=options.skip_bad and scored > 0)
    scores = to_scores(total.compute(all_processes=False), found.classes, scored).replace(split=split)
    say(str(scores))
    return scores
