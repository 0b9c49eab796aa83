"""The images that have strokes, with their labels and classes. What is not painted has no label."""

from collections import defaultdict
from pathlib import Path

from maskwright.datasets.classes.class_files import Entry
from maskwright.datasets.classes.drawn import Drawn
from maskwright.datasets.layout.sources import Layout
from maskwright.datasets.painted.folder import PaintFolder
from maskwright.datasets.painted.shapes import shapes_of
from maskwright.datasets.painted.strokes import read_strokes
from maskwright.errors import count
from maskwright.schema.catalog import Notes
from maskwright.schema.classes import IGNORE_NAME, code_of, is_background
from maskwright.schema.painting import NO_CLASS, PaintedClass, Painting, Stroke
from maskwright.schema.sample import Label, Shape, Sources
from maskwright.support.shell import command_line

_VOID = 255
_EVERYWHERE = Shape(IGNORE_NAME, "relative", [(0, 0), (1, 0), (1, 1), (0, 1)])


def read_painting(folder: PaintFolder, notes: Notes) -> tuple[Layout, Drawn]:
    """From then on, `notes` names files from the folder of the images."""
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
    notes.root = images
    notes.assume(f"The labels are painted on {count(len(sources), 'image')} in {images}. The rest has no label.")
    return Layout(sources, []), _classes(painting)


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


def _classes(painting: Painting) -> Drawn:
    """One that is called the background is 0, and one that was loaded keeps its value. The others count on from those."""
    numbered: dict[int, PaintedClass] = {}
    for one in sorted(painting.active, key=lambda one: (not is_background(one.name), one.value is None)):
        value = 0 if is_background(one.name) and one.value is None else one.value
        numbered[max(numbered, default=0) + 1 if value is None or value in numbered else value] = one
    entries = {code: Entry(one.name, color=code_of(one.color)) for code, one in sorted(numbered.items())}
    void = max(numbered) + 1 if _VOID in numbered else _VOID
    codes = {one.name: code for code, one in numbered.items()}
    return Drawn(codes | {IGNORE_NAME: void}, entries | {void: Entry(IGNORE_NAME, ignore=True)})
