"""Scores in words, for the terminal, the report and the model card."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from maskwright.errors import count, some
from maskwright.schema.metrics import AUROC, ENOUGH_GROUPS, FALSE_ALARM_RATE, MIN_GROUPS, MISS_RATE, Metric, percent
from maskwright.support.console import table

if TYPE_CHECKING:
    from maskwright.schema.scores import Boundaries, ObjectScores, OperatingPoint, Scores

_SPLIT_WORDS = {"val": "validation", "train": "training"}
_MIN_FOR_RATES = 10
_TOO_WIDE = 0.5
"""An interval that says next to nothing, as when a few large defects hold most of the labelled pixels."""


def of_absent(names: Iterable[str], split: str | None) -> str:
    """The one explanation of classes that the scored labels lack."""
    return (
        f"The {_SPLIT_WORDS.get(split or '', split or 'scored')} labels lack these classes: {some(names, 8)}. "
        "Each is left out of the mIoU, unless it is predicted there: then it counts with an IoU of 0."
    )


def of_objects(found: ObjectScores) -> str:
    return (
        f"Objects: {found.predicted:,} predicted, {found.true:,} labelled, {found.miscount}.\n"
        f"Object precision {percent(found.precision)}, recall {percent(found.recall)}, panoptic quality "
        f"{percent(found.panoptic_quality)}; {count(found.splits, 'split')} and {count(found.merges, 'merge')}."
    )


def of_operating_point(point: OperatingPoint) -> str:
    misses = Metric(MISS_RATE, point.miss_rate, point.miss_interval)
    alarms = Metric(FALSE_ALARM_RATE, point.false_alarm_rate, point.false_alarm_interval)
    asked = f"a miss rate of {100 * point.asked:g}%"
    lines = [f"No threshold reaches {asked}."] * (point.miss_rate > point.asked)
    lines.append(f"With --threshold {point.threshold} --min-size {point.min_size}: {misses}, {alarms}.")
    if point.too_few:
        needed = f"at least {point.needed:,}, and a group of related images counts as one"
        lines.append(f"There are too few bad parts to confirm {asked}: that takes {needed}.")
    elif point.miss_rate <= point.asked < point.miss_interval[1]:
        lines.append(f"The interval reaches above {asked}. Ask for a lower one to be sure.")
    return "\n".join([*lines, "These flags were tuned on these images, so check them on others."])


class ScoreText:
    """A sentence that does not apply is empty. `str` gives all of them, under a table of the classes."""

    def __init__(self, scores: Scores) -> None:
        self._scores = scores

    @property
    def noun(self) -> str:
        return "volume" if self._scores.of_volumes else "image"

    @property
    def unit(self) -> str:
        return "voxel" if self._scores.of_volumes else "pixel"

    @property
    def split_name(self) -> str | None:
        """Data without splits is all `train`, also for a model that never saw it."""
        scores = self._scores
        return None if scores.split in (None, "train") else _SPLIT_WORDS.get(scores.split or "", scores.split)

    @property
    def scored(self) -> str:
        """Such as `12 held-out test images`, or `13 validation blocks of 1 image`."""
        scores = self._scores
        words = "held-out" if scores.held_out else None, self.split_name, scores.part_kind or self.noun
        what = count(scores.parts or scores.images, " ".join(filter(None, words)))
        return f"{what} of {count(scores.images, 'image')}" if scores.part_kind else what

    @property
    def remarks(self) -> str:
        """What the note adds to `scored`."""
        return self._scores.note.removeprefix("Held out.").strip()

    @property
    def verdict_words(self) -> tuple[str, str]:
        """For the images whose labels hold a class, and for the others."""
        scores = self._scores
        is_inspection = scores.of_defects or (scores.verdicts and scores.verdicts.at_miss_rate)
        return ("defective", "good") if is_inspection else ("positive", "empty")

    @property
    def rates(self) -> list[Metric]:
        """Of misses and false alarms, if there are enough images of both kinds for them to matter beside the masks."""
        found = self._scores.verdicts
        return found.metrics[-2:] if found and min(found.empty_images, found.other_images) >= _MIN_FOR_RATES else []

    @property
    def verdict_line(self) -> str:
        if not (found := self._scores.verdicts):
            return ""
        positive, negative = (f"{word} {self.noun}" for word in self.verdict_words)
        missed = f"Missed {found.as_scored.missed:,} of {count(found.other_images, positive)}"
        alarms = f"alarms on {found.as_scored.false_alarms:,} of {count(found.empty_images, negative)}"
        if not found.empty_images:
            return f"{missed}. Without {negative}s, its false alarms are unknown."
        if not found.other_images:
            return f"False {alarms}. Without {positive}s, it is unknown how many it would miss."
        is_auroc_said = found.auroc is None or self._scores.leads_with_verdicts
        return f"{missed}; false {alarms}{'' if is_auroc_said else f'; {AUROC} {percent(found.auroc)}'}."

    @property
    def training_warning(self) -> str:
        """It comes before all figures."""
        return "There is no held-out score, so the figures below are optimistic." * (self._scores.held_out is False)

    @property
    def caveat(self) -> str:
        scores = self._scores
        if scores.verdicts and scores.leads_with_verdicts:
            sizes = zip(self.verdict_words, (scores.verdicts.other_images, scores.verdicts.empty_images), strict=True)
            few = " and ".join(f"{size} {word}" for word, size in sizes if 0 < size < ENOUGH_GROUPS)
            return few and f"Too few {self.noun}s ({few}) for firm rates: take them as a rough guide."
        low, high = scores.headline.interval or (0, 0)
        if self.rates and high - low > _TOO_WIDE:
            cause = f"A few {self.noun}s decide the {scores.headline.name}, so its interval is wide"
            is_rough = scores.groups is not None and scores.groups < ENOUGH_GROUPS
            rough = f", as a rough guide: there are only {scores.groups} unrelated {self.noun}s or groups" * is_rough
            return f"{cause}. Go by the misses and false alarms{rough}."
        if scores.groups is None or scores.groups >= ENOUGH_GROUPS:
            return ""
        noun = (
            "patient"
            if scores.of_volumes
            else scores.part_kind or ("group" if scores.groups < scores.images else "image")
        )
        few = f"Too few {noun}s ({scores.groups})"
        if scores.groups < MIN_GROUPS:
            return f"{few} for a confidence interval: others may score very differently."
        return f"{few} for a firm confidence interval: take it as a rough guide."

    @property
    def reach(self) -> str:
        scores = self._scores
        text = (
            f"The {scores.part_kind}s come from images that the model also trained on, so a new image may score less."
        )
        return text if scores.parts and scores.held_out else ""

    @property
    def absent(self) -> str:
        scores = self._scores
        names = [item.name for item in scores.classes if not item.pixels]
        is_some = 0 < len(names) < len(scores.classes) and not scores.has_only_verdicts
        return of_absent(names, self.split_name) if is_some else ""

    @property
    def summary(self) -> str:
        """The headline, and what it was measured on."""
        lead = self._scores.headline
        return f"{lead.label}{str(lead).removeprefix(lead.name)} on {self.scored}. {self.remarks}".rstrip()

    def __str__(self) -> str:
        scores = self._scores
        others = [] if scores.leads_with_verdicts else [one.short for one in scores.metrics[1:]]
        if scores.calibration and others:
            others.append(Metric("expected calibration error", scores.calibration.error).short)
        by_class = "" if scores.has_only_verdicts else "\n".join([*self._class_table(), ""])
        lines: list[object] = [self.training_warning, by_class, self.summary, others and f"Also: {', '.join(others)}."]
        lines += [scores.objects, self.verdict_line, scores.verdicts and scores.verdicts.at_miss_rate]
        lines += [scores.leak, self.absent, self.reach, self.caveat]
        if any(scores.unpredicted):
            lines.append(
                f"{sum(scores.unpredicted):,} {'labels of' if scores.multi_label else 'labelled'} {self.unit}s were predicted as no class, and count as misses. "
                "If the images have no data there, give `score` the whole data set as TRUTH."
            )
        return "\n".join(str(line) for line in lines if line)

    def _class_table(self) -> list[str]:
        header = "class", "IoU", "Dice", "precision", "recall", f"{self.unit}s", "case Dice"
        rows = [
            (
                item.name,
                *map(percent, (item.iou, item.dice, item.precision, item.recall)),
                f"{item.pixels:,}",
                percent(item.case_dice),
                *_boundary_cells(item.boundaries),
            )
            for item in self._scores.classes
        ]
        return table((*header, "boundary IoU", "HD95", "surface Dice"), rows)


def _boundary_cells(scores: Boundaries | None) -> tuple[str, str, str]:
    if scores is None:
        return "", "", ""
    hd95 = "-" if scores.hd95 is None else f"{scores.hd95:.4g}"
    return percent(scores.boundary_iou), hd95, percent(scores.surface_dice)
