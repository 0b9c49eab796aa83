"""`compare`: whether the difference between runs is more than noise."""

from pathlib import Path
from typing import NamedTuple

from maskwright.errors import FileError, MaskwrightError, count, some
from maskwright.schema.results import CompareResult, Difference
from maskwright.schema.run_folder import Run
from maskwright.schema.scores import ImageCounts, ImageScores, Scores, percent
from maskwright.scoring.intervals import miou_difference_interval
from maskwright.support.console import say
from maskwright.support.files import PathLike


def compare(*runs: PathLike) -> CompareResult:
    """Each later run against the first, image by image. All must have been scored on the same images and labels."""
    if len(runs) < 2:
        raise MaskwrightError("Name at least two runs to compare.")
    scored = [_load(Run(Path(run))) for run in runs]
    first, *others = scored
    differences = tuple(_difference(first, other) for other in others)

    say(f"{first.folder}: mIoU {percent(first.scores.miou)} on {count(first.scores.images, 'image')}.")
    for difference in differences:
        say(_in_words(difference))
    flattered = [run.folder for run in scored if run.scores.held_out is False]
    if flattered:
        say(f"warning: trained on some of these images, and so flattered: {some(flattered)}.")
    say(f"The interval covers the choice of images, not the luck of training. {first.scores.caveat}".rstrip())
    return CompareResult(run=first.folder, miou=first.scores.miou, images=first.scores.images, differences=differences)


class _ScoredRun(NamedTuple):
    folder: Path
    scores: Scores
    classes: tuple[str, ...]
    images: list[ImageCounts]
    """Sorted by content, so that two runs' images pair whatever their names."""


def _load(run: Run) -> _ScoredRun:
    if not run.scores.is_file():
        remedy = "Score it with `maskwright resume`." if run.plan.is_file() else "Pass a folder from `train --out`."
        raise FileError(run.folder, f"is no scored run. {remedy}")
    scores = Scores.load(run.scores)
    by_image = ImageScores.load(run.images)
    images = sorted(by_image.images, key=lambda image: (image.digest, image.name))
    return _ScoredRun(run.folder, scores, by_image.classes, images)


def _difference(first: _ScoredRun, other: _ScoredRun) -> Difference:
    _check_same_data(first, other)
    interval = miou_difference_interval(first.images, other.images)
    low, high = interval or (0, 0)
    return Difference(
        run=other.folder,
        miou=other.scores.miou,
        difference=(other.scores.miou or 0) - (first.scores.miou or 0),
        interval=interval,
        clear=low > 0 or high < 0,
    )


def _content(image: ImageCounts) -> tuple[str, tuple[int, ...]]:
    """Equal for the same image with the same labels."""
    return image.digest, image.true


def _check_same_data(first: _ScoredRun, other: _ScoredRun) -> None:
    first_contents = [_content(image) for image in first.images]
    other_contents = [_content(image) for image in other.images]
    if first_contents == other_contents:
        return
    if len(first.classes) != len(other.classes):
        cause = f"their classes are {some(first.classes)} and {some(other.classes)}"
    else:
        shared = set(first_contents) & set(other_contents)
        unshared = {image.name for image in (*first.images, *other.images) if _content(image) not in shared}
        cause = f"these images or their labels differ: {some(sorted(unshared)) or 'repeated ones'}"
    raise MaskwrightError(
        f"{first.folder} and {other.folder} were scored on different data: {cause}. "
        "Give both runs' data the same test folder."
    )


def _in_words(result: Difference) -> str:
    score = f"{result.run}: mIoU {percent(result.miou)}, {100 * result.difference:+.1f}"
    if result.interval is None:
        return f"{score}: too few images to tell."
    low, high = result.interval
    direction = "better" if result.difference > 0 else "worse"
    verdict = direction if result.clear else "no clear difference"
    return f"{score} (95%: {100 * low:+.1f} to {100 * high:+.1f}): {verdict}."
