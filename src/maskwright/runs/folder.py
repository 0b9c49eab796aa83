"""Every path in a run folder."""

from pathlib import Path


class Run:
    """A run's folder. docs/training.md says what each file holds."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.plan = folder / "plan.json"
        self.data = folder / "data.json"
        self.log = folder / "log.txt"
        self.metrics = folder / "metrics.jsonl"
        self.checkpoints = folder / "checkpoints"
        self.paced_plan = self.checkpoints / "plan.json"
        self.rate = folder / "rate.json"
        self.folds = folder / "folds"
        self.model = folder / "model"
        self.held_out_model = folder / "model-before-refit"
        # Copies of what `--init` and `distill` start from, so that the run can go on when their sources are gone.
        self.initial_model = folder / "model-initial"
        self.teacher = folder / "model-teacher"
        self.scores = folder / "scores.json"
        self.table = folder / "scores.csv"
        self.images = folder / "images.json"
        self.examples = folder / "examples.npz"
        self.report = folder / "report.html"
        self.review = folder / "review.json"
        self.review_pictures = folder / "review"

    def pictures(self) -> list[Path]:
        """Those of `review`. Users keep files of their own in a folder of that name."""
        return [path for kind in ("suspect", "next") for path in self.review_pictures.glob(f"{kind}-[0-9][0-9].jpg")]

    def contents(self) -> list[Path]:
        """All that Maskwright writes here, in the order to remove it in: without its plan, the rest is no run."""
        # The folder of pictures may hold the user's files too.
        apart = (self.folder, self.plan, self.data, self.review_pictures, self.paced_plan)
        others = [path for path in vars(self).values() if path not in apart]
        return [self.plan, *others, *self.pictures(), self.folder / "tensorboard", self.data]


def is_run_record(path: Path) -> bool:
    """Users have files called `data.json` too."""
    return path.is_file() and b'"digests"' in path.read_bytes()
