"""The images that have strokes, with their labels. What is not painted has no label."""

from collections import defaultdict
from pathlib import Path

from maskwright.datasets.painted.folder import PaintFolder
from maskwright.datasets.painted.shapes import shapes_of
from maskwright.datasets.painted.strokes import read_strokes
from maskwright.errors import count
from maskwright.schema.catalog import Notes
from maskwright.schema.classes import IGNORE_NAME
from maskwright.schema.painting import NO_CLASS, Painting, Stroke
from maskwright.schema.sample import Label, Shape, Sources
from maskwright.support.shell import command_line

_EVERYWHERE = Shape(IGNORE_NAME, "relative", [(0, 0), (1, 0), (1, 1), (0, 1)])


def read_painting(folder: PaintFolder, notes: Notes) -> list[Sources]:
    painting = Painting.load(folder.painting)
    images = folder.images(painting)
    names = {NO_CLASS: IGNORE_NAME} | {one.number: one.name for one in painting.active}
    by_image: dict[str, dict[Path, Stroke]] = defaultdict(dict)
    strokes = read_strokes(folder, images)
    for number, name in strokes.images.items():
        if not strokes.stored[number].undone:
            by_image[name][folder.stroke_file(number)] = strokes.stored[number]
    for path, warning in strokes.warnings:
        notes.warn("painting", warning, path)

    sources = [_sources(name, by_image[name], names, images) for name in sorted(by_image)]
    sources = [one for one in sources if one.label and set(one.label.names or ()) != {IGNORE_NAME}]
    if not sources:
        raise notes.stop("layout", f"Nothing is painted yet. Run: {command_line('paint', images, out=folder.folder)}")
    notes.assume(f"The labels are painted on {count(len(sources), 'image')} in {images}. The rest has no label.")
    return sources


def _sources(image: str, strokes: dict[Path, Stroke], names: dict[int, str], images: Path) -> Sources:
    path, *others = strokes
    first = strokes[path]
    label = Label(
        path,
        (_EVERYWHERE, *(shape for stroke in strokes.values() for shape in shapes_of(stroke, names))),
        first.size,
        tuple(others),
        is_model_made=any(stroke.origin == "model" for stroke in strokes.values()),
    )
    if not first.bands:
        return Sources((images / image,), label)
    return Sources(tuple(images / file for file in first.bands.values()), label, tuple(first.bands), images / image)
