"""Finding the data of a run again, and knowing which of it the model has seen."""

import os
from collections.abc import Sequence
from pathlib import Path

from maskwright.errors import FileError
from maskwright.runs.folder import Run, is_saved
from maskwright.runs.record import DataRecord
from maskwright.schema.catalog import DataOptions
from maskwright.schema.plan import Plan
from maskwright.schema.sample import Sample
from maskwright.schema.spec import is_spec
from maskwright.schema.traces import Trace
from maskwright.support.files import PathLike


def find_record(model_folder: Path) -> DataRecord | None:
    """The record of the run that a model folder lies in, if it still lies in one."""
    path = Run(model_folder.parent).data
    return DataRecord.load(path) if path.is_file() else None


def seen_by(source: Path) -> list[Trace]:
    """The images that shaped a run, its model folder or one of its files, if the run is still around it."""
    for folder in (source, *source.parents[:2]):
        run = Run(folder)
        if run.data.is_file() and run.plan.is_file():
            refitted = is_saved(run.held_out_model) and not source.is_relative_to(run.held_out_model)
            return DataRecord.load(run.data).seen(refitted=refitted)
    return []


def inherited_by(plan: Plan) -> list[Trace]:
    """The images that shaped the plan's starting weights or its teacher."""
    sources = plan.init, plan.teacher and plan.teacher.model
    return [trace for source in sources if source for trace in seen_by(Path(source))]


def run_data(record: DataRecord, moved_to: PathLike | None) -> tuple[PathLike, DataOptions]:
    """The run's own data and the flags to read it with. A class file inside the data moves with it."""
    if moved_to is None:
        if not Path(record.root).exists():
            raise FileError(
                record.root,
                "held the run's data, but is gone. Tell the run where it is now: maskwright resume RUN DATA",
            )
        return record.root, record.options
    if is_spec(Path(moved_to)):
        return moved_to, DataOptions(skip_bad=record.options.skip_bad)
    classes = record.options.classes
    if classes and Path(classes).is_relative_to(record.root):
        classes = os.path.abspath(Path(moved_to) / Path(classes).relative_to(record.root))
    return moved_to, record.options.replace(classes=classes)


def model_to_score(folder: Path, samples: Sequence[Sample]) -> Path:
    """After a refit, the validation split is scored with the model from before it."""
    run = Run(folder.parent)
    refitted = folder == run.model and is_saved(run.held_out_model)
    on_validation = {sample.split for sample in samples} == {"val"}
    return run.held_out_model if refitted and on_validation else folder
