"""Every path in a run folder, and the record of the data that the run was trained on."""

import hashlib
from pathlib import Path

from maskwright.errors import some
from maskwright.schema.catalog import Catalog, DataOptions, Problem
from maskwright.schema.record import Record
from maskwright.schema.request import Request, StoredRequest


class Run:
    """A run's folder. docs/training.md says what each file holds."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.plan = folder / "plan.json"
        self.data = folder / "data.json"
        self.log = folder / "log.txt"
        self.metrics = folder / "metrics.jsonl"
        self.checkpoints = folder / "checkpoints"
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
        apart = (self.folder, self.plan, self.data, self.review_pictures)
        others = [path for path in vars(self).values() if path not in apart]
        return [self.plan, *others, *self.pictures(), self.folder / "tensorboard", self.data]


class DataRecord(Record):
    """`data.json`: where the data was, how it was read, and each image's split and content."""

    root: str
    options: DataOptions
    splits: dict[str, str]
    digests: dict[str, str]
    reading: str
    """A hash of the classes and bands."""
    request: StoredRequest
    """The other flags that shaped the run, so that only the same command continues it."""
    assumptions: tuple[str, ...] = ()
    problems: tuple[Problem, ...] = ()
    unlabelled: str | None = None
    """The folder of further images that `distill` was given."""
    inherited: tuple[str, ...] = ()
    """Hashes of the images that an earlier run, which this one learned from, was trained on."""

    def seen(self, *, refitted: bool) -> set[str]:
        """Hashes of all the images whose labels shaped the model."""
        trained = ("train", "val") if refitted else ("train",)
        hashes = set(self.inherited)
        for name, digest in self.digests.items():
            if self.splits[name] in trained:
                of_image, _, _ = digest.partition("-")
                hashes.add(of_image)
        return hashes

    def differences(self, now: "DataRecord") -> list[str]:
        """In words, all that makes `now` another run than this one. The data may have moved."""
        found = self.request.differences(now.request)
        if self.reading != now.reading:
            found.append("the classes, ignored values or bands differ")
        changed = [
            name
            for name in sorted(self.digests | now.digests)
            if self.digests.get(name) != now.digests.get(name) or self.splits.get(name) != now.splits.get(name)
        ]
        if changed:
            found.append(f"these images or their labels changed: {some(changed)}")
        return found

    @classmethod
    def of(cls, catalog: Catalog, request: Request, unlabelled: str | None = None) -> "DataRecord":
        # Without defaults, so that a field added later leaves stored hashes valid.
        reading = "".join(part.model_dump_json(exclude_defaults=True) for part in (catalog.classes, catalog.bands))
        return cls(
            root=str(catalog.root),
            options=catalog.options,
            splits={sample.name: sample.split for sample in catalog.samples},
            digests={sample.name: sample.digest for sample in catalog.samples},
            reading=hashlib.sha256(reading.encode()).hexdigest()[:32],
            request=request,
            assumptions=catalog.assumptions,
            problems=catalog.problems,
            unlabelled=unlabelled,
        )
