"""The options that say how to read data, as the commands take them."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TypedDict

from maskwright.errors import FileError
from maskwright.schema.catalog import DataOptions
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
