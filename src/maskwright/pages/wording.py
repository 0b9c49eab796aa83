"""A run in plain words: its verdict, and the command that repeats it."""

import os
import shlex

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


def verdict(scores: Scores) -> list[str]:
    if scores.miou is None:
        return ["These images have no labelled pixel, so there is no score."]
    # An easy background would flatter the grade.
    graded = [c.iou for c in scores.classes if c.iou is not None and not is_background(c.name)] or [scores.miou]
    lines = [next(text for least, text in _GRADES if np.mean(graded) >= least)]
    if scores.held_out is False:
        lines = ["This score comes from images that the model has trained on, so it says little about new ones."]
    elif scores.interval:
        lines.append(
            "Over many more images like these, expect an mIoU of {} to {}.".format(*map(percent, scores.interval))
        )
    present = [(item.iou or 0.0, at) for at, item in enumerate(scores.classes) if item.pixels]
    iou, weakest = min(present)
    if len(present) > 1 and iou < 0.9:
        missed = np.array(scores.confusion[weakest]) * (np.arange(len(scores.classes)) != weakest)
        own = scores.classes[weakest]
        lines.append(f"The weakest class is {own.name}, with an IoU of {percent(iou)}.")
        if (share := missed.max() / own.pixels) >= 0.01:
            lines[-1] += f" {share:.0%} of its pixels are taken for {scores.classes[missed.argmax()].name}."
    if absent := [item.name for item in scores.classes if not item.pixels]:
        lines.append(f"These images do not test {some(absent)}: none is labelled in them.")
    return lines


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
