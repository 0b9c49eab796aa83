"""The options that say how to read data, as the commands take them."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, TypedDict

from maskwright.errors import FileError, MaskwrightError
from maskwright.schema.catalog import DataOptions
from maskwright.schema.volume import Spacing
from maskwright.support.files import PathLike


class DataFlags(TypedDict, total=False):
    """The options of every command that reads data. docs/data.md explains them."""

    images: PathLike | Iterable[PathLike] | None
    masks: PathLike | Iterable[PathLike] | None
    classes: PathLike | None
    ignore: str | int | Iterable[str | int] | None
    bands: str | int | Iterable[str | int] | None
    split_lists: PathLike | None
    skip_bad: bool
    objects: bool | None
    overlapping: bool | None
    missing_labels: Literal["background", "skip"] | None
    unannotated: Literal["background", "skip"] | None
    class_field: str | None
    group: str | None
    partial_labels: PathLike | Iterable[PathLike] | None


def _listed(values: object) -> tuple[str, ...]:
    if values is None:
        return ()
    return tuple(map(str, values if isinstance(values, Iterable) and not isinstance(values, str) else [values]))


def data_options(data: PathLike | None, flags: DataFlags, spacing: Spacing | None = None) -> DataOptions:
    unknown = flags.keys() - DataFlags.__annotations__.keys()
    if unknown:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    for name in ("missing_labels", "unannotated"):
        if flags.get(name) not in (None, "background", "skip"):
            raise MaskwrightError(f"--{name.replace('_', '-')} is either background or skip.")
    return DataOptions(
        images=_listed(flags.get("images")),
        masks=_listed(flags.get("masks")),
        split_lists=next(iter(_listed(flags.get("split_lists"))), None),
        classes=_find_class_file(flags.get("classes"), data),
        ignore=tuple(text.strip() for text in _listed(flags.get("ignore"))),
        bands=tuple(part.strip() for text in _listed(flags.get("bands")) for part in text.split(",")),
        skip_bad=flags.get("skip_bad", False),
        objects=flags.get("objects"),
        overlapping=flags.get("overlapping"),
        missing_labels=flags.get("missing_labels"),
        unannotated=flags.get("unannotated"),
        class_field=flags.get("class_field"),
        group=_checked_pattern(flags.get("group")),
        spacing=spacing,
        partial_labels=_listed(flags.get("partial_labels")),
    )


def _checked_pattern(pattern: str | None) -> str | None:
    try:
        return re.compile(pattern).pattern if pattern else None
    except re.error as error:
        raise MaskwrightError(f"--group is no regular expression: {error}. An example is 'patient[0-9]+'.") from None


def _find_class_file(named: PathLike | None, data: PathLike | None) -> str | None:
    if named is None:
        return None
    for place in (Path(named), Path(data or "") / named):
        if place.is_file():
            return os.path.abspath(place)
    raise FileError(named, "is not a file, here or in the data's folder. Check --classes.")
