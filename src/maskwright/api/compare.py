"""`compare`: whether the difference between models is more than noise, in all and by class."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Unpack

import numpy as np

from maskwright.api.flags import DataFlags, data_options
from maskwright.data.text import fold
from maskwright.errors import FileError, MaskwrightError, some
from maskwright.reports.pages import check_replaceable, write_comparison
from maskwright.schema.catalog import DataOptions
from maskwright.schema.classes import IGNORE
from maskwright.schema.counts import ImageCounts, ImageScores, classes_in, measure
from maskwright.schema.metrics import AUROC, CASE_DICE, FOREGROUND_IOU, MIOU, OBJECT_F1, percent
from maskwright.schema.plan import Plan
from maskwright.schema.results import ClassDifference, CompareResult, Difference, MetricDifference, is_clear
from maskwright.schema.run_folder import Run
from maskwright.schema.run_record import DataRecord
from maskwright.schema.scores import Scores
from maskwright.scoring.intervals import paired_differences
from maskwright.scoring.verdict_differences import Judged, verdict_differences
from maskwright.scoring.verdicts import with_labels
from maskwright.support.console import as_command, say
from maskwright.support.files import PathLike

_SHOWN = 6
"""Of the images, on a page: those on which the models differ most."""
_MAX_CLASSES_SAID = 30


class _Scored(NamedTuple):
    path: Path
    scores: Scores
    by_image: ImageScores
    """On the labels of the classes that all models have."""
    on_all_labels: ImageScores

    @property
    def images(self) -> list[ImageCounts]:
        return _by_content(self.by_image)


def _by_content(scores: ImageScores) -> list[ImageCounts]:
    """So that two models' images pair whatever their names."""
    return sorted(scores.images, key=lambda image: (image.digest, image.name))


@as_command
def compare(
    *runs: PathLike,
    data: PathLike | None = None,
    split: str | None = None,
    report: PathLike | None = None,
    device: str = "auto",
    **flags: Unpack[DataFlags],
) -> CompareResult:
    """Each later model against the first, image by image, on the classes that all of them have.

    With `data`, any models or ONNX files are scored on it. Without, the runs' own scores are taken; or, after
    fine-tuning or with other classes, all are scored on what the last run held out. `report` names a page to write.
    """
    if len(runs) < 2:
        raise MaskwrightError("Name at least two runs to compare.")
    paths, options = list(map(Path, runs)), data_options(data, flags)
    if report is not None:
        check_replaceable(Path(report))
    if data is None:
        stored = [_load(Run(path)) for path in paths]
        if _are_comparable(stored) and report is None and split is None and options == DataOptions():
            return _compared(stored, [list(range(len(stored[0].by_image.classes)))] * len(stored))

    from maskwright.api.side_by_side import SideBySide

    with SideBySide(paths, data, split, options, device) as models:
        scored = [_Scored(path, *found) for path, found in zip(paths, models.scores(), strict=True)]
        result = _compared(scored, models.shared, models.unshared)
        if report is not None:
            metric, classes = _mask_metric(scored, models.shared)
            merits = [
                {image.name: measure(metric, [image], own) for image in one.images}
                for one, own in zip(scored, classes, strict=True)
            ]
            apart = {name: np.ptp([1 if one[name] is None else one[name] for one in merits]) for name in merits[0]}
            examples = models.examples(sorted(apart, key=lambda name: -apart[name])[:_SHOWN])
            write_comparison(Path(report), result, examples, metric, merits, models.shown, _caveats(scored, result))
            say(f"The page is {report}.")
    return result


def _mask_metric(scored: Sequence[_Scored], shared: Sequence[Sequence[int]]) -> tuple[str, list[list[int]]]:
    """The most fitting metric of masks that all models have, and each one's indices of the classes that it covers."""
    narrowest, its = min(zip(scored, shared, strict=True), key=lambda pair: len(pair[0].scores.classes))
    everywhere = set.intersection(*({metric.name for metric in one.scores.metrics} for one in scored))
    for metric, *_ in narrowest.scores.metrics:
        counted = classes_in(metric, narrowest.scores)
        places = [place for place, index in enumerate(its) if index in counted]
        if places and (metric == FOREGROUND_IOU or metric in everywhere & {OBJECT_F1, CASE_DICE}):
            return metric, [[own[place] for place in places] for own in shared]
    return MIOU, list(map(list, shared))


def _load(run: Run) -> _Scored:
    if not run.scores.is_file():
        remedy = "Score it with `maskwright resume`" if run.plan.is_file() else "Pass a folder from `train --out`"
        raise FileError(run.folder, f"is no scored run. {remedy}, or name labelled images with --data.")
    by_image = ImageScores.load(run.images)
    return _Scored(run.folder, Scores.load(run.scores), by_image, by_image)


def _are_comparable(stored: Sequence[_Scored]) -> bool:
    """Whether the runs' own scores will do. Not with other classes, or after fine-tuning, which holds out other images."""
    if len({(len(one.by_image.classes), one.scores.multi_label) for one in stored}) > 1:
        return False
    if Plan.load(Run(stored[-1].path).plan).init and _content(stored[0]) != _content(stored[-1]):
        return False
    for other in stored[1:]:
        _check_same_data(stored[0], other)
    return True


def _content(scored: _Scored) -> list[tuple[str, tuple[int, ...]]]:
    return [(image.digest, image.true) for image in scored.images]


def _check_same_data(first: _Scored, other: _Scored) -> None:
    these, those = _content(first), _content(other)
    if these != those:
        shared = set(these) & set(those)
        names = {one.name for one in (*first.images, *other.images) if (one.digest, one.true) not in shared}
        root = DataRecord.load(Run(other.path).data).root
        raise MaskwrightError(
            f"{first.path} and {other.path} were scored on different data: these images or their labels differ: "
            f"{some(sorted(names)) or 'repeated ones'}. Score both on one set with --data, such as {root} with --split val."
        )


def _verdicts(scored: Sequence[_Scored]) -> list[tuple[MetricDifference, ...]]:
    """Of each later model. An image holds something if its labels do for any model."""
    none: list[tuple[MetricDifference, ...]] = [()] * (len(scored) - 1)
    judged, truths = [], []
    for one in scored:
        name = one.scores.background
        if not one.scores.verdicts or (name is None and not one.scores.multi_label):
            return none
        background = IGNORE if name is None else one.on_all_labels.classes.index(name)
        images, truth = with_labels(_by_content(one.on_all_labels), background)
        truths.append(truth)
        flagged = np.array([image.is_flagged(background) for image in images], bool)
        judged.append(Judged(flagged, np.array([image.score for image in images], float)))
    holds, groups = np.any(truths, 0), [image.group for image in images]
    return [verdict_differences(judged[0], other, holds, groups) for other in judged[1:]]


def _iou_of(name: str, scores: Scores) -> float | None:
    return next((item.iou for item in scores.classes if fold(item.name) == fold(name) and item.pixels), None)


def _best(scored: Sequence[_Scored], differences: Sequence[Difference]) -> Path:
    """Of those that are not flattered: by clear leads over the first, then by labelled classes, and then by the headline."""
    leads = [(0, 0.0), *((one.clear_leads, one.headline.gain) for one in differences)]
    merits = [
        (one.scores.held_out is not False, clear, sum(item.pixels > 0 for item in one.scores.classes), gain)
        for one, (clear, gain) in zip(scored, leads, strict=True)
    ]
    return scored[merits.index(max(merits))].path


def _compared(
    scored: Sequence[_Scored], shared: Sequence[Sequence[int]], unshared: Sequence[str] = ()
) -> CompareResult:
    """`shared` has each model's indices of the same classes."""
    first, names = scored[0], [scored[0].by_image.classes[index] for index in shared[0]]
    metric, counted = _mask_metric(scored, shared)
    differences = []
    for other, own, its, verdicts in zip(scored[1:], shared[1:], counted[1:], _verdicts(scored), strict=True):
        overall, *by_class = paired_differences(first.images, shared[0], other.images, own)
        lead = overall
        if metric == FOREGROUND_IOU:
            lead = by_class[own.index(its[0])]
        elif metric != MIOU:
            lead, *_ = paired_differences(first.images, counted[0], other.images, its, metric)
        headline = MetricDifference(
            name=metric,
            first=lead.first or 0,
            value=lead.second or 0,
            interval=lead.interval,
            clear=is_clear(lead.interval),
        )
        if verdicts and any(one.scores.leads_with_verdicts for one in scored):
            headline = max(verdicts, key=lambda one: one.name == AUROC)
        classes = tuple(
            ClassDifference(
                name=name, first=one.first, iou=one.second, interval=one.interval, clear=is_clear(one.interval)
            )
            for name, one in zip(names, by_class, strict=True)
        )
        gain, interval = (overall.second or 0) - (overall.first or 0), overall.interval
        differences.append(
            Difference(
                run=other.path,
                miou=overall.second,
                difference=gain,
                interval=interval,
                clear=is_clear(interval),
                headline=headline,
                classes=classes,
                verdicts=verdicts,
            )
        )
    result = CompareResult(
        run=first.path,
        miou=overall.first,
        images=first.scores.images,
        differences=tuple(differences),
        best=_best(scored, differences),
        unshared={name: tuple(_iou_of(name, one.scores) for one in scored) for name in unshared},
    )

    for difference in differences:
        say(f"{difference.run} against {first.path}, on {first.scores.text.scored.replace('held-out ', '')}:")
        rows: list[tuple[str, float | None, float | None, str]] = [
            (one.name, one.first, one.value, one.in_words) for one in difference.metrics
        ]
        rows += [
            (f"IoU of {one.name}", one.first, one.iou, one.in_words)
            for one in difference.classes[:_MAX_CLASSES_SAID]
            if not first.scores.has_only_verdicts and metric != FOREGROUND_IOU
        ]
        width = max(len(name) for name, *_ in rows)
        for name, before, after, words in rows:
            say(f"  {name:{width}}  {percent(before):>5} -> {percent(after):>5}  {words}")
    for name, ious in list(result.unshared.items())[:_MAX_CLASSES_SAID]:
        for model, iou in zip(scored, ious, strict=True):
            if iou is not None:
                say(f"{model.path} also has {name}: IoU {percent(iou)}.")
    for line in _caveats(scored, result):
        say(line)
    return result


def _caveats(scored: Sequence[_Scored], result: CompareResult) -> list[str]:
    named: dict[str, Sequence[object]] = {
        "Left out of the comparison, as only some of the models have them": list(result.unshared),
        "warning: trained on some of these images, so the score is optimistic": [
            one.path for one in scored if one.scores.held_out is False
        ],
        "warning: may have trained on these images, which is not on record": [
            one.path for one in scored if one.scores.held_out is None
        ],
    }
    return [
        *(f"{text}: {some(names)}." for text, names in named.items() if names),
        *(f"warning: {one.path}: {one.scores.leak}" for one in scored if one.scores.leak),
        f"The intervals cover the sampling of images, not the variation between training runs. {scored[0].scores.text.caveat}".rstrip(),
    ]
