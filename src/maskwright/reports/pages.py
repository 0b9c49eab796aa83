"""The report of a run, and the page of `check`. Each is one file that loads nothing, with a bound on every part."""

import math
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from markupsafe import Markup, escape
from PIL import Image

from maskwright.errors import FileError, count, some
from maskwright.io.colors import OPAQUE, class_colors, colored, palette
from maskwright.io.previews import class_map, class_mask
from maskwright.reports import advice, charts
from maskwright.reports.examples import (
    FATE_COLORS,
    SIDE_COLORS,
    Examples,
    data_url,
    error_map,
    fate_map,
    load_examples,
    numbered,
    split_map,
)
from maskwright.schema.catalog import Catalog
from maskwright.schema.classes import Classes, rgb_as_hex
from maskwright.schema.counts import ImageCounts, ImageScores, classes_in, measure
from maskwright.schema.metrics import CASE_DICE, FOREGROUND_IOU, MIOU, OBJECT_F1, Metric, percent
from maskwright.schema.model_config import ModelConfig
from maskwright.schema.plan import Plan
from maskwright.schema.results import CompareResult, Review, Throughput
from maskwright.schema.run_folder import Run, is_saved
from maskwright.schema.run_record import DataRecord
from maskwright.schema.scores import Scores
from maskwright.support.console import command_line
from maskwright.support.files import atomic

if TYPE_CHECKING:
    import jinja2

Layers = Mapping[str, np.ndarray]
_MARK = b'<meta name="generator" content="Maskwright">'
_MARK_WITHIN_BYTES = 400
_MAX_CHARACTERS = 600
"""Of any one text on a page."""
_IN_BACKTICKS = re.compile(r"`([^`]+)`")
_MAX_CLASS_ROWS = 6
"""Of one image, where classes overlap."""
_MAX_REVIEWED = 12
"""Of the labels to check."""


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
        verdict=advice.verdict(scores) if scores else [],
        definitions=advice.DEFINITIONS,
        basis=advice.basis(scores, record, plan) if scores else "",
        next_steps=list(advice.next_steps(run, record, plan, scores)) if scores else [],
        is_map=bool(config and config.training and config.training.pixel_sizes)
        or bool(record.cuts and not plan.model.downsample),
        to_resume=command_line("resume", os.path.abspath(run.folder)),
        confusion=charts.confusion(scores) if scores and not scores.multi_label else None,
        trade_off=charts.trade_off(scores.verdicts) if scores and scores.verdicts else None,
        fates={fate.name.lower(): rgb_as_hex(color) for fate, color in FATE_COLORS.items()},
        curves=charts.curves(run.metrics, plan),
        examples=_examples(run, scores, colors) if scores else {},
        suspects=[(suspect, _review_picture(run, suspect.picture)) for suspect in suspects],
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


def _examples(run: Run, scores: Scores, colors: np.ndarray) -> dict[str, list[dict[str, Any]]]:
    """By heading, each with its most extreme image first."""
    stored = load_examples(run.examples)
    if not stored:
        return {}
    images = [image for image in ImageScores.load(run.images).images if image.name in stored]
    names = (metric.name for metric in scores.metrics)
    metric = next((name for name in names if name in (OBJECT_F1, CASE_DICE, FOREGROUND_IOU)), MIOU)
    own = {image.name: measure(metric, [image], classes_in(metric, scores)) for image in images}
    images.sort(key=lambda image: (own[image.name] is None, own[image.name], image.merit, image.name))
    examples = [_example(image, Metric(metric, own[image.name]), stored[image.name], colors) for image in images]
    half = math.ceil(len(examples) / 2)
    worst, best = examples[:half], examples[half:]
    noun = images[0].part_of.kind if images[0].part_of else scores.text.noun
    return {f"Worst {noun}s": worst, f"Best {noun}s": best[::-1]}


def _example(image: ImageCounts, metric: Metric, layers: Layers, colors: np.ndarray) -> dict[str, Any]:
    return {
        "name": image.name,
        "score": "nothing labelled, and nothing predicted" if metric.value is None else metric.short,
        "iou": image.iou,
        "objects": image.objects,
        "shape": layers["truth"].shape,
        "photo": data_url(layers["photo"]),
        "rows": [
            (index, dict(zip(("Label", "Prediction", "Errors"), map(data_url, pictures), strict=False)))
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
        noun=catalog.samples[0].noun,
        unit=catalog.samples[0].unit,
        data=catalog,
        splits=catalog.splits,
    )


def write_comparison(
    path: Path,
    result: CompareResult,
    examples: Mapping[str, Sequence[Layers]],
    metric: str,
    merits: Sequence[Mapping[str, float | None]],
    classes: Classes,
    caveats: Sequence[str],
) -> None:
    """`examples` has each model's layers of some images, and `merits` each model's `metric` of every image."""
    colors, runs, shown = palette(classes), [result.run, *(other.run for other in result.differences)], []
    for name, by_model in examples.items():
        titles = (f"{run}: {Metric(metric, own[name]).short}" for run, own in zip(runs, merits, strict=True))
        masks = [("Label", by_model[0]["truth"]), *zip(titles, (one["predicted"] for one in by_model), strict=True)]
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


@cache
def _environment() -> "jinja2.Environment":
    """It keeps the templates that it has compiled."""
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
    environment.globals["Metric"] = Metric
    environment.globals["sides"] = {side: rgb_as_hex(color) for side, color in SIDE_COLORS.items()}
    return environment


def _render(template: str, path: Path, /, *, colors: np.ndarray, **values: Any) -> None:
    page = _environment().get_template(template).render(colors=list(map(rgb_as_hex, colors.tolist())), **values)
    with atomic(path) as temporary:
        temporary.write_text(page, "utf-8", "replace")
