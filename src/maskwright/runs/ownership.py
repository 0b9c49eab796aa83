"""Whether a folder may be written as a run: afresh, or going on with what is there."""

from contextlib import ExitStack
from pathlib import Path

from maskwright.errors import FileError, some
from maskwright.runs.folder import DataRecord, Run
from maskwright.runs.lock import locked
from maskwright.support.files import remove


class Claim(ExitStack):
    """The lock on a run. A new run's folder is made only when there is something to write, by the first process."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run, self._held = run, False

    def _hold(self) -> None:
        if not self._held:
            self.enter_context(locked(self.run.folder))
            self._held = True

    def exists(self) -> bool:
        """Whether the folder holds a run, which is then locked. Raises if it holds something else."""
        run = self.run
        if run.folder.exists() and not run.folder.is_dir():
            raise FileError(run.folder, "is a file. Give --out a folder.")
        if _is_record(run.data):
            self._hold()
            return run.plan.exists()
        # This is no run, so not even --overwrite may remove what is here.
        if strangers := [path.name for path in run.contents() if path.exists()]:
            raise FileError(run.folder, f"is not a run, but holds {some(strangers)}. Choose another --out.")
        return False

    def is_unfinished(self, *, overwrite: bool, score: bool) -> bool:
        if not self.exists() or overwrite:
            return False
        if self.run.scores.exists() or (self.run.model.exists() and not score):
            raise FileError(
                self.run.folder, "holds a finished run. Choose another --out, or replace it with --overwrite."
            )
        return True

    def start(self, record: DataRecord) -> None:
        """Empty the run. It counts as started once its plan is written."""
        if not self._held:
            self._hold()
            if self.run.plan.exists():
                raise FileError(self.run.folder, "was started by another command meanwhile. Choose another --out.")
        for path in self.run.contents():
            remove(path)
        record.save(self.run.data)


def _is_record(path: Path) -> bool:
    return path.is_file() and b'"digests"' in path.read_bytes()


def relink(run: Run, now: DataRecord) -> None:
    """Note where the run's data is now. Any other change to the data or the settings is refused."""
    was = DataRecord.load(run.data)
    differences = [
        f"{key} was {was.request.get(key, 'not given')[:40]} and is {now.request.get(key, 'not given')[:40]}"
        for key in sorted({*was.request, *now.request})
        if was.request.get(key) != now.request.get(key)
    ]
    if was.reading != now.reading:
        differences.append("the classes, ignored values or bands differ")
    names = sorted({*was.digests, *now.digests})
    if changed := [
        n for n in names if (was.digests.get(n), was.splits.get(n)) != (now.digests.get(n), now.splits.get(n))
    ]:
        differences.append(f"these images or their labels changed: {some(changed)}")
    if differences:
        raise FileError(
            run.folder,
            f"holds a run that this command does not continue: {'; '.join(differences)}. "
            "Go on with the first data and settings, choose another --out, or start afresh with --overwrite.",
        )
    was.replace(root=now.root, options=now.options).save(run.data)
