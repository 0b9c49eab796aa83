"""`compare`: whether the difference between runs is more than noise."""

from pathlib import Path

from maskwright.errors import FileError, MaskwrightError, count, some
from maskwright.runs.folder import Run
from maskwright.schema.record import Record
from maskwright.schema.scores import ImageCounts, ImageScores, Interval, Scores, percent
from maskwright.support.console import say
from maskwright.support.files import PathLike


class Difference(Record):
    run: Path
    miou: float | None
    difference: float
    """Its mIoU less the first run's."""
    interval: Interval | None
    """Of the difference, at 95%."""
    clear: bool
    """Whether the interval leaves out 0."""


class CompareResult(Record):
    run: Path
    miou: float | None
    images: int
    differences: tuple[Difference, ...]


def compare(*runs: PathLike) -> CompareResult:
    """Each later run against the first, image by image. All must have been scored on the same images and labels."""
    from maskwright.scoring.intervals import by_group, intervals, overall

    if len(runs) < 2:
        raise MaskwrightError("Name at least two runs to compare.")
    (first, scores, images), *others = (_load(Run(Path(run))) for run in runs)
    differences = []
    for run, own_scores, own_images in others:
        groups = by_group(*_paired(first, images, run, own_images))
        (interval,) = intervals(groups, lambda totals: (overall(totals)[:, 1] - overall(totals)[:, 0])[:, :1], -1)
        difference, clear = (
            (own_scores.miou or 0) - (scores.miou or 0),
            bool(interval and interval[0] * interval[1] > 0),
        )
        differences.append(
            Difference(run=run, miou=own_scores.miou, difference=difference, interval=interval, clear=clear)
        )
    say(f"{first}: mIoU {percent(scores.miou)} on {count(scores.images, 'image')}.")
    for own in differences:
        spread = " (95%: {:+.1f} to {:+.1f})".format(*(100 * end for end in own.interval)) if own.interval else ""
        verdict = ("better" if own.difference > 0 else "worse") if own.clear else "no clear difference"
        verdict = verdict if own.interval else "too few images to tell"
        say(f"{own.run}: mIoU {percent(own.miou)}, {100 * own.difference:+.1f}{spread}: {verdict}.")
    if seen := [run for run, own, _ in ((first, scores, images), *others) if own.held_out is False]:
        say(f"warning: trained on some of these images, and so flattered: {some(seen)}.")
    say(f"The interval covers the choice of images, not the luck of training. {scores.caveat}".rstrip())
    return CompareResult(run=first, miou=scores.miou, images=scores.images, differences=tuple(differences))


def _load(run: Run) -> tuple[Path, Scores, ImageScores]:
    if not run.scores.is_file():
        remedy = "Score it with `maskwright resume`." if run.plan.is_file() else "Pass a folder from `train --out`."
        raise FileError(run.folder, f"is no scored run. {remedy}")
    return run.folder, Scores.load(run.scores), ImageScores.load(run.images)


def _paired(first: Path, ours: ImageScores, second: Path, theirs: ImageScores) -> list[list[ImageCounts]]:
    """Images pair by their content and their labels', whatever their names."""
    ordered = [sorted(own.images, key=lambda image: (image.digest, image.name)) for own in (ours, theirs)]
    keys = [[(image.digest, image.true) for image in own] for own in ordered]
    if keys[0] == keys[1]:
        return ordered
    cause = f"their classes are {some(ours.classes)} and {some(theirs.classes)}"
    if len(ours.classes) == len(theirs.classes):
        shared = set(keys[0]) & set(keys[1])
        odd = {image.name for own in ordered for image in own if (image.digest, image.true) not in shared}
        cause = f"these images or their labels differ: {some(sorted(odd)) or 'repeated ones'}"
    raise MaskwrightError(
        f"{first} and {second} were scored on different data: {cause}. Give both runs' data the same test folder."
    )
