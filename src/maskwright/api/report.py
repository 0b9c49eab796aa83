"""`report`: a run as one offline page, from its stored files. It loads no torch."""

from pathlib import Path

from maskwright.errors import FileError
from maskwright.reports.pages import check_replaceable, write_report
from maskwright.schema.results import ReportResult
from maskwright.schema.run_folder import Run
from maskwright.support.console import say
from maskwright.support.files import PathLike


def report(run: PathLike, *, out: PathLike | None = None) -> ReportResult:
    """Write the run's `report.html` again, or write it to `out`. It needs neither the model nor the data."""
    folder = Run(Path(run))
    if not folder.plan.is_file():
        raise FileError(run, "is not a run. Pass the folder that was given to `train --out`.")
    file = folder.report if out is None else Path(out)
    check_replaceable(file)
    write_report(folder, file)
    say(f"The report is {file}.")
    return ReportResult(file=file)
