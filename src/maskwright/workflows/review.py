"""`review`: judge each label by a model that did not train on it, and rank the images to label next."""

import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from maskwright import kit
from maskwright.datasets.for_model import read_for_model
from maskwright.datasets.reading import unlabelled_images
from maskwright.datasets.splits.folds import for_folds
from maskwright.errors import FileError, MaskwrightError
from maskwright.models.segmenter import find_model, load_segmenter, place
from maskwright.pages.rendering import write_report
from maskwright.planning.variants import for_review
from maskwright.rasters.display.previews import write_picture
from maskwright.runs.folder import Run
from maskwright.runs.ownership import lock_existing
from maskwright.runs.record import DataRecord
from maskwright.schema.card import Card, refuse_volumes
from maskwright.schema.catalog import DataOptions
from maskwright.schema.plan import Plan
from maskwright.schema.review import Pick, Review
from maskwright.support.console import say
from maskwright.support.files import PathLike, remove
from maskwright.training.options import Options
from maskwright.workflows.review_rankings import Pictures, find_suspects, pick_next
from maskwright.workflows.runtime import Runtime

_MOST_SAID = 10
_LEAST_FOLDS = 2


def review_run(path: Path, unlabelled: PathLike | None, options: Options, *, folds: int, skip_bad: bool) -> Review:
    run = Run(find_model(path).parent)
    if not run.data.is_file():
        raise FileError(path, "is a model without its run, so its labels are unknown. Pass the run's folder.")
    with ExitStack() as locks, kit.process_group(options.device) as device:
        if kit.world_size() > 1:
            raise MaskwrightError("`review` runs in one process. Start it without torchrun.")
        lock_existing(run, locks)
        card, plan = Card.in_folder(run.model), Plan.load(run.plan)
        refuse_volumes(card, "`review`")
        catalog = read_for_model(card, DataRecord.load(run.data), None, DataOptions(skip_bad=skip_bad))
        new = [] if unlabelled is None else unlabelled_images(unlabelled, catalog, skip_bad=skip_bad)
        catalog = for_folds(catalog, _LEAST_FOLDS)
        catalog = replace(catalog, samples=catalog.split("train"))

        runtime = Runtime.of(device, options, time.monotonic())
        suspects, pictures = find_suspects(run, catalog, for_review(plan), folds, runtime)
        picks: list[Pick] = []
        if new:
            model = place(load_segmenter(run.model, options.module), device)
            picks, pick_pictures = pick_next(run, model, plan.precision, catalog, new)
            pictures |= pick_pictures
        review = Review(suspects=tuple(suspects), label_next=tuple(picks))
        _write(run, review, pictures)
    _tell(run, review)
    return review


def _write(run: Run, review: Review, pictures: Pictures) -> None:
    for earlier in run.pictures():
        remove(earlier)
    for name, picture in pictures.items():
        write_picture(run.folder / name, picture)
    review.save(run.review)
    write_report(run, run.report)


def _tell(run: Run, review: Review) -> None:
    if review.suspects:
        say("Check these labels first:")
    for suspect in review.suspects[:_MOST_SAID]:
        say(f"  {suspect.score:5.1f}  {suspect.image}: {suspect.reason}")
    if review.label_next:
        say("Label these next:")
    for pick in review.label_next[:_MOST_SAID]:
        say(f"  {pick.score:5.2f}  {pick.image}")
    say(f"The whole ranking is in {run.review}, and the pictures are in {run.report}.")
