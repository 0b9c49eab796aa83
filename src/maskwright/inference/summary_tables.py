"""`images.csv` and `folders.csv`: a row for each image, with its verdict and how far to trust it, and their sums."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from statistics import fmean, median
from typing import Any, ClassVar

from maskwright.inference.outputs import Cell, ObjectTable, TableOutput, rounded, rows_of
from maskwright.inference.postprocessing import Part, Wanted
from maskwright.schema.model_config import ModelConfig
from maskwright.support.files import write_csv

Row = dict[str, Cell]
_MIXED_UNITS = "mixed"
_NOTHING_FOUND = "nothing found"


class ImageTable(TableOutput):
    """An unfamiliar image in which nothing is found has no verdict: it has not passed."""

    name = "images"
    wanted = Wanted(evidence=True)
    joins = ObjectTable
    takes_layers = False
    of_failure: ClassVar[dict[str, list[Cell]]] = {
        **{name: [None] for name in ("flagged", "class", "score", "confidence", "unfamiliar")},
        "reason": ["error"],
    }

    def add(self, part: Part) -> None:
        self._part = part

    def finish(self) -> None:
        evidence = self._part.evidence
        assert evidence is not None
        judges, flagged, confidence = self.config.gives_verdicts, evidence.flagged, evidence.confidence
        found = evidence.main_class(beside_background=self.config.has_background)
        row = {
            "flagged": None if not judges or (evidence.unfamiliar and not flagged) else flagged,
            "class": None if found is None else self.config.classes.names[found],
            "score": evidence.score(self._part.min_size) if judges else None,
            "confidence": None if confidence is None else round(confidence, 3),
            "unfamiliar": None if evidence.unfamiliar is None else bool(evidence.unfamiliar),
            "reason": evidence.unfamiliar or None,
        }
        if self.config.expects_foreground and flagged is False:
            row |= {"confidence": 0.0, "reason": evidence.unfamiliar or _NOTHING_FOUND}
        self.set_columns({name: [cell] for name, cell in row.items()})

    @classmethod
    def write(cls, path: Path, measured: Mapping[str, Any], config: ModelConfig) -> None:
        rows = []
        for image, columns in measured.items():
            own = {name: cells[0] for name, cells in columns.items() if name != ObjectTable.name}
            rows.append({"image": image, "folder": _folder(image), **own, **_sums_of_objects([columns], config)})
        _write_rows(path, rows)

    @classmethod
    def companions(cls, measured: Mapping[str, Any], config: ModelConfig) -> dict[str, Callable[[Path], None]]:
        by_folder = defaultdict(list)
        for image, columns in measured.items():
            by_folder[_folder(image)].append(columns)
        rows = [{"folder": folder, **_sums(images, config)} for folder, images in sorted(by_folder.items())]
        return {"folders.csv": partial(_write_rows, rows=rows)}


def _folder(image: str) -> str:
    return str(PurePosixPath(image).parent)


def _write_rows(path: Path, rows: Sequence[Row]) -> None:
    names = list(dict.fromkeys(name for row in rows for name in row))
    write_csv(path, [names, *([row.get(name) for name in names] for row in rows)])


def _has_data(columns: Mapping[str, Any]) -> bool:
    return columns["confidence"] != [None]


def _sums(images: Sequence[Mapping[str, Any]], config: ModelConfig) -> Row:
    row: Row = {"images": len(images)}
    if config.gives_verdicts:
        verdicts = [columns["flagged"][0] for columns in images]
        row |= {"flagged": verdicts.count(True), "passed": verdicts.count(False)}
    elif config.expects_foreground:
        row["nothing_found"] = sum(_has_data(columns) and columns["class"] == [None] for columns in images)
    row["unfamiliar"] = sum(columns["unfamiliar"] == [True] for columns in images)
    row |= _sums_of_objects(images, config)
    counts = [len(one[ObjectTable.name]["object"]) for one in images if ObjectTable.name in one and _has_data(one)]
    return row | ({"mean_count": rounded(fmean(counts))} if counts else {})


def _sums_of_objects(images: Sequence[Mapping[str, Any]], config: ModelConfig) -> Row:
    """Over all classes, and for each if there are several. Sizes in different units are not added."""
    counted = [columns[ObjectTable.name] for columns in images if ObjectTable.name in columns and _has_data(columns)]
    if not counted:
        return {}
    objects, size = [row for table in counted for row in rows_of(table)], "volume" if config.model.volume else "area"
    units = {row["unit"] for row in objects}
    classes = config.classes
    names = [classes.items[index].name for index in classes.foreground]
    sums: Row = {}
    for name in (None, *(names if len(names) > 1 else ())):
        sizes: list[Any] = [row[size] for row in objects if name in (None, row["class"])]
        own = {
            "count": len(sizes),
            f"total_{size}": rounded(sum(sizes)) if len(units) < 2 else None,
            f"median_{size}": rounded(median(sizes)) if sizes and len(units) < 2 else None,
        }
        sums |= {f"{column} {name}" if name else column: cell for column, cell in own.items()}
    return sums | {"unit": _MIXED_UNITS if len(units) > 1 else next(iter(units), None)}
