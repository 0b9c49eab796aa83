"""The report of a run, and the page of `check`. Each is one file that loads nothing, with a bound on every part."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from maskwright.errors import FileError, count, some
from maskwright.pages import charts, pictures, wording
from maskwright.pages.examples import load_examples
from maskwright.runs.folder import DataRecord, Run
from maskwright.schema.card import CARD_FILE, Card
from maskwright.schema.catalog import Catalog
from maskwright.schema.plan import Plan
from maskwright.schema.review import Review
from maskwright.schema.scores import ImageScores, Scores, percent
from maskwright.support.files import atomic

_MARK = b'<meta name="generator" content="Maskwright">'
_MOST_CHARACTERS = 600
_SHOWN = 12


def check_replaceable(path: Path) -> None:
    if path.is_file():
        with path.open("rb") as stream:
            if _MARK in stream.read(400):
                return
    if path.exists():
        raise FileError(path, "exists and is no report of Maskwright's. Name another file.")


def _write(template: str, path: Path, /, **values: Any) -> None:
    import jinja2

    def bounded(value: Any) -> Any:
        return value[:_MOST_CHARACTERS] + "\u2026" if type(value) is str and len(value) > _MOST_CHARACTERS else value

    loader = jinja2.PackageLoader("maskwright.pages")
    pages = jinja2.Environment(
        loader=loader,
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=bounded,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters |= {"percent": percent, "count": count, "some": some}
    colors = ["#" + bytes(color).hex() for color in pictures.palette(values["names"])]
    with atomic(path) as temporary:
        temporary.write_text(pages.get_template(template).render(colors=colors, **values), "utf-8", "replace")


def _examples(run: Run, names: list[str]) -> dict[str, list[dict[str, Any]]]:
    stored = load_examples(run.examples)
    images = [image for image in ImageScores.load(run.images).images if image.name in stored] if stored else []
    shown = [
        {
            "name": image.name,
            "miou": image.miou,
            "shape": stored[image.name]["truth"].shape,
            "photo": pictures.address(stored[image.name]["photo"]),
            "layers": {
                "Truth": pictures.address(pictures.colored(stored[image.name]["truth"], names)),
                "Prediction": pictures.address(pictures.colored(stored[image.name]["predicted"], names)),
                "Errors": pictures.address(
                    pictures.errors(stored[image.name]["truth"], stored[image.name]["predicted"])
                ),
            },
        }
        for image in sorted(images, key=lambda image: (image.miou or 0, image.name))
    ]
    half = (len(shown) + 1) // 2
    return {"Worst images": shown[:half], "Best images": shown[half:][::-1]}


def _stored_picture(run: Run, name: str | None) -> str | None:
    path = run.review_pictures / Path(name or "").name
    if not path.is_file():
        return None
    with Image.open(path, formats=["JPEG"]) as image:
        return pictures.address(image.convert("RGB"))


def write_report(run: Run, path: Path, scores: Scores | None = None) -> None:
    """From the run's files alone. A run that has no scores yet gets the parts that need none."""
    plan, record = Plan.load(run.plan), DataRecord.load(run.data)
    scores = scores or (Scores.load(run.scores) if run.scores.is_file() else None)
    review = Review.load(run.review) if run.review.is_file() else Review(suspects=())
    card = run.model / CARD_FILE
    names = Card.load(card).classes.names if card.is_file() else []
    names = [item.name for item in scores.classes] if scores else names
    splits = list(record.splits.values())
    _write(
        "run.html",
        path,
        title=Path(os.path.abspath(run.folder)).name,
        names=names,
        scores=scores,
        verdict=wording.verdict(scores) if scores else [],
        confusion=charts.confusion(scores) if scores else None,
        curves=charts.curves(run.metrics, plan),
        examples=_examples(run, names) if scores else {},
        suspects=[(own, _stored_picture(run, own.picture)) for own in review.suspects[:_SHOWN] if own.box],
        picks=[(own, _stored_picture(run, own.picture)) for own in review.label_next[:_SHOWN]],
        reviewed=len(review.suspects),
        data=record,
        splits={name: splits.count(name) for name in dict.fromkeys(splits)},
        plan=plan,
        command=wording.command(run, record),
    )


def write_check(path: Path, catalog: Catalog, previews: Sequence[tuple[str, Mapping[str, np.ndarray]]]) -> None:
    pixels = np.array([sample.pixels for sample in catalog.samples])
    _write(
        "check.html",
        path,
        title=catalog.root.name,
        names=catalog.classes.names,
        classes=list(
            zip(catalog.classes.items, pixels.sum(0) / max(pixels.sum(), 1), (pixels > 0).sum(0), strict=True)
        ),
        shown=[
            (
                name,
                pictures.address(own["photo"]),
                pictures.address(pictures.colored(own["truth"], catalog.classes.names)),
            )
            for name, own in previews
        ],
        pairs=len(catalog.samples),
        data=catalog,
        splits=catalog.splits,
    )
