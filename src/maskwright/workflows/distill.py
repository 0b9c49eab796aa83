"""`distill`: a run on its teacher's data, whose request names that teacher."""

import os
from pathlib import Path

from maskwright.errors import FileError, MaskwrightError
from maskwright.models.families import family_of
from maskwright.models.segmenter import find_model
from maskwright.planning.distillation import choose_student
from maskwright.runs.folder import Run
from maskwright.runs.history import find_record, run_data
from maskwright.schema.card import Card, refuse_volumes
from maskwright.schema.request import Request
from maskwright.schema.results import TrainResult
from maskwright.training.options import Options
from maskwright.workflows.training import train_run
from maskwright.workflows.training_data import DataSource


def distill_run(
    teacher: Path,
    run: Run,
    unlabelled: str | None,
    request: Request,
    options: Options,
    *,
    started: float,
    skip_bad: bool,
    overwrite: bool,
) -> TrainResult:
    """Train `run` on what the run `teacher` trained on, and on the images in `unlabelled`."""
    folder = Path(os.path.abspath(find_model(teacher)))
    record = find_record(folder)
    card = Card.in_folder(folder)
    refuse_volumes(card, "`distill`")
    if record is None:
        raise FileError(teacher, "is a model without its run, so its labels are unknown. Pass the run's folder.")
    if family_of(card.model).needs_module:
        raise MaskwrightError("`distill` cannot load a module of your own as the teacher.")
    if run.folder.resolve() == folder.parent.resolve():
        raise FileError(run.folder, "is the teacher's own run. Choose another --out.")

    request = request.replace(model=choose_student(request.model, card), teacher=str(_before_any_refit(folder)))
    root, data_options = run_data(record, None)
    if skip_bad:
        data_options = data_options.replace(skip_bad=True)
    source = DataSource(root, data_options, unlabelled, teacher=card)
    return train_run(run, source, request, options, started=started, overwrite=overwrite)


def _before_any_refit(folder: Path) -> Path:
    """After a refit the model from before it teaches, so that the validation images stay held out."""
    before = Run(folder.parent).held_out_model
    return before if before.exists() else folder
