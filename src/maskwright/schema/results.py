"""What the commands return. `check.py`, `review.py` and `scores.py` have the larger results."""

from pathlib import Path

from maskwright.schema.plan import Plan
from maskwright.schema.record import Record
from maskwright.schema.scores import Interval, Scores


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
    """In the order of the inputs."""
    skipped: int
    """How many of them an earlier call had already written, from the same model and image."""


class Difference(Record):
    run: Path
    miou: float | None
    difference: float
    """Its mIoU less the first run's."""
    interval: Interval | None
    """Of the difference, at 95%."""
    clear: bool
    """Whether the interval leaves out 0."""


class CompareResult(Record):
    run: Path
    miou: float | None
    images: int
    differences: tuple[Difference, ...]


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
