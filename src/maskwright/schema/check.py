"""What `check` returns."""

from collections import Counter

from maskwright.errors import count, some
from maskwright.schema.catalog import LeftOut, Problem
from maskwright.schema.classes import Value
from maskwright.schema.record import Record

_MOST_CLASSES_SHOWN = 40
_MOST_PROBLEMS_OF_A_KIND = 10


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
        largest = sorted(self.classes, key=lambda item: -item.pixels)[:_MOST_CLASSES_SHOWN]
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
            if seen[problem.severity, problem.kind] <= _MOST_PROBLEMS_OF_A_KIND:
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
