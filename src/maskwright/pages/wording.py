"""A run in plain words: its verdict, and the command that repeats it."""

import os
import shlex
from collections.abc import Iterator

import numpy as np

from maskwright.errors import some
from maskwright.runs.folder import DataRecord, Run
from maskwright.schema.classes import is_background
from maskwright.schema.scores import Scores, percent

_GRADES = (
    (0.85, "The masks match the labels closely."),
    (0.7, "The masks match the labels well, with errors at edges and in the harder classes."),
    (0.5, "The masks find most regions, but have many errors. Check them before you rely on them."),
    (0.0, "The masks match the labels poorly. Train for longer, and check the labels with `maskwright review`."),
)
"""The least mean IoU for each."""
_WEAK_IOU = 0.9
"""The weakest class is named only below this."""
_LEAST_CONFUSION = 0.01
"""The share of its pixels from which the class that it is taken for is named too."""


def verdict(scores: Scores) -> list[str]:
    if scores.miou is None:
        return ["These images have no labelled pixel, so there is no score."]
    return [*_grade(scores, scores.miou), *_weakest_class(scores), *_untested_classes(scores)]


def _grade(scores: Scores, miou: float) -> Iterator[str]:
    if scores.held_out is False:
        yield "This score comes from images that the model has trained on, so it says little about new ones."
        return
    # An easy background would flatter the grade.
    ious = [item.iou for item in scores.classes if item.iou is not None and not is_background(item.name)]
    graded = np.mean(ious) if ious else miou
    yield next(text for least, text in _GRADES if graded >= least)
    if scores.interval:
        low, high = scores.interval
        yield f"Over many more images like these, expect an mIoU of {percent(low)} to {percent(high)}."


def _weakest_class(scores: Scores) -> Iterator[str]:
    labelled = [(item.iou or 0.0, index) for index, item in enumerate(scores.classes) if item.pixels]
    iou, index = min(labelled)
    if len(labelled) == 1 or iou >= _WEAK_IOU:
        return
    weakest = scores.classes[index]
    text = f"The weakest class is {weakest.name}, with an IoU of {percent(iou)}."
    mistaken = np.array(scores.confusion[index])
    mistaken[index] = 0
    share = mistaken.max() / weakest.pixels
    if share >= _LEAST_CONFUSION:
        text += f" {share:.0%} of its pixels are taken for {scores.classes[mistaken.argmax()].name}."
    yield text


def _untested_classes(scores: Scores) -> Iterator[str]:
    names = [item.name for item in scores.classes if not item.pixels]
    if names:
        yield f"These images do not test {some(names)}: none is labelled in them."


def command(run: Run, record: DataRecord) -> str:
    """For a POSIX shell. Values follow an `=`, so that none is taken for a flag."""
    folder = os.path.abspath(run.folder)
    words = ["maskwright", "train", record.root, "--plan", os.path.abspath(run.plan), "--out", f"{folder}-again"]
    for name, value in record.options.model_dump(exclude_defaults=True).items():
        flag = "--" + name.replace("_", "-")
        words += (
            [flag] if value is True else [f"{flag}={one}" for one in (value if isinstance(value, tuple) else [value])]
        )
    request = record.request
    if "teacher" in request:
        teacher = os.path.dirname(request["teacher"])
        words = ["maskwright", "distill", teacher, *filter(None, [record.unlabelled]), "--out", f"{folder}-again"]
        words += [f"--model={request['--model']}", f"--seed={request['seed']}"]
        words += [f"--steps={request['--steps']}" if "--steps" in request else f"--time={request['--time']}s"]
    return shlex.join(words + ([f"--folds={request['--folds']}"] if "--folds" in request else []))
