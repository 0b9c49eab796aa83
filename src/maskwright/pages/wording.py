"""A run in plain words: its verdict, and the command that repeats it."""

import os
from collections.abc import Iterator

import numpy as np

from maskwright.runs.folder import Run
from maskwright.runs.record import DataRecord
from maskwright.schema.classes import is_background
from maskwright.schema.scores import Scores, Verdicts, percent
from maskwright.support.shell import command_line

_GRADES = (
    (0.85, "The masks match the labels closely."),
    (0.7, "The masks match the labels well, with errors at edges and in the harder classes."),
    (0.5, "The masks find most regions, but have many errors. Check them before you rely on them."),
    (0.0, "The masks match the labels poorly. Train for longer, and check the labels with `maskwright review`."),
)
"""The least mean IoU for each."""
_MOST_WRONG_VERDICTS = 0.05
"""With a larger share of false alarms or of misses, the masks get no grade."""
_FEW_WRONG_VERDICTS = 0.02
"""Of all images. One false alarm is a large share of a single empty image."""
_WEAK_IOU = 0.9
"""The weakest class is named only below this."""
_LEAST_CONFUSION = 0.01
"""The share of its pixels from which the class that it is taken for is named too."""


def verdict(scores: Scores) -> list[str]:
    if scores.miou is None:
        return ["These images have no labelled pixel, so there is no score."]
    return [*_grade(scores, scores.miou), *_weakest_class(scores), *filter(None, [scores.absent])]


def foreground_iou(scores: Scores) -> float | None:
    """The mean over the classes but the background, if there is one. It is easy, and would flatter."""
    others = [item for item in scores.classes if item.name != scores.background and not is_background(item.name)]
    ious = [item.iou for item in others if item.iou is not None]
    return float(np.mean(ious)) if ious and len(others) < len(scores.classes) else None


def _grade(scores: Scores, miou: float) -> Iterator[str]:
    if scores.held_out is False:
        yield f"On labels that it has trained on, its mIoU is {percent(miou)}. That says little about new images."
        return
    graded = foreground_iou(scores)
    if scores.verdicts and _are_often_wrong(scores.verdicts):
        yield f"The model often gives an image the wrong verdict. {scores.verdicts}"
        yield from _better_flags(scores.verdicts)
    else:
        yield next(text for least, text in _GRADES if (miou if graded is None else graded) >= least)
        if scores.verdicts:
            yield str(scores.verdicts)
    if graded is not None:
        yield f"Without the background, the IoU is {percent(graded)}."
    objects = scores.objects
    if objects and objects.recall is not None and objects.precision is not None:
        yield f"It finds {objects.recall:.0%} of the objects, and {objects.precision:.0%} of those that it counts are right."
    if scores.interval:
        low, high = scores.interval
        yield f"Over many more {scores.part_kind or 'image'}s like these, expect an mIoU of {percent(low)} to {percent(high)}."


def _are_often_wrong(verdicts: Verdicts) -> bool:
    wrong = verdicts.as_scored
    if wrong.errors <= _FEW_WRONG_VERDICTS * (verdicts.empty_images + verdicts.other_images):
        return False
    has_many_false_alarms = wrong.false_alarms > _MOST_WRONG_VERDICTS * verdicts.empty_images
    return has_many_false_alarms or wrong.missed > _MOST_WRONG_VERDICTS * verdicts.other_images


def _better_flags(verdicts: Verdicts) -> Iterator[str]:
    best = verdicts.fewest_errors
    if best.errors < verdicts.as_scored.errors:
        yield f"With {best.flags}, that would be {best.false_alarms:,} and {best.missed:,}."


def _weakest_class(scores: Scores) -> Iterator[str]:
    labelled = [(item.iou or 0.0, index) for index, item in enumerate(scores.classes) if item.pixels]
    iou, index = min(labelled)
    is_only_foreground = len(labelled) == 2 and scores.background is not None and scores.held_out is not False
    if len(labelled) == 1 or is_only_foreground or iou >= _WEAK_IOU:
        return
    weakest = scores.classes[index]
    text = f"The weakest class is {weakest.name}, with an IoU of {percent(iou)}."
    mistaken = np.array(scores.confusion[index])
    mistaken[index] = 0
    share = mistaken.max() / weakest.pixels
    if share >= _LEAST_CONFUSION:
        text += f" {share:.0%} of its pixels are taken for {scores.classes[mistaken.argmax()].name}."
    yield text


def command(run: Run, record: DataRecord) -> str:
    out = f"{os.path.abspath(run.folder)}-again"
    request = record.request
    if request.teacher is None:
        plan = os.path.abspath(run.plan)
        return command_line("train", record.root, plan=plan, out=out, **record.options.flags(), folds=request.folds)
    return command_line(
        "distill",
        os.path.dirname(request.teacher),
        *filter(None, [record.unlabelled]),
        out=out,
        model=request.model,
        seed=request.changes["seed"],
        time=f"{request.seconds}s" if request.steps is None else None,
        steps=request.steps,
    )
