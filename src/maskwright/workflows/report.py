"""`report`: write a run's page from its stored files. It loads no torch."""

from pathlib import Path

from maskwright.pages.rendering import write_report
from maskwright.runs.folder import Run
from maskwright.schema.results import ReportResult
from maskwright.support.console import say


def report_run(run: Run, file: Path) -> ReportResult:
    write_report(run, file)
    say(f"The report is {file}.")
    return ReportResult(file=file)
