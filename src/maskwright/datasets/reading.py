"""Reading data for a command, and saying how it was read."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from maskwright.datasets.catalog import read_catalog
from maskwright.errors import count
from maskwright.schema.card import Card
from maskwright.schema.catalog import Catalog, DataError, DataOptions, Problem
from maskwright.schema.sample import Sample
from maskwright.support.console import say
from maskwright.support.files import PathLike

_MOST_WARNINGS = 12


def tell(assumptions: Sequence[str], problems: Sequence[Problem], *, skip_bad: bool) -> None:
    """Say how the data was read. Errors stop the command, unless their files may be skipped."""
    for assumption in assumptions:
        say(f"  {assumption}")
    warnings = [problem for problem in problems if problem.severity == "warning"]
    errors = [problem for problem in problems if problem.severity == "error"]
    for problem in warnings[:_MOST_WARNINGS]:
        say(f"  {problem}")
    if len(warnings) > _MOST_WARNINGS:
        say(f"  and {count(len(warnings) - _MOST_WARNINGS, 'more warning')}; `maskwright check` lists all.")
    skippable = all(problem.files for problem in errors)
    if errors and not (skip_bad and skippable):
        remedy = " Mend them, or go on without these files with --skip-bad." if skippable else ""
        raise DataError(f"The data has {count(len(errors), 'error')}.{remedy}", tuple(problems))
    for problem in errors:
        say(f"  skipped: {str(problem).removeprefix('error: ')}")


def read_data(data: PathLike, options: DataOptions, card: Card | None = None, *, by_value: bool = False) -> Catalog:
    """The data as it is, or with its classes aligned to those of the model of `card`."""
    say(f"Reading {data}")
    catalog = read_catalog(Path(data), options, card, by_value=by_value)
    tell(catalog.assumptions, catalog.problems, skip_bad=options.skip_bad)
    return catalog


def unlabelled_images(source: PathLike, catalog: Catalog, *, skip_bad: bool) -> list[Sample]:
    from maskwright.datasets.unlabelled import read_unlabelled

    say(f"Reading {source}")
    samples, notes = read_unlabelled(Path(source), catalog)
    tell(notes.assumptions, notes.problems, skip_bad=skip_bad)
    return samples


def with_unlabelled(catalog: Catalog, source: PathLike | None) -> Catalog:
    """The names of the added samples cannot be those of labelled ones."""
    if source is None:
        return catalog
    found = unlabelled_images(source, catalog, skip_bad=catalog.options.skip_bad)
    renamed = (replace(sample, name=f"/{sample.split}/{sample.name}") for sample in found)
    return replace(catalog, samples=(*catalog.samples, *renamed))
