"""A data set as it was read: its samples, classes and problems."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np

from maskwright.errors import MaskwrightError, some, without_numbers
from maskwright.schema.classes import Classes
from maskwright.schema.record import Record
from maskwright.schema.sample import GAP, UNLABELLED, Sample, class_pixels
from maskwright.schema.spec import Bands, DatasetSpec
from maskwright.schema.splits import SpatialSplit
from maskwright.schema.volume import Spacing, VolumeSpec

_MAX_CLASSES_IN_A_LINE = 12


class DataOptions(Record):
    """The flags that say how to read a data set."""

    images: tuple[str, ...] = ()
    masks: tuple[str, ...] = ()
    split_lists: str | None = None
    classes: str | None = None
    ignore: tuple[str, ...] = ()
    bands: tuple[str, ...] = ()
    skip_bad: bool = False
    objects: bool | None = None
    """Whether the labels are separate objects. With None, the data decides."""
    overlapping: bool | None = None
    """Whether a pixel can have several classes. With None, the data decides, or that is asked."""
    missing_labels: Literal["background", "skip"] | None = None
    """What an image without a label file is. With None, the format decides."""
    unannotated: Literal["background", "skip"] | None = None
    """What the rest of a slide is, if its shapes come with no region. With None, the user is asked."""
    class_field: str | None = None
    group: str | None = None
    """A regular expression. Files whose paths give the same match are related."""
    spacing: Spacing | None = None
    """Of every volume, in its file's own order."""
    partial_labels: tuple[str, ...] = ()
    """Globs of the images that were never labelled for some class."""
    anomaly: bool = False
    """Whether all classes beside the background are one, and only images without it are trained on."""

    @property
    def class_file(self) -> Path | None:
        return Path(self.classes) if self.classes else None

    def flags(self) -> dict[str, Any]:
        """Those that were given, as the command line takes them."""
        flags = self.model_dump(exclude_defaults=True)
        if self.spacing:
            flags["spacing"] = ",".join(map(str, self.spacing))
        return flags


@dataclass(frozen=True)
class Problem:
    """An `error` stops a run unless `--skip-bad` leaves its files out. A `warning` does not."""

    severity: Literal["error", "warning"]
    kind: str
    files: tuple[str, ...]
    message: str

    def __str__(self) -> str:
        return self.line(2 if self.severity == "warning" else 8)

    def line(self, max_files: int) -> str:
        return f"{self.severity}: {self.message}" + (f" [{some(self.files, max_files)}]" if self.files else "")


def are_skippable(problems: Iterable[Problem]) -> bool:
    """Whether `--skip-bad` gets past all errors."""
    return all(problem.files for problem in problems if problem.severity == "error")


def warning_lines(problems: Iterable[Problem]) -> Iterator[str]:
    """One for all the warnings about files that differ only in those files and in numbers."""
    alike = defaultdict(list)
    for problem in problems:
        if problem.severity == "warning":
            alike[without_numbers(problem.message) if problem.files else problem.message].append(problem)
    for group in alike.values():
        same = dict.fromkeys(file for one in group if one.message == group[0].message for file in one.files)
        others = dict.fromkeys(file for one in group if one.message != group[0].message for file in one.files)
        rest = f" Likewise, with other numbers: {some(others, 1)}." if others else ""
        yield f"{replace(group[0], files=tuple(same))}{rest}"


@dataclass(frozen=True)
class LeftOut:
    """Files of a data set that are not used."""

    reason: str
    files: tuple[str, ...]


class DataError(MaskwrightError):
    """The data cannot be used as it is. `problems` has every cause that was found."""

    def __init__(self, summary: str, problems: tuple[Problem, ...] = ()) -> None:
        super().__init__(summary, problems)
        self.summary = summary
        self.problems = problems

    def __str__(self) -> str:
        errors = [f"  {problem}" for problem in self.problems if problem.severity == "error"]
        more = [f"  and {len(errors) - 40} more; --json lists all"] if len(errors) > 40 else []
        return "\n".join([self.summary, *errors[:40], *more])


@dataclass(frozen=True, eq=False)
class Catalog:
    REFITTED: ClassVar = ("train", "val", GAP)
    """The splits that a refit trains on."""

    root: Path
    """The folder or the spec file that was named as the data."""
    options: DataOptions
    spec: DatasetSpec
    samples: tuple[Sample, ...]
    classes: Classes
    unscored: frozenset[int]
    """In data that was read for a model: the indices of the classes that this call ignores."""
    bands: Bands
    moments: dict[str, np.ndarray]
    """By sample name: the count, mean, variance, low end and high end [5, bands] of a grid of its valid pixels."""
    thumbnails: dict[str, np.ndarray]
    """By sample name, as the scan made them."""
    thickness: tuple[float | None, ...]
    """By class: about how many pixels wide its regions are in the training images, or in all if there are none."""
    objects: int | None
    """How many the labels hold, if they are separate objects."""
    own_validation: bool
    """Whether the data itself has a validation split."""
    labelled_pixels: int = 0
    """Each counted once, whatever its classes."""
    prepared: VolumeSpec | None = None
    """If its samples are volumes as a model sees them."""
    assumptions: tuple[str, ...] = ()
    problems: tuple[Problem, ...] = ()
    left_out: tuple[LeftOut, ...] = ()

    @property
    def has_volumes(self) -> bool:
        return self.samples[0].scan is not None

    @property
    def has_slides(self) -> bool:
        return any(sample.slide for sample in self.samples if sample.split in self.REFITTED)

    def with_changed(self, samples: Iterable[Sample]) -> "Catalog":
        """These in place of those of the same names."""
        changed = {sample.name: sample for sample in samples}
        return replace(self, samples=tuple(changed.get(sample.name, sample) for sample in self.samples))

    def refuse_slides(self, what: str) -> None:
        if any(sample.slide for sample in self.samples):
            raise MaskwrightError(f"{what} cannot take whole slides or OME-Zarr. Export regions of them as images.")

    def split(self, *names: str) -> tuple[Sample, ...]:
        """A scene in parts is in `train` and in `val`, with other labels in each. Both together give it whole."""
        found = []
        for sample in self.samples:
            if not sample.sides or {"train", "val"} <= set(names):
                found += [sample] if sample.split in names else []
            elif "train" in names:
                found.append(sample.on_side(sample.sides[0], "train"))
            elif "val" in names:
                found.append(sample.on_side(sample.sides[1], "val"))
        return tuple(found)

    @property
    def cuts(self) -> dict[str, SpatialSplit]:
        return {sample.name: sample.cut for sample in self.samples if sample.cut}

    @property
    def splits(self) -> dict[str, int]:
        counts = Counter(sample.split for sample in self.samples)
        return {name: counts[name] for name in ("train", "val", "test", *counts) if counts[name]}

    def overview(self) -> Iterator[tuple[str, str]]:
        """The rows of the table that `check` and `train` print."""
        labelled = [sample for sample in self.samples if sample.split != UNLABELLED]
        shapes = [one.scan.shape if one.scan else (one.width, one.height) for one in labelled]
        ends = (" x ".join(map(str, end(shapes, key=math.prod))) for end in (min, max))
        yield "cases" if self.has_volumes else "pairs", f"{len(labelled):,}"
        yield "splits", split_counts(self.splits)
        yield "size", f"{' to '.join(dict.fromkeys(ends))} {self.samples[0].unit}s"
        bands = self.bands
        of_all = f" of {bands.count}" if len(bands.chosen) != bands.count else ""
        names = f": {some(bands.chosen_names, 8)}" if any(bands.chosen_names) else ""
        yield "bands", f"{len(bands.chosen)}{of_all}, {bands.dtype}{names}"
        if self.objects is not None:
            yield "objects", f"{self.objects:,}"

    def class_shares(self) -> str:
        """Of the labelled pixels, as in `2: background (92.9%), vessel (7.1%)`."""
        pixels = class_pixels(sample for sample in self.samples if sample.split != UNLABELLED)
        percents = (100 * pixels / max(self.labelled_pixels, 1)).tolist()
        shown = (f"{name} ({share:.1f}%)" for name, share in zip(self.classes.names, percents, strict=False))
        return f"{len(self.classes)}{', multi-label' * self.classes.overlap}: {some(shown, _MAX_CLASSES_IN_A_LINE)}"


def split_counts(splits: dict[str, int]) -> str:
    return ", ".join(f"{number:,} {name}" for name, number in splits.items())
