"""Whether a folder may be written as a run: afresh, or going on with what is there. For the first process only."""

from contextlib import ExitStack

from maskwright.errors import FileError, some
from maskwright.runs.folder import Run, is_run_record, is_saved
from maskwright.runs.lock import locked
from maskwright.runs.record import DataRecord


def lock_existing(run: Run, locks: ExitStack) -> bool:
    """Whether the folder is a run's. It is then locked until `locks` closes. Raises if it holds something else."""
    if run.folder.exists() and not run.folder.is_dir():
        raise FileError(run.folder, "is a file. Give --out a folder.")
    if is_run_record(run.data):
        locks.enter_context(locked(run.folder))
        return True
    # This is no run, so not even --overwrite may remove what is here.
    strangers = [path.name for path in run.contents() if path.exists()]
    if strangers:
        raise FileError(run.folder, f"is not a run, but holds {some(strangers)}. Choose another --out.")
    return False


def lock_new(run: Run, locks: ExitStack) -> None:
    """Make the folder and lock it. This waits until there is something to write, so a refused call leaves nothing."""
    locks.enter_context(locked(run.folder))
    if run.plan.exists():
        raise FileError(run.folder, "was started by another command meanwhile. Choose another --out.")


def is_unfinished(run: Run, *, score: bool) -> bool:
    """Whether the run has started. Raises if it has finished too, which without `score` takes only its model."""
    if not run.plan.exists():
        return False
    if run.scores.exists() or (is_saved(run.model) and not score):
        raise FileError(run.folder, "holds a finished run. Choose another --out, or replace it with --overwrite.")
    return True


def reset(run: Run, record: DataRecord) -> None:
    """Empty the run, and note its data. It counts as started once its plan is written."""
    run.empty()
    record.save(run.data)


def relink(run: Run, now: DataRecord) -> None:
    """Note where the run's data is now. Any other change to the data or the settings is refused."""
    was = DataRecord.load(run.data)
    differences = was.differences(now)
    if differences:
        raise FileError(
            run.folder,
            f"holds a run that this command does not continue: {'; '.join(differences)}. "
            "Go on with the first data and settings, choose another --out, or start afresh with --overwrite.",
        )
    was.replace(root=now.root, options=now.options).save(run.data)
