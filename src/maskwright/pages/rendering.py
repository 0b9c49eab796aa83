"""The report of a run, and the page of `check`. Each is one file that loads nothing, with a bound on every part."""

import math
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from markupsafe import Markup, escape
from PIL import Image

from maskwright.errors import FileError, count, some
from maskwright.pages import charts, wording
from maskwright.pages.examples import Examples, load_examples
from maskwright.pages.pictures import FATE_COLORS, SIDE_COLORS, data_url, error_map, fate_map, numbered, split_map
from maskwright.rasters.display.colors import OPAQUE, class_colors, colored, palette
from maskwright.runs.folder import Run, is_saved
from maskwright.runs.record import DataRecord
from maskwright.schema.card import Card
from maskwright.schema.catalog import Catalog
from maskwright.schema.classes import rgb_as_hex
from maskwright.schema.plan import Plan
from maskwright.schema.rate import Rate
from maskwright.schema.review import Review
from maskwright.schema.scores import ImageCounts, ImageScores, Scores, percent
from maskwright.support.files import atomic

Layers = Mapping[str, np.ndarray]

_MARK = b'<meta name="generator" content="Maskwright">'
_MARK_WITHIN_BYTES = 400
_MOST_CHARACTERS = 600
"""Of any one text on a page."""
_IN_BACKTICKS = re.compile(r"`([^`]+)`")
_MOST_REVIEWED = 12
"""Of the labels to check, and of the images to label next."""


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
    names, colors = _classes(run, scores)
    suspects = [suspect for suspect in review.suspects[:_MOST_REVIEWED] if suspect.box]
    picks = review.label_next[:_MOST_REVIEWED]
    _render(
        "run.html",
        path,
        title=Path(os.path.abspath(run.folder)).name,
        names=names,
        colors=colors,
        scenes=_scenes(load_examples(run.scenes), colors),
        scores=scores,
        rate=Rate.load(run.rate) if run.rate.is_file() else None,
        verdict=wording.verdict(scores) if scores else [],
        confusion=charts.confusion(scores) if scores else None,
        foreground_iou=wording.foreground_iou(scores) if scores else None,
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
        command=wording.command(run, record),
    )


def _classes(run: Run, scores: Scores | None) -> tuple[list[str], np.ndarray]:
    """Their names and their palette. Only the model knows the colours that the data gave them."""
    if is_saved(run.model):
        card = Card.in_folder(run.model)
        return card.classes.names, palette(card.classes, of_volumes=card.model.volume is not None)
    names = [item.name for item in scores.classes] if scores else []
    return names, np.pad(class_colors(len(names)), [(0, 0), (0, 1)], constant_values=OPAQUE)


def _scenes(scenes: Examples, colors: np.ndarray) -> dict[str, list[str]]:
    """Each one's photo, labels and split."""
    return {
        name: [data_url(one) for one in (layers["photo"], colored(layers["truth"], colors), split_map(layers["sides"]))]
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
    truth, predicted = layers["truth"], layers["predicted"]
    pictures = colored(truth, colors), colored(predicted, colors), error_map(truth, predicted)
    if "fates" in layers:
        true, found = layers["true_objects"], layers["predicted_objects"]
        pictures = numbered(true), numbered(found), fate_map(layers["fates"], found)
    return {
        "name": image.name,
        "miou": image.miou,
        "objects": image.objects,
        "shape": truth.shape,
        "photo": data_url(layers["photo"]),
        "layers": dict(zip(("Truth", "Prediction", "Errors"), map(data_url, pictures), strict=True)),
    }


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
    class_shares = pixels.sum(0) / max(pixels.sum(), 1)
    images_with_class = (pixels > 0).sum(0)
    shown = [(name, data_url(layers["photo"]), data_url(colored(layers["truth"], colors))) for name, layers in previews]
    _render(
        "check.html",
        path,
        title=catalog.root.name,
        names=catalog.classes.names,
        colors=colors,
        scenes=_scenes(scenes, colors),
        classes=list(zip(catalog.classes.items, class_shares, images_with_class, strict=True)),
        shown=shown,
        pairs=len(catalog.samples),
        data=catalog,
        splits=catalog.splits,
    )


def _shortened(value: Any) -> Any:
    """Only plain text: what a template has marked as safe, such as a picture, is a subclass of str."""
    if type(value) is str and len(value) > _MOST_CHARACTERS:
        return value[:_MOST_CHARACTERS] + "\u2026"
    return value


def _prose(text: str) -> Markup:
    """A sentence that was written for a terminal, where backticks mark a command."""
    return Markup(_IN_BACKTICKS.sub(r"<code>\1</code>", str(escape(_shortened(text)))))


def _render(template: str, path: Path, /, *, colors: np.ndarray, **values: Any) -> None:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("maskwright.pages"),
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
