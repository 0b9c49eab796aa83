"""The report of a run, and the page of `check`. Each is one file that loads nothing, with a bound on every part."""

import math
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from markupsafe import Markup, escape
from PIL import Image

from maskwright.errors import FileError, count, some
from maskwright.io.colors import OPAQUE, class_colors, colored, palette
from maskwright.io.previews import class_mask
from maskwright.reports import advice, charts
from maskwright.reports.examples import (
    FATE_COLORS,
    SIDE_COLORS,
    Examples,
    class_map,
    data_url,
    error_map,
    fate_map,
    load_examples,
    numbered,
    split_map,
)
from maskwright.schema.catalog import Catalog
from maskwright.schema.classes import Classes, is_background, rgb_as_hex
from maskwright.schema.model_config import ModelConfig
from maskwright.schema.plan import Plan
from maskwright.schema.results import CompareResult, Review, Throughput
from maskwright.schema.run_folder import Run, is_saved
from maskwright.schema.run_record import DataRecord
from maskwright.schema.scores import ImageCounts, ImageScores, Scores, Verdicts, percent
from maskwright.support.console import command_line
from maskwright.support.files import atomic

_GRADES = (
    (0.85, "The masks match the labels closely."),
    (0.7, "The masks match the labels well, with errors at edges and in the harder classes."),
    (0.5, "The masks find most regions, but have many errors. Check them before you rely on them."),
    (0.0, "The masks match the labels poorly."),
)
"""The least mean IoU for each."""
_OBJECT_GRADES = (
    (0.85, "The objects match the labels closely."),
    (0.7, "Most objects match the labels, but some are missed, merged or spurious."),
    (0.5, "Many objects are missed, merged or spurious. Check the counts before you rely on them."),
    (0.0, "The objects match the labels poorly, so do not rely on the counts."),
)
"""The least object F1 for each."""
_MAX_WRONG_VERDICTS = 0.05
"""With a larger share of false alarms or of misses, the masks get no grade."""
_FEW_WRONG_VERDICTS = 0.02
"""Of all images. One false alarm is a large share of a single empty image."""
_TOO_MANY_ABSENT = 0.25
"""Of the classes."""
_WEAK_IOU = 0.9
"""The weakest class is named only below this."""
_MIN_CONFUSION = 0.01
"""The share of its pixels from which the class that it is taken for is named too."""
Layers = Mapping[str, np.ndarray]
_MARK = b'<meta name="generator" content="Maskwright">'
_MARK_WITHIN_BYTES = 400
_MAX_CHARACTERS = 600
"""Of any one text on a page."""
_IN_BACKTICKS = re.compile(r"`([^`]+)`")
_MAX_CLASS_ROWS = 6
"""Of one image, where classes overlap."""
_MAX_REVIEWED = 12
"""Of the labels to check, and of the images to label next."""


def verdict(scores: Scores) -> list[str]:
    if scores.verdicts and scores.leads_with_verdicts:
        return [str(scores.verdicts), *_better_flags(scores.verdicts)]
    if scores.miou is None and scores.verdicts:
        return [str(scores.verdicts)]
    if scores.miou is None:
        return ["These images have no labelled pixel, so there is no score."]
    return [*_grade(scores, scores.miou), *_weakest_class(scores), *filter(None, [scores.absent])]


def foreground_iou(scores: Scores) -> float | None:
    """The mean over the classes but the background, if there is one. It is easy, and would flatter."""
    others = [item for item in scores.classes if item.name != scores.background and not is_background(item.name)]
    ious = [item.iou for item in others if item.iou is not None]
    return float(np.mean(ious)) if ious and len(others) < len(scores.classes) else None


def _grade(scores: Scores, miou: float) -> Iterator[str]:
    if scores.held_out is False:
        yield f"On labels that it has trained on, its mIoU is {percent(miou)}. That says little about new images."
        return
    graded, objects = foreground_iou(scores), scores.objects
    if scores.verdicts and not scores.verdicts.other_images:
        yield str(scores.verdicts)
        return
    if np.mean([not item.pixels for item in scores.classes]) >= _TOO_MANY_ABSENT:
        yield "Too many classes have no scored labels, so the masks get no grade. Label every class in more images."
        return
    if scores.verdicts and _are_often_wrong(scores.verdicts):
        yield f"The model often gives an image the wrong verdict. {scores.verdicts}"
        yield from _better_flags(scores.verdicts)
    else:
        grades, score = _GRADES, miou if graded is None else graded
        if objects and objects.f1 is not None:
            grades, score = _OBJECT_GRADES, objects.f1
        yield next(text for least, text in grades if score >= least)
        if scores.verdicts:
            yield str(scores.verdicts)
    if graded is not None:
        yield f"Without the background, the IoU is {percent(graded)}."
    if objects and objects.recall is not None and objects.precision is not None:
        yield f"It finds {objects.recall:.0%} of the objects, and {objects.precision:.0%} of those that it counts are right."
    name, interval = ("object F1", objects.intervals["f1"]) if objects else ("mIoU", scores.interval)
    if interval:
        low, high = map(percent, interval)
        yield f"Over many more {scores.part_kind or 'image'}s like these, expect an {name} of {low} to {high}."


def _is_good(scores: Scores) -> bool:
    """Whether it has the best grade."""
    return verdict(scores)[0] in (_GRADES[0][1], _OBJECT_GRADES[0][1])


def _are_often_wrong(verdicts: Verdicts) -> bool:
    wrong = verdicts.as_scored
    if wrong.errors <= _FEW_WRONG_VERDICTS * (verdicts.empty_images + verdicts.other_images):
        return False
    has_many_false_alarms = wrong.false_alarms > _MAX_WRONG_VERDICTS * verdicts.empty_images
    return has_many_false_alarms or wrong.missed > _MAX_WRONG_VERDICTS * verdicts.other_images


def _better_flags(verdicts: Verdicts) -> Iterator[str]:
    best = verdicts.fewest_errors
    if best.errors < verdicts.as_scored.errors:
        yield f"With {best.flags}, that would be {best.false_alarms:,} and {best.missed:,}."


def _weakest_class(scores: Scores) -> Iterator[str]:
    labelled = [(item.iou or 0.0, index) for index, item in enumerate(scores.classes) if item.pixels]
    iou, index = min(labelled, default=(1, 0))
    is_only_foreground = len(labelled) == 2 and scores.background is not None and scores.held_out is not False
    if len(labelled) == 1 or is_only_foreground or iou >= _WEAK_IOU:
        return
    weakest = scores.classes[index]
    text = f"The weakest class is {weakest.name}, with an IoU of {percent(iou)}."
    if scores.multi_label:
        yield f"{text} Its recall is {percent(weakest.recall)}, and its precision {percent(weakest.precision)}."
        return
    mistaken = np.array(scores.confusion[index])
    mistaken[index] = 0
    share = mistaken.max() / weakest.pixels
    if share >= _MIN_CONFUSION:
        text += f" {share:.0%} of its pixels are taken for {scores.classes[mistaken.argmax()].name}."
    yield text


def command(run: Run, record: DataRecord) -> str:
    out = f"{os.path.abspath(run.folder)}-again"
    request = record.request
    if request.teacher is None:
        plan = os.path.abspath(run.plan)
        return command_line("train", record.root, plan=plan, out=out, **record.options.flags(), folds=request.folds)
    return command_line(
        "distill",
        os.path.dirname(request.teacher),
        *filter(None, [record.unlabelled]),
        out=out,
        model=request.model,
        seed=request.changes["seed"],
        time=f"{request.seconds}s" if request.steps is None else None,
        steps=request.steps,
    )


def check_replaceable(path: Path) -> None:
    if path.exists() and not _is_page(path):
        raise FileError(path, "exists and is no report of Maskwright's. Name another file.")


def _is_page(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        return _MARK in stream.read(_MARK_WITHIN_BYTES)


def write_report(run: Run, path: Path, scores: Scores | None = None) -> None:
    """From the run's files alone. A run that has no scores yet gets the parts that need none."""
    plan = Plan.load(run.plan)
    record = DataRecord.load(run.data)
    if scores is None and run.scores.is_file():
        scores = Scores.load(run.scores)
    review = Review.load(run.review) if run.review.is_file() else Review(suspects=())
    config = ModelConfig.in_folder(run.model) if is_saved(run.model) else None
    names, colors = _classes(config, scores)
    if config and advice.painting_of(Path(record.root)):  # A stroke of the background must not look like no label.
        colors = np.array([[*bytes.fromhex(item.color[1:]), OPAQUE] for item in config.classes.items], np.uint8)
    suspects = [suspect for suspect in review.suspects[:_MAX_REVIEWED] if suspect.box]
    picks = review.label_next[:_MAX_REVIEWED]
    _render(
        "run.html",
        path,
        title=Path(os.path.abspath(run.folder)).name,
        names=names,
        colors=colors,
        scenes=_scenes(load_examples(run.scenes), colors),
        scores=scores,
        postprocessing=config and config.postprocessing,
        temperature=config and config.temperature,
        rate=Throughput.load(run.rate) if run.rate.is_file() else None,
        verdict=verdict(scores) if scores else [],
        basis=advice.basis(scores, record, plan) if scores else "",
        next_steps=list(advice.next_steps(run, record, plan, scores, is_good=_is_good(scores))) if scores else [],
        to_resume=command_line("resume", os.path.abspath(run.folder)),
        confusion=charts.confusion(scores) if scores and not scores.multi_label else None,
        foreground_iou=foreground_iou(scores) if scores else None,
        trade_off=charts.trade_off(scores.verdicts) if scores and scores.verdicts else None,
        fates={fate.name.lower(): rgb_as_hex(color) for fate, color in FATE_COLORS.items()},
        curves=charts.curves(run.metrics, plan),
        examples=_examples(run, colors) if scores else {},
        suspects=[(suspect, _review_picture(run, suspect.picture)) for suspect in suspects],
        picks=[(pick, _review_picture(run, pick.picture)) for pick in picks],
        reviewed=len(review.suspects),
        data=record,
        splits=Counter(record.splits.values()),
        plan=plan,
        command=command(run, record),
    )


def _classes(config: ModelConfig | None, scores: Scores | None) -> tuple[list[str], np.ndarray]:
    """Their names and their palette. Only the model knows the colours that the data gave them."""
    if config:
        return config.classes.names, palette(config.classes, of_volumes=config.model.volume is not None)
    names = [item.name for item in scores.classes] if scores else []
    return names, np.pad(class_colors(len(names)), [(0, 0), (0, 1)], constant_values=OPAQUE)


def _scenes(scenes: Examples, colors: np.ndarray) -> dict[str, list[str]]:
    """Each one's photo, labels and split."""
    return {
        name: [
            data_url(one) for one in (layers["photo"], class_map(layers["truth"], colors), split_map(layers["sides"]))
        ]
        for name, layers in scenes.items()
    }


def _examples(run: Run, colors: np.ndarray) -> dict[str, list[dict[str, Any]]]:
    """By heading, each with its most extreme image first."""
    stored = load_examples(run.examples)
    if not stored:
        return {}
    images = [image for image in ImageScores.load(run.images).images if image.name in stored]
    images.sort(key=lambda image: (image.merit, image.name))
    examples = [_example(image, stored[image.name], colors) for image in images]
    half = math.ceil(len(examples) / 2)
    worst, best = examples[:half], examples[half:]
    noun = images[0].part_of.kind if images[0].part_of else "image"
    return {f"Worst {noun}s": worst, f"Best {noun}s": best[::-1]}


def _example(image: ImageCounts, layers: Layers, colors: np.ndarray) -> dict[str, Any]:
    return {
        "name": image.name,
        "miou": image.miou,
        "iou": image.iou,
        "objects": image.objects,
        "shape": layers["truth"].shape,
        "photo": data_url(layers["photo"]),
        "rows": [
            (index, dict(zip(("Truth", "Prediction", "Errors"), map(data_url, pictures), strict=False)))
            for index, pictures in _rows(image, layers, colors).items()
        ],
    }


def _rows(image: ImageCounts, layers: Layers, colors: np.ndarray) -> dict[int | None, Sequence[np.ndarray]]:
    """The truth, the prediction and the errors. Where classes overlap, of each of the image's weakest, by its index."""

    def row(truth: np.ndarray, predicted: np.ndarray, colors: np.ndarray) -> list[np.ndarray]:
        return [colored(truth, colors), colored(predicted, colors), error_map(truth, predicted)]

    if "fates" in layers:
        true, found = layers["true_objects"], layers["predicted_objects"]
        return {None: [numbered(true), numbered(found), fate_map(layers["fates"], found)]}
    truth, predicted = layers["truth"], layers["predicted"]
    if not image.labelled:
        return {None: row(truth, predicted, colors)}
    weakest = sorted((iou, index) for index, iou in enumerate(image.iou) if iou is not None)[:_MAX_CLASS_ROWS]
    rows: dict[int | None, Sequence[np.ndarray]] = {
        index: row(class_mask(truth, index), class_mask(predicted, index), np.pad(colors[[index]], [(1, 0), (0, 0)]))
        for index in sorted(index for _, index in weakest)
    }
    return rows or {None: []}


def _review_picture(run: Run, name: str | None) -> str | None:
    path = run.review_pictures / Path(name or "").name
    if not path.is_file():
        return None
    with Image.open(path, formats=["JPEG"]) as image:
        return data_url(image.convert("RGB"))


def write_check(path: Path, catalog: Catalog, previews: Sequence[tuple[str, Layers]], scenes: Examples) -> None:
    """`previews` has each shown image's name, and its layers `photo` and `truth`."""
    colors = palette(catalog.classes, of_volumes=catalog.has_volumes)
    pixels = np.array([sample.pixels for sample in catalog.samples])
    whole = catalog.labelled_pixels if catalog.classes.overlap else pixels.sum()
    pixels = pixels[:, : len(catalog.classes)]
    class_fractions = pixels.sum(0) / max(whole, 1)
    images_with_class = (pixels > 0).sum(0)
    shown = [
        (name, data_url(layers["photo"]), data_url(class_map(layers["truth"], colors))) for name, layers in previews
    ]
    _render(
        "check.html",
        path,
        title=catalog.root.name,
        names=catalog.classes.names,
        colors=colors,
        scenes=_scenes(scenes, colors),
        classes=list(zip(catalog.classes.items, class_fractions, images_with_class, strict=True)),
        shown=shown,
        pairs=len(catalog.samples),
        data=catalog,
        splits=catalog.splits,
    )


def write_comparison(
    path: Path,
    result: CompareResult,
    examples: Mapping[str, Sequence[Layers]],
    merits: Sequence[Mapping[str, float]],
    classes: Classes,
    caveats: Sequence[str],
) -> None:
    """`examples` has each model's layers of some images, and `merits` each model's score of every image."""
    colors, runs, shown = palette(classes), [result.run, *(other.run for other in result.differences)], []
    for name, by_model in examples.items():
        titles = (f"{run}: {percent(own[name])}" for run, own in zip(runs, merits, strict=True))
        masks = [("Truth", by_model[0]["truth"]), *zip(titles, (one["predicted"] for one in by_model), strict=True)]
        shown.append(
            (name, data_url(by_model[0]["photo"]), [(title, data_url(class_map(one, colors))) for title, one in masks])
        )
    title = " against ".join(Path(os.path.abspath(run)).name for run in runs)
    _render(
        "comparison.html",
        path,
        title=title,
        names=classes.names,
        colors=colors,
        result=result,
        examples=shown,
        caveats=caveats,
    )


def _shortened(value: Any) -> Any:
    """Only plain text: what a template has marked as safe, such as a picture, is a subclass of str."""
    if type(value) is str and len(value) > _MAX_CHARACTERS:
        return value[:_MAX_CHARACTERS] + "\u2026"
    return value


def _prose(text: str) -> Markup:
    """A sentence that was written for a terminal, where backticks mark a command."""
    return Markup(_IN_BACKTICKS.sub(r"<code>\1</code>", str(escape(_shortened(text)))))


def _render(template: str, path: Path, /, *, colors: np.ndarray, **values: Any) -> None:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("maskwright.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_shortened,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"percent": percent, "count": count, "some": some, "prose": _prose}
    environment.globals["sides"] = {side: rgb_as_hex(color) for side, color in SIDE_COLORS.items()}
    page = environment.get_template(template).render(colors=list(map(rgb_as_hex, colors.tolist())), **values)
    with atomic(path) as temporary:
        temporary.write_text(page, "utf-8", "replace")
