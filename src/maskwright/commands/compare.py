"""`compare`: whether the difference between runs is more than noise."""

from pathlib import Path

from maskwright.errors import MaskwrightError
from maskwright.schema.results import CompareResult
from maskwright.support.files import PathLike
from maskwright.workflows.compare import compare_runs


def compare(*runs: PathLike) -> CompareResult:
    """Each later run against the first, image by image. All must have been scored on the same images and labels."""
    if len(runs) < 2:
        raise MaskwrightError("Name at least two runs to compare.")
    return compare_runs([Path(run) for run in runs])
