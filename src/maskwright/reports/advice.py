"""What a report tells a newcomer: what its score means, what it rests on, and what to do next, in commands that run."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from maskwright.data.formats.painting import PaintFolder
from maskwright.errors import FileError, count
from maskwright.schema.metrics import (
    AUROC,
    CASE_DICE,
    FALSE_ALARM_RATE,
    FOREGROUND_IOU,
    MIOU,
    MISS_RATE,
    OBJECT_F1,
    percent,
)
from maskwright.schema.painting import Painting
from maskwright.schema.plan import Plan
from maskwright.schema.request import AUTO
from maskwright.schema.run_folder import Run
from maskwright.schema.run_record import DataRecord
from maskwright.schema.scores import Scores, Verdicts
from maskwright.support.console import command_line
from maskwright.support.files import unused_name

DEFINITIONS = {
    AUROC: "The chance that a defective image gets a higher score than a good one. 50 is guessing, and 100 is perfect.",
    MISS_RATE: "The share of the images with something to find in which the model finds nothing.",
    FALSE_ALARM_RATE: "The share of the images with nothing to find in which the model marks something.",
    OBJECT_F1: "100 if every labelled object is found, and nothing else. An object is found if its IoU with a predicted one is over 50.",
    "count error": "How far the number of predicted objects is off, image by image, as a share of the labelled ones.",
    CASE_DICE: "The Dice of each volume, averaged over the volumes and the classes but the background.",
    FOREGROUND_IOU: "The IoU of the one class beside the background. The background is easy, so it is left out.",
    MIOU: "The mean of the IoU of all classes, including any background. A rare class counts as much as a common one.",
    "pixel accuracy": "The share of pixels that get the right class. It is high wherever one class fills the image.",
    "multi-label accuracy": "The share of right yes-or-no answers, one for each class at each pixel. It is high wherever classes are small.",
}
_GRADES = (
    (0.85, "The masks match the labels closely."),
    (0.7, "The masks match the labels well, with errors at edges and in the harder classes."),
    (0.5, "The masks find most regions, but have many errors. Check them before you rely on them."),
    (0.0, "The masks match the labels poorly."),
)
"""The least mean IoU for each."""
_OBJECT_GRADES = (
    (0.85, "The objects match the labels closely."),
    (0.7, "Most objects match the labels, but some are missed, merged or spurious."),
    (0.5, "Many objects are missed, merged or spurious. Check the counts before you rely on them."),
    (0.0, "The objects match the labels poorly, so do not rely on the counts."),
)
"""The least object F1 for each."""
_MAX_WRONG_VERDICTS = 0.05
"""With a larger share of false alarms or of misses, the masks get no grade."""
_FEW_WRONG_VERDICTS = 0.02
"""Of all images. One false alarm is a large share of a single empty image."""
_TOO_MANY_ABSENT = 0.25
"""Of the classes."""
_WEAK_IOU = 0.9
"""The weakest class is named only below this."""
_MIN_CONFUSION = 0.01
"""The share of its pixels from which the class that it is taken for is named too."""
_MISS_RATE = 0.05
_MIN_MINUTES = 10
_LONGER = 4
_MIN_REVIEWED = 3
"""Training images, one for each of the review's folds."""


class Step(NamedTuple):
    text: str
    command: str = ""


def verdict(scores: Scores) -> list[str]:
    """The scores in a few sentences, from a grade."""
    if scores.verdicts and scores.leads_with_verdicts:
        return [scores.text.verdict_line, *_better_flags(scores.verdicts)]
    if scores.headline.value is None:
        return ["These images have no labelled pixel, so there is no score."]
    return [*_grade(scores), *_weakest_class(scores), *filter(None, [scores.text.absent])]


def _grade(scores: Scores) -> Iterator[str]:
    lead, objects = scores.headline, scores.objects
    if scores.held_out is False:
        yield f"On labels that it trained on, the model has {lead.short}. That says little about new {scores.text.noun}s."
        return
    if np.mean([not item.pixels for item in scores.classes]) >= _TOO_MANY_ABSENT:
        yield "Too many classes have no scored labels, so the masks get no grade. Label every class in more images."
        return
    graded = lead.value or 0
    if lead.name == CASE_DICE:
        graded /= 2 - graded  # As an IoU.
    ious = [item.iou for item in scores.foreground if item.iou is not None]
    is_helped_by_background = lead.name == MIOU and ious and len(scores.foreground) < len(scores.classes)
    if is_helped_by_background:
        graded = float(np.mean(ious))
    if scores.verdicts and _are_often_wrong(scores.verdicts):
        yield f"The model often gets the wrong verdict on whether there is anything to find. {scores.text.verdict_line}"
        yield from _better_flags(scores.verdicts)
    else:
        yield next(text for least, text in (_OBJECT_GRADES if lead.name == OBJECT_F1 else _GRADES) if graded >= least)
        if scores.verdicts:
            yield scores.text.verdict_line
    if is_helped_by_background:
        yield f"Without the background, the mean IoU is {percent(graded)}."
    if objects and objects.recall is not None and objects.precision is not None:
        yield f"It finds {objects.recall:.0%} of the objects, and {objects.precision:.0%} of those that it counts are right."
    if lead.span and not scores.text.caveat:
        yield f"Over many more {scores.part_kind or scores.text.noun}s like these, expect its {lead.name} to be {lead.span}."


def _are_often_wrong(verdicts: Verdicts) -> bool:
    wrong = verdicts.as_scored
    if wrong.errors <= _FEW_WRONG_VERDICTS * (verdicts.empty_images + verdicts.other_images):
        return False
    has_many_false_alarms = wrong.false_alarms > _MAX_WRONG_VERDICTS * verdicts.empty_images
    return has_many_false_alarms or wrong.missed > _MAX_WRONG_VERDICTS * verdicts.other_images


def _better_flags(verdicts: Verdicts) -> Iterator[str]:
    best = verdicts.fewest_errors
    if best.errors < verdicts.as_scored.errors:
        yield f"With `{best.flags}`, that would be {best}."


def _weakest_class(scores: Scores) -> Iterator[str]:
    labelled = [(item.iou or 0.0, index) for index, item in enumerate(scores.classes) if item.pixels]
    iou, index = min(labelled, default=(1, 0))
    is_only_foreground = len(labelled) == 2 and scores.background is not None and scores.held_out is not False
    if len(labelled) == 1 or is_only_foreground or iou >= _WEAK_IOU:
        return
    weakest = scores.classes[index]
    text = f"The weakest class is \u201c{weakest.name}\u201d, with an IoU of {percent(iou)}."
    if scores.multi_label:
        yield f"{text} Its recall is {percent(weakest.recall)}, and its precision {percent(weakest.precision)}."
        return
    mistaken = np.array(scores.confusion[index])
    mistaken[index] = 0
    share = mistaken.max() / weakest.pixels
    if share >= _MIN_CONFUSION:
        text += f" {share:.0%} of it is predicted as \u201c{scores.classes[mistaken.argmax()].name}\u201d."
    yield text


def basis(scores: Scores, record: DataRecord, plan: Plan) -> str:
    if not scores.held_out:
        return f"The score is from {scores.text.scored}. {scores.text.remarks}"
    images = record.trained_on(refitted=plan.stages[-1].refit and scores.split == "test")
    number = plan.steps if plan.model.detects_anomalies else len(images)  # A step of a memory bank is an image.
    learned = "the other labels" if scores.parts else count(number, f"other {scores.text.noun}")
    how = f"The model had learned from {learned}, and never from these."
    if scores.folds:
        how = "They were dealt into folds, and each fold was predicted by a model that had learned from the others."
    reach = scores.text.reach or f"So the score is an estimate for new {scores.text.noun}s of the same kind." * (
        not scores.leak
    )
    return f"Predictions were compared with your labels of {scores.text.scored}. {how} {reach} {scores.text.remarks}"


def next_steps(run: Run, record: DataRecord, plan: Plan, scores: Scores) -> Iterator[Step]:
    folder, request, nouns = Path(os.path.abspath(run.folder)), record.request, f"{scores.text.noun}s"
    painting, images = painting_of(Path(record.root)) or (None, None)
    is_own_code = request.custom_model or request.custom_loss or request.custom_augment
    is_good = verdict(scores)[0] in (_GRADES[0][1], _OBJECT_GRADES[0][1])
    has_trade_off = scores.text.rates and scores.verdicts and scores.verdicts.curve and not scores.of_volumes
    could_improve = not (is_good or is_own_code or record.options.anomaly)
    if not scores.has_only_verdicts:
        yield Step("Look at the images below, and judge whether such errors matter for your work.")
    if painting and images:
        text = "Paint where the model is wrong, and on more images. Then press Train again. If the page is closed:"
        yield Step(text, command_line("paint", images, out=painting, init=request.changes.get("init")))
    elif (scores.of_defects or has_trade_off) and not request.custom_model:
        text = (
            "Choose a threshold. Sort new images into PARTS/good, with nothing to find, and PARTS/bad. This gives the flags for `predict` "
            f"with the fewest false alarms at a miss rate of {_MISS_RATE:.0%}:"
        )
        yield Step(text, command_line("evaluate", folder, "PARTS", miss_rate=_MISS_RATE))
    elif scores.text.caveat or not scores.held_out:
        yield Step(f"Label more {nouns}, and train again. That gives a better model, and a score to rely on.")
    has_enough = len(record.trained_on(refitted=False)) >= _MIN_REVIEWED
    if could_improve and has_enough and not (painting or plan.model.volume or plan.model.downsample):
        yield Step("Look for mistakes in the labels. This adds them to the report:", command_line("review", folder))
    if could_improve and not (request.teacher or request.plan_digest):
        out = unused_name(f"{folder}-longer")
        yield Step("Train for longer:", _longer(record, plan, painting or record.root, out))
        if scores.held_out and not painting:
            yield Step("See whether that really helped:", command_line("compare", folder, out))
    if request.custom_model:
        yield Step(f"Predict new {nouns} from Python, with your module as `module=` of `maskwright.predict`.")
        return
    text = "Write masks for all your images:" if images else f"Predict new {nouns}. Replace IMAGES with their folder:"
    flags = {"overlays": True, "objects": plan.model.objects or None, "summary": bool(scores.verdicts) or None}
    yield Step(text, command_line("predict", folder, images or "IMAGES", out=unused_name(f"{folder}-masks"), **flags))


def _longer(record: DataRecord, plan: Plan, data: str | Path, out: str) -> str:
    """The same request, with a larger budget."""
    request = record.request
    flags = {key: request.changes.get(key) for key in ("init", "seed")}
    changes = {key: value for key, value in request.changes.items() if key not in flags and not key.endswith("steps")}
    return command_line(
        "train",
        data,
        out=out,
        time=None if request.steps else f"{max(math.ceil(_LONGER * (plan.seconds or 0) / 60), _MIN_MINUTES)}m",
        steps=request.steps and _LONGER * request.steps,
        model=None if request.model == AUTO else request.model,
        encoder=request.encoder,
        fps=request.fps,
        folds=request.folds,
        unlabelled=record.unlabelled,
        set=[f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in changes.items()],
        **flags,
        **record.options.flags(),
    )


def painting_of(root: Path) -> tuple[Path, Path] | None:
    """Its folder and that of its images, if the data is a painting. The page trains on a copy inside the painting."""
    with suppress(FileError):
        for found in (PaintFolder(root.parent.parent.parent), PaintFolder(root)):
            if found.exists() and (found.folder == root or found.runs == root.parent.parent):
                return found.folder, found.images(Painting.load(found.painting))
    return None
