"""What the commands return."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from maskwright.errors import count, some
from maskwright.schema.catalog import LeftOut, Problem, are_skippable, split_counts, warning_lines
from maskwright.schema.classes import Value
from maskwright.schema.metrics import ERROR_RATES, Interval
from maskwright.schema.plan import Plan
from maskwright.schema.record import Record
from maskwright.schema.scores import Scores
from maskwright.support.console import aligned, table

_MAX_CLASSES_SHOWN = 40
_MAX_ERRORS_OF_A_KIND = 10


class ClassCount(Record):
    name: str
    value: Value
    pixels: int


class PlacedSample(Record):
    image: str
    """Its path under the data's folder."""
    split: str
    group: str
    """The first image of its group."""


class CheckResult(Record):
    ok: bool
    """Whether `train` would start with these options."""
    pairs: int
    classes: tuple[ClassCount, ...]
    overlapping: bool
    """Whether a pixel can have several classes, or none."""
    unit: Literal["pixel", "voxel"]
    """What all counts of `pixels` are of."""
    labelled_pixels: int
    ignored_pixels: int
    splits: dict[str, int]
    assumptions: tuple[str, ...]
    problems: tuple[Problem, ...]
    bands: int
    """How many the model will see."""
    objects: int | None
    """How many the labels hold, if they are separate objects."""
    left_out: tuple[LeftOut, ...]
    """Every file that is not used."""
    samples: tuple[PlacedSample, ...]

    def __str__(self) -> str:
        return self.describe([("splits", split_counts(self.splits))])

    def describe(self, overview: Sequence[tuple[str, str]], *, verbose: bool = False) -> str:
        lines = [
            *self.assumptions,
            *(
                f"Not used: {len(group.files):,} {group.reason} [{some(group.files, len(group.files) if verbose else 2)}]"
                for group in self.left_out
            ),
            "Data:",
            *aligned([*overview, ("no label", count(self.ignored_pixels, self.unit))]),
            "",
            *self._class_table(),
            *([one.line(len(one.files)) for one in self.problems] if verbose else self._problem_lines()),
            self._verdict(),
        ]
        return "\n".join(lines)

    def _class_table(self) -> list[str]:
        total = max(self.labelled_pixels, 1)
        largest = sorted(self.classes, key=lambda item: -item.pixels)[:_MAX_CLASSES_SHOWN]
        shown = [item for item in self.classes if item in largest]
        rows = [(item.name, str(item.value), f"{item.pixels:,}", f"{item.pixels / total:.2%}") for item in shown]
        lines = table(("class", "value", f"{self.unit}s", "share"), rows)
        if len(shown) < len(self.classes):
            lines.append(f"  and {count(len(self.classes) - len(shown), 'smaller class')}; --json lists all.")
        return lines

    def _problem_lines(self) -> list[str]:
        errors = [problem for problem in self.problems if problem.severity == "error"]
        seen: Counter[str] = Counter()
        lines = []
        for problem in errors:
            seen[problem.kind] += 1
            if seen[problem.kind] <= _MAX_ERRORS_OF_A_KIND:
                lines.append(str(problem))
        if len(lines) < len(errors):
            lines.append(f"and {len(errors) - len(lines):,} more like these; --verbose lists all.")
        return [*warning_lines(self.problems), *lines]

    def _verdict(self) -> str:
        errors = sum(problem.severity == "error" for problem in self.problems)
        warnings = len(list(warning_lines(self.problems)))
        if self.ok:
            advice = "Ready to train." if not warnings else "Ready to train, once you have read the warnings."
        elif are_skippable(self.problems):
            advice = "Fix the errors, or leave their files out with --skip-bad."
        else:
            advice = "Fix the errors."
        return f"{count(errors, 'error')}, {count(warnings, 'warning')}. {advice}"


class Throughput(Record):
    """`rate.json`: on the machine that trained it, from pixels in memory to a mask."""

    fps: float
    height: int
    width: int
    """Of the training image of median size."""
    slices: int | None = None
    of_slides: bool = False
    """`fps` is then for a slide without glass, which prediction skips."""
    hardware: str
    arithmetic: str

    @property
    def pace(self) -> str:
        """Such as `12 images a second`, or `an image in 3.5 s`."""
        if self.of_slides:
            return f"{self.fps * self.height * self.width / 1e6:,.2f} megapixels of tissue a second"
        text = images_a_second(self.fps)
        return text.replace("an image", "a volume").replace("images", "volumes") if self.slices else text

    def __str__(self) -> str:
        size = "the model's level" if self.of_slides else f"{self.width} x {self.height} pixels"
        if self.slices:
            size = f"{self.slices} x {self.height} x {self.width} voxels, without resampling"
        return f"{self.pace} at {size}, on {self.hardware}, in {self.arithmetic}"


def images_a_second(fps: float) -> str:
    if fps < 1:
        return f"an image in {1 / fps:,.1f} s"
    return f"{fps:,.{0 if fps >= 20 else 1}f} images a second"


class TrainResult(Record):
    run: Path | None
    """None after a dry run."""
    plan: Plan
    steps: int = 0
    resumed_from: int = 0
    seconds: float = 0.0
    """From the start of the command to the saved model, without downloads."""
    scores: Scores | None = None
    fps: float | None = None
    """How many typical images the model predicts in a second, on the machine that trained it."""

    def __fspath__(self) -> str:
        return str(self.run)


class PredictResult(Record):
    masks: tuple[Path, ...]
    """In the order of the inputs. Where classes overlap, each has any label map and then a mask for each class."""
    skipped: int
    """How many of them an earlier call had already written, from the same model and image."""
    unfamiliar: tuple[Path, ...] = ()
    """The inputs that are unlike the training images."""


def is_clear(interval: Interval | None) -> bool:
    """Whether it leaves out 0, as it is printed."""
    return interval is not None and (round(100 * interval[0], 1) > 0 or round(100 * interval[1], 1) < 0)


def _in_words(difference: float, interval: Interval | None, *, less_is_better: bool = False) -> str:
    if interval is None:
        return f"{100 * difference:+z.1f}: too few images to tell"
    if not any(round(100 * end, 1) for end in interval):
        return "the same"
    direction = "better" if (difference > 0) != less_is_better else "worse"
    verdict = direction if is_clear(interval) else "no clear difference"
    return f"{100 * difference:+z.1f} (95% CI {100 * interval[0]:+z.1f} to {100 * interval[1]:+z.1f}): {verdict}"


class MetricDifference(Record):
    name: str
    """Such as `object F1` or `miss rate`."""
    first: float
    value: float
    interval: Interval | None
    """Of `value` less the first run's, at 95%."""
    clear: bool

    @property
    def gain(self) -> float:
        return self.first - self.value if self.name in ERROR_RATES else self.value - self.first

    @property
    def in_words(self) -> str:
        return _in_words(self.value - self.first, self.interval, less_is_better=self.name in ERROR_RATES)


class ClassDifference(Record):
    name: str
    first: float | None
    """The first run's IoU."""
    iou: float | None
    interval: Interval | None
    clear: bool

    @property
    def in_words(self) -> str:
        if self.first is None or self.iou is None:
            return "not in the labels"
        return _in_words(self.iou - self.first, self.interval)


class Difference(Record):
    run: Path
    miou: float | None
    difference: float
    """Its mIoU less the first run's."""
    interval: Interval | None
    """Of the difference, at 95%."""
    clear: bool
    """Whether the interval leaves out 0."""
    classes: tuple[ClassDifference, ...] = ()
    verdicts: tuple[MetricDifference, ...] = ()
    """If some images are empty, or are labelled as defective."""
    headline: MetricDifference
    """In the metric that fits the task, which need not be mIoU."""

    @property
    def metrics(self) -> list[MetricDifference]:
        """Those that decide which model is better, from the headline."""
        return list(dict.fromkeys([self.headline, *self.verdicts]))

    @property
    def clear_leads(self) -> int:
        """In how many of them it is clearly better, less those in which it is clearly worse."""
        return sum(1 if one.gain > 0 else -1 for one in self.metrics if one.clear)


class CompareResult(Record):
    run: Path
    miou: float | None
    images: int
    differences: tuple[Difference, ...]
    best: Path
    """The model to go on with, which need not be clearly better."""
    unshared: dict[str, tuple[float | None, ...]] = {}
    """Each model's IoU of the classes that only some have, and which are in no mIoU."""


class EmbedResult(Record):
    file: Path
    rows: int
    width: int
    probe: Scores | None = None
    """Over the held-out rows. Its `pixels` count rows."""


class Int8Cost(Record):
    """Both files on the same images, in ONNX Runtime on this machine's CPU."""

    images: int
    split: str
    metric: str
    """The name of the headline metric, which the next two are of."""
    score_float: float | None
    score_int8: float | None
    miou_float: float | None
    miou_int8: float | None
    speedup: float


class ExportResult(Record):
    file: Path
    agreement: float
    """The share of test pixels on which the float32 file and PyTorch give the same class."""
    largest_difference: float
    """Between their logits."""
    int8: Int8Cost | None = None


class ReportResult(Record):
    file: Path


class PaintResult(Record):
    folder: Path
    images: int
    """That have strokes."""
    strokes: int


class Suspect(Record):
    image: str
    score: float
    """Higher is more likely wrong. It is no probability."""
    reason: str
    box: tuple[int, int, int, int] | None
    """Top, left, height and width of the largest region in doubt."""
    picture: str | None = None
    """Under the run's folder, for the first few."""


class Pick(Record):
    image: str
    score: float
    """The model's doubt, times how unlike the labelled images and the earlier picks it is."""
    picture: str | None = None


class Review(Record):
    """`review.json`. Both lists have the most urgent first."""

    suspects: tuple[Suspect, ...]
    label_next: tuple[Pick, ...] = ()
    """Only version 0.2 picked images to label. Its files keep opening."""
