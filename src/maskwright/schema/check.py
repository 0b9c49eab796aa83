"""What `check` returns."""

from maskwright.errors import count
from maskwright.schema.catalog import Problem
from maskwright.schema.classes import Value
from maskwright.schema.record import Record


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

    def __str__(self) -> str:
        splits = ", ".join(f"{number:,} {name}" for name, number in self.splits.items())
        lines = [
            *self.assumptions,
            f"Splits: {splits}.",
            *self._class_table(),
            f"{count(self.ignored_pixels, 'pixel')} without a label.",
            *map(str, self.problems),
            self._verdict(),
        ]
        return "\n".join(lines)

    def _class_table(self) -> list[str]:
        total = max(sum(item.pixels for item in self.classes), 1)
        width = max([len("class"), *(len(item.name) for item in self.classes)])
        lines = [f"{'class':{width}}  {'value':>7}  {'pixels':>15}  {'share':>7}"]
        for item in self.classes:
            lines.append(f"{item.name:{width}}  {item.value:>7}  {item.pixels:>15,}  {item.pixels / total:>7.2%}")
        return lines

    def _verdict(self) -> str:
        errors = sum(problem.severity == "error" for problem in self.problems)
        warnings = len(self.problems) - errors
        advice = "Ready to train." if self.ok else "Mend the errors, or leave their files out with --skip-bad."
        return f"{count(errors, 'error')}, {count(warnings, 'warning')}. {advice}"
