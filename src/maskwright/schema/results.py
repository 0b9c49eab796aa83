"""What the commands that train return."""

from pathlib import Path

from maskwright.schema.plan import Plan
from maskwright.schema.record import Record
from maskwright.schema.scores import Scores


class TrainResult(Record):
    run: Path | None
    """None after a dry run."""
    plan: Plan
    steps: int = 0
    resumed_from: int = 0
    seconds: float = 0.0
    """From the start of the command to the saved model, without downloads."""
    scores: Scores | None = None

    def __fspath__(self) -> str:
        return str(self.run)
