"""A data set as it was read: its samples, classes and problems, and what `check` returns of it."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np

from maskwright.errors import FileError, MaskwrightError, count, some
from maskwright.schema.classes import Classes, Value
from maskwright.schema.record import Record
from maskwright.schema.sample import GAP, Sample
from maskwright.schema.spec import Bands, DatasetSpec
from maskwright.schema.splits import SpatialSplit
from maskwright.schema.volume import Spacing, VolumeSpec

_MAX_CLASSES_SHOWN = 40
_MAX_PROBLEMS_OF_A_KIND = 10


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
    missing_labels: Literal["background", "skip"] | None = None
    """What an image without a label file is. With None, the format decides."""
    class_field: str | None = None
    group: str | None = None
    """A regular expression. Files whose paths give the same match are related."""
    spacing: Spacing | None = None
    """Of every volume, in its file's own order."""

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
        return f"{self.severity}: {self.message}" + (f" [{some(self.files, 8)}]" if self.files else "")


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
    thickness: tuple[float | None, ...]
    """By class: about how many pixels wide its regions are in the training images, or in all if there are none."""
    objects: int | None
    """How many the labels hold, if they are separate objects."""
    own_validation: bool
    """Whether the data itself has a validation split."""
    prepared: VolumeSpec | None = None
    """If its samples are volumes as a model sees them."""
    assumptions: tuple[str, ...] = ()
    problems: tuple[Problem, ...] = ()
    left_out: tuple[LeftOut, ...] = ()

    @property
    def ct_bands(self) -> frozenset[int]:
        return self.spec.ct_bands

    @property
    def has_volumes(self) -> bool:
        return self.samples[0].scan is not None

    def split(self, *names: str) -> tuple[Sample, ...]:
        """A scene in parts is in `train` and in `val`, with other labels in each. Both together give it whole."""
        found = []
        for sample in self.samples:
            cut = sample.cut
            if not (cut and cut.held_out) or {"train", "val"} <= set(names):
                found += [sample] if sample.split in names else []
            elif "train" in names:
                found.append(sample.on_side(cut.apart_from(cut.held_out), "train"))
            elif "val" in names:
                found.append(sample.on_side(cut.inside(cut.held_out), "val"))
        return tuple(found)

    @property
    def cuts(self) -> dict[str, SpatialSplit]:
        return {sample.name: sample.cut for sample in self.samples if sample.cut}

    @property
    def splits(self) -> dict[str, int]:
        counts = Counter(sample.split for sample in self.samples)
        return {name: counts[name] for name in ("train", "val", "test", *counts) if counts[name]}


@dataclass
class Notes:
    """Where readers put what they assumed and what they found wrong."""

    root: Path
    assumptions: list[str] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    left_out: dict[Path, str] = field(default_factory=dict)
    """Why each file is neither an image nor a label of a sample."""
    consulted: set[Path] = field(default_factory=set)
    """The other files that were used, such as lists of classes and the parts of a shapefile."""

    def name(self, path: Path) -> str:
        if path == self.root:  # A DICOM series.
            return path.name
        return (path.relative_to(self.root) if path.is_relative_to(self.root) else path).as_posix()

    def assume(self, text: str) -> None:
        if text not in self.assumptions:
            self.assumptions.append(text)

    def leave_out(self, reason: str, *paths: Path) -> None:
        """`reason` completes "3 files left out:", as "previews" does."""
        for path in paths:
            self.left_out.setdefault(path, reason)

    def warn(self, kind: str, message: str, *paths: Path) -> None:
        self.problems.append(Problem("warning", kind, tuple(map(self.name, paths)), message))

    def error(self, kind: str, message: str, *paths: Path) -> None:
        self.problems.append(Problem("error", kind, tuple(map(self.name, paths)), message))

    def add(self, other: "Notes") -> None:
        for text in other.assumptions:
            self.assume(text)
        self.problems += other.problems
        for path, reason in other.left_out.items():
            self.leave_out(reason, path)
        self.consulted |= other.consulted

    def unreadable(self, error: FileError) -> None:
        self.error("unreadable", f"This file {error.cause}", Path(str(error.path)))

    def unused(self, samples: Iterable[Sample]) -> tuple[LeftOut, ...]:
        """The files that are left out, and that none of the samples uses. A reason marks its plurals as `(s)`."""
        used = {path for sample in samples for path in sample.sources.files}
        by_reason = defaultdict(list)
        for path, reason in self.left_out.items():
            if path not in used:
                by_reason[reason].append(self.name(path))
        return tuple(
            LeftOut(reason.replace("(s)", "" if len(names) == 1 else "s"), tuple(sorted(names)))
            for reason, names in by_reason.items()
        )

    def stop(self, kind: str, message: str, *paths: Path) -> DataError:
        """The error for a fault that leaving files out cannot mend."""
        self.error(kind, message, *paths)
        return DataError(f"Cannot read {self.root}:", tuple(self.problems))


def split_counts(splits: dict[str, int]) -> str:
    return ", ".join(f"{number:,} {name}" for name, number in splits.items())


class ClassCount(Record):
    name: str
    value: Value
    pixels: int


class CheckResult(Record):
    ok: bool
    """Whether `train` would start with these options."""
    pairs: int
    classes: tuple[ClassCount, ...]
    ignored_pixels: int
    splits: dict[str, int]
    assumptions: tuple[str, ...]
    problems: tuple[Problem, ...]
    bands: int
    """How many the model will see."""
    objects: int | None
    """How many the labels hold, if they are separate objects."""
    left_out: tuple[LeftOut, ...]
    """Every file that is not used."""

    def __str__(self) -> str:
        lines = [
            *self.assumptions,
            *(f"Not used: {len(group.files):,} {group.reason} [{some(group.files, 3)}]" for group in self.left_out),
            f"Splits: {split_counts(self.splits)}.",
            *self._class_table(),
            f"{count(self.ignored_pixels, 'pixel')} without a label.",
            *([] if self.objects is None else [f"{count(self.objects, 'object')}."]),
            *self._problem_lines(),
            self._verdict(),
        ]
        return "\n".join(lines)

    def _class_table(self) -> list[str]:
        total = max(sum(item.pixels for item in self.classes), 1)
        largest = sorted(self.classes, key=lambda item: -item.pixels)[:_MAX_CLASSES_SHOWN]
        shown = [item for item in self.classes if item in largest]
        width = max([len("class"), *(len(item.name) for item in shown)])
        lines = [f"{'class':{width}}  {'value':>7}  {'pixels':>15}  {'share':>7}"]
        for item in shown:
            lines.append(f"{item.name:{width}}  {item.value:>7}  {item.pixels:>15,}  {item.pixels / total:>7.2%}")
        if len(shown) < len(self.classes):
            lines.append(f"and {count(len(self.classes) - len(shown), 'smaller class')}; --json lists all.")
        return lines

    def _problem_lines(self) -> list[str]:
        seen: Counter[tuple[str, str]] = Counter()
        lines = []
        for problem in self.problems:
            seen[problem.severity, problem.kind] += 1
            if seen[problem.severity, problem.kind] <= _MAX_PROBLEMS_OF_A_KIND:
                lines.append(str(problem))
        if len(lines) < len(self.problems):
            lines.append(f"and {len(self.problems) - len(lines):,} more like these; --json lists all.")
        return lines

    def _verdict(self) -> str:
        errors = sum(problem.severity == "error" for problem in self.problems)
        warnings = len(self.problems) - errors
        if self.ok:
            advice = "Ready to train." if not warnings else "Ready to train, once you have read the warnings."
        elif all(problem.files for problem in self.problems if problem.severity == "error"):
            advice = "Mend the errors, or leave their files out with --skip-bad."
        else:
            advice = "Mend the errors."
        return f"{count(errors, 'error')}, {count(warnings, 'warning')}. {advice}"
