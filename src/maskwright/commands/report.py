"""`report`: a run as one offline page."""

from pathlib import Path

from maskwright.errors import FileError
from maskwright.pages.rendering import check_replaceable
from maskwright.runs.folder import Run
from maskwright.schema.results import ReportResult
from maskwright.support.files import PathLike
from maskwright.workflows.report import report_run


def report(run: PathLike, *, out: PathLike | None = None) -> ReportResult:
    """Write the run's `report.html` again, or write it to `out`. It needs neither the model nor the data."""
    folder = Run(Path(run))
    if not folder.plan.is_file():
        raise FileError(run, "is not a run. Pass the folder that was given to `train --out`.")
    file = folder.report if out is None else Path(out)
    check_replaceable(file)
    return report_run(folder, file)
