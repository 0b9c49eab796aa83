"""Every path in a run folder."""

from contextlib import suppress
from pathlib import Path

from maskwright.errors import FileError
from maskwright.schema.model_config import CONFIG_FILE, WEIGHTS_FILE
from maskwright.support.files import remove, remove_leftovers

MODEL_README = "README.md"
SEEN_FILE = "seen.json"
README_START = "---\nlibrary_name: maskwright\n"


class Run:
    """A run's folder. docs/training.md says what each file holds."""

    def __init__(self, folder: Path, inside: "Run | None" = None) -> None:
        """A fold or a teacher trains `inside` another run."""
        self.folder = folder
        self.to_resume: Path = inside.to_resume if inside else folder
        self.plan = folder / "plan.json"
        self.data = folder / "data.json"
        self.log = folder / "log.txt"
        self.metrics = folder / "metrics.jsonl"
        self.tensorboard = folder / "tensorboard"
        self.checkpoints = folder / "checkpoints"
        self.paced_plan = self.checkpoints / "plan.json"
        self.rate = folder / "rate.json"
        self.folds = folder / "folds"
        self.model = folder / "model"
        self.held_out_model = folder / "model-before-refit"
        # Copies of what `--init` and `distill` start from, so that the run can go on when their sources are gone.
        self.initial_model = folder / "model-initial"
        self.teacher = folder / "model-teacher"
        self.teacher_run = folder / "teacher-in-training"
        self.scores = folder / "scores.json"
        self.table = folder / "scores.csv"
        self.images = folder / "images.json"
        self.examples = folder / "examples.npz"
        self.scenes = folder / "scenes.npz"
        self.report = folder / "report.html"
        self.maps = folder / "maps"
        self.review = folder / "review.json"
        self.review_pictures = folder / "review"

    def pictures(self) -> list[Path]:
        """Those of `review`. Users keep files of their own in a folder of that name."""
        return [path for kind in ("suspect", "next") for path in self.review_pictures.glob(f"{kind}-[0-9][0-9].jpg")]

    def contents(self) -> list[Path]:
        """All that Maskwright writes here, in the order to remove it in: without its plan, the rest is no run."""
        # The folders of pictures and of maps may hold the user's files too. A new map replaces the one before.
        apart = (self.folder, self.to_resume, self.plan, self.data, self.review_pictures, self.maps, self.paced_plan)
        others = [path for path in vars(self).values() if path not in apart]
        return [self.plan, *others, *self.pictures(), self.data]

    def empty(self) -> None:
        """Remove what Maskwright wrote. A file of the user's stays, with the folders that it lies in."""
        models = (self.model, self.held_out_model, self.initial_model, self.teacher)
        own_files = {
            **dict.fromkeys(models, (CONFIG_FILE, WEIGHTS_FILE, SEEN_FILE)),
            self.checkpoints: ("step-*.pt", "step-*.abandoned", "best.pt", self.paced_plan.name),
            self.tensorboard: ("events.out.tfevents.*",),
            self.folds: (self.scores.name,),
            self.teacher_run: (),
        }
        if is_own_readme(self.model / MODEL_README) and not self.model.is_symlink():
            remove(self.model / MODEL_README)
        for path in self.contents():
            if path == self.folds:
                self._empty_folds()
            if path == self.teacher_run and path.is_dir() and not path.is_symlink():
                self.remove_teacher_run()
            if path in own_files and not path.is_symlink():
                _remove_from(path, own_files[path])
            else:
                remove(path)

    def remove_teacher_run(self) -> None:
        Run(self.teacher_run).empty()
        _remove_from(self.teacher_run, ())

    def _empty_folds(self) -> None:
        """Those of `review` lie one level deeper."""
        inner = [folder for folder in self.folds.rglob("*") if folder.is_dir()]
        for folder in inner:
            if folder.name.isdecimal():
                Run(folder).empty()
        for folder in sorted(inner, reverse=True):
            _remove_from(folder, ())


def _remove_from(folder: Path, patterns: tuple[str, ...]) -> None:
    """And the folder itself, if that leaves it empty."""
    remove_leftovers(folder)
    for pattern in patterns:
        for path in folder.glob(pattern):
            remove(path)
    with suppress(OSError):
        folder.rmdir()


def is_own_readme(path: Path) -> bool:
    return path.is_file() and path.read_text("utf-8", "replace").startswith(README_START)


def is_saved(model_folder: Path) -> bool:
    """The folder alone says nothing, since it may hold a user's files."""
    return (model_folder / CONFIG_FILE).is_file()


def before_refit(model_folder: Path) -> Path:
    """For a run's final model, that from before any refit, for which the validation images are still held out."""
    run = Run(model_folder.parent)
    return run.held_out_model if model_folder == run.model and is_saved(run.held_out_model) else model_folder


def missing_model(run: Run) -> FileError:
    """For a run that has started, and has no model."""
    if run.scores.exists():
        return FileError(
            run.folder,
            f"has finished, but its model is gone from {run.model}. If you have moved or renamed that folder, "
            "put it back, or name it in place of the run.",
        )
    return FileError(run.folder, "has not finished training. Go on with `maskwright resume`.")


def is_run_record(path: Path) -> bool:
    """Users have files called `data.json` too."""
    return path.is_file() and b'"digests"' in path.read_bytes()
