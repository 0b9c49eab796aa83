"""Reading data for a command, and saying how it was read."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypedDict

from maskwright.console import say
from maskwright.errors import FileError, count
from maskwright.readers import read_catalog
from maskwright.readers.unlabelled import read_unlabelled
from maskwright.schema.card import Card
from maskwright.schema.catalog import Catalog, DataError, DataOptions, Problem, Sample

PathLike = str | os.PathLike[str]
_MOST_WARNINGS = 12


class DataFlags(TypedDict, total=False):
    """The options of every command that reads data. docs/data.md explains them."""

    images: PathLike | Iterable[PathLike] | None
    masks: PathLike | Iterable[PathLike] | None
    classes: PathLike | None
    ignore: str | int | Iterable[str | int] | None
    bands: str | int | Iterable[str | int] | None
    split_lists: PathLike | None
    skip_bad: bool


def _listed(values: object) -> tuple[str, ...]:
    if values is None:
        return ()
    return tuple(map(str, values if isinstance(values, Iterable) and not isinstance(values, str) else [values]))


def data_options(data: PathLike | None, flags: DataFlags) -> DataOptions:
    if unknown := flags.keys() - DataFlags.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    classes = flags.get("classes")
    if classes is not None:
        places = [Path(classes), *([Path(data) / classes] if data is not None else [])]
        classes = next((os.path.abspath(place) for place in places if place.is_file()), None)
        if classes is None:
            raise FileError(places[0], "is not a file, here or in the data's folder. Check --classes.")
    return DataOptions(
        images=_listed(flags.get("images")),
        masks=_listed(flags.get("masks")),
        split_lists=next(iter(_listed(flags.get("split_lists"))), None),
        classes=classes,
        ignore=tuple(text.strip() for text in _listed(flags.get("ignore"))),
        bands=tuple(part.strip() for text in _listed(flags.get("bands")) for part in text.split(",")),
        skip_bad=flags.get("skip_bad", False),
    )


def tell(assumptions: Sequence[str], problems: Sequence[Problem], *, skip_bad: bool) -> None:
    """Say how the data was read. Errors stop the command, unless their files may be skipped."""
    for assumption in assumptions:
        say(f"  {assumption}")
    warnings = [problem for problem in problems if problem.severity == "warning"]
    errors = [problem for problem in problems if problem.severity == "error"]
    for problem in warnings[:_MOST_WARNINGS]:
        say(f"  {problem}")
    if len(warnings) > _MOST_WARNINGS:
        say(f"  and {len(warnings) - _MOST_WARNINGS} more warnings; `maskwright check` lists all.")
    skippable = all(problem.files for problem in errors)
    if errors and not (skip_bad and skippable):
        remedy = " Mend them, or go on without these files with --skip-bad." if skippable else ""
        raise DataError(f"The data has {count(len(errors), 'error')}.{remedy}", tuple(problems))
    for problem in errors:
        say(f"  skipped: {str(problem).removeprefix('error: ')}")


def read_data(data: PathLike, options: DataOptions, card: Card | None = None) -> Catalog:
    """The data as it is, or as the model of `card` reads it."""
    say(f"Reading {data}")
    catalog = read_catalog(Path(data), options, (card.classes, card.bands) if card else None)
    tell(catalog.assumptions, catalog.problems, skip_bad=options.skip_bad)
    return catalog


def split_counts(splits: dict[str, int]) -> str:
    return ", ".join(f"{number:,} {name}" for name, number in splits.items())


def unlabelled_images(source: PathLike, catalog: Catalog, *, skip_bad: bool) -> list[Sample]:
    say(f"Reading {source}")
    samples, notes = read_unlabelled(Path(source), catalog)
    tell(notes.assumptions, notes.problems, skip_bad=skip_bad)
    return samples


def with_unlabelled(catalog: Catalog, source: PathLike | None) -> Catalog:
    """The names of the added samples cannot be those of labelled ones."""
    if source is None:
        return catalog
    found = unlabelled_images(source, catalog, skip_bad=catalog.options.skip_bad)
    return replace(catalog, samples=(*catalog.samples, *(replace(s, name=f"/{s.split}/{s.name}") for s in found)))
