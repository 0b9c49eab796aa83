"""What a report tells a newcomer: what its score rests on, and what to do next. Each command runs as it is written."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import count as count_from
from pathlib import Path
from typing import NamedTuple

from maskwright.data.formats.painting import PaintFolder
from maskwright.errors import FileError, count
from maskwright.schema.painting import Painting
from maskwright.schema.plan import Plan
from maskwright.schema.request import AUTO
from maskwright.schema.run_folder import Run
from maskwright.schema.run_record import DataRecord
from maskwright.schema.scores import Scores
from maskwright.support.console import command_line

_MIN_MINUTES = 10
_LONGER = 4
_MIN_REVIEWED = 3
"""Training images, one for each of the review's folds."""


class Step(NamedTuple):
    text: str
    command: str = ""


def basis(scores: Scores, record: DataRecord, plan: Plan) -> str:
    scored = scores.scored.replace(" val ", " validation ").replace(" train ", " training ")
    if not scores.note.startswith("Held out"):
        return f"The score is from {scored}. {scores.note}"
    images = record.trained_on(refitted=plan.stages[-1].refit and scores.split == "test")
    learned = "the other labels" if scores.parts else count(len(images), "other image")
    how, _, rest = scores.note.partition(".")
    refit = "" if how == "Held out" else " The saved model has since learned from both."
    return (
        f"The masks were compared with your labels of {scored}, which the model had never learned from. It had learned "
        f"from {learned}.{refit} So the score is an estimate for new images of the same kind.{rest}"
    )


def next_steps(run: Run, record: DataRecord, plan: Plan, scores: Scores, *, is_good: bool) -> Iterator[Step]:
    folder, request = Path(os.path.abspath(run.folder)), record.request
    painting, images = painting_of(Path(record.root)) or (None, None)
    is_own_code = request.custom_model or request.custom_loss or request.custom_augment
    if not scores.has_only_verdicts:
        yield Step("Look at the pictures below, and judge whether such errors matter for your work.")
    if painting and images:
        text = "Paint where the model is wrong, and on more images. Then press Train again. If the page is closed:"
        yield Step(text, command_line("paint", images, out=painting, init=request.changes.get("init")))
    elif scores.caveat or not scores.held_out:
        yield Step("Label more images, and train again. That gives a better model, and a score to rely on.")
    has_enough = len(record.trained_on(refitted=False)) >= _MIN_REVIEWED
    if has_enough and not (is_good or painting or is_own_code or record.options.anomaly or plan.model.volume):
        yield Step("Look for mistakes in the labels. This adds them to the report:", command_line("review", folder))
    if not (is_good or is_own_code or request.teacher or request.plan_digest or record.options.anomaly):
        longer = command_line(
            "train",
            painting or record.root,
            out=_free(f"{folder}-longer"),
            time=None if request.steps else f"{max(math.ceil(_LONGER * (plan.seconds or 0) / 60), _MIN_MINUTES)}m",
            steps=request.steps and _LONGER * request.steps,
            model=None if request.model == AUTO else request.model,
            encoder=request.encoder,
            fps=request.fps,
            init=request.changes.get("init"),
            unlabelled=record.unlabelled,
            **record.options.flags(),
        )
        yield Step("Train for longer:", longer)
    if request.custom_model:
        yield Step("Predict new images from Python, with your module as `module=` of `maskwright.predict`.")
        return
    text = "Write masks for all your images:" if images else "Predict new images. Put their folder in place of IMAGES:"
    flags = {"out": _free(f"{folder}-masks"), "overlays": True, "objects": plan.model.objects or None}
    yield Step(text, command_line("predict", folder, images or "IMAGES", **flags))


def painting_of(root: Path) -> tuple[Path, Path] | None:
    """Its folder and that of its images, if the data is a painting. The page trains on a copy inside the painting."""
    with suppress(FileError):
        for found in (PaintFolder(root.parent.parent.parent), PaintFolder(root)):
            if found.exists() and (found.folder == root or found.runs == root.parent.parent):
                return found.folder, found.images(Painting.load(found.painting))
    return None


def _free(name: str) -> str:
    names = (f"{name}-{number}" if number > 1 else name for number in count_from(1))
    return next(one for one in names if not os.path.lexists(one))
