"""Inference: from a folder to a dataset spec. `infer_spec` has the steps in order."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from maskwright.datasets.classes.align import Aligned, align
from maskwright.datasets.classes.class_files import side_files
from maskwright.datasets.classes.decision import decide_classes
from maskwright.datasets.classes.drawn import Drawn, name_drawn_classes, painted_classes
from maskwright.datasets.classes.objects import find_numbered_objects
from maskwright.datasets.layout.listing import list_files
from maskwright.datasets.layout.sources import find_layout
from maskwright.datasets.loader import any_left
from maskwright.datasets.modalities import find_ct_bands
from maskwright.datasets.painted.folder import PaintFolder
from maskwright.datasets.pairs import PAINTING, PairReader
from maskwright.datasets.scan.bands import locate_bands
from maskwright.datasets.scan.facts import SampleFacts
from maskwright.datasets.splits.families import find_groups
from maskwright.datasets.splits.given import own_splits
from maskwright.datasets.usual_bands import choose_bands
from maskwright.datasets.volume_set import of_one_kind, tell_of_geometry
from maskwright.schema.card import Card
from maskwright.schema.catalog import DataOptions, Notes
from maskwright.schema.classes import IGNORE, Classes
from maskwright.schema.mask_forms import Cutout, Empty, Layers, Legend, Numbered, Planes, Segments
from maskwright.schema.painting import Painting
from maskwright.schema.sample import Label, Sources
from maskwright.schema.spec import DatasetSpec, LabelFile, LabelFormat, LabelSpec, Pair

_FORMAT_OF_FORM = {
    type(None): "mask",
    Numbered: "numbered",
    Planes: "planes",
    Cutout: "cutout",
    Legend: "legend",
    Layers: "layers",
    Segments: "segments",
    Empty: "none",
}


class Inferred(NamedTuple):
    spec: DatasetSpec
    reader: PairReader
    """It has read the spec's pairs."""
    files: list[Path]
    """All of the folder's."""
    unscored: frozenset[int]
    """The model's classes that this call ignores."""


class _Labels(NamedTuple):
    pairs: list[Pair]
    reader: PairReader
    drawn: Drawn | None
    """The classes, if the labels have them by name."""
    files: list[Path]
    class_files: list[Path]


def infer_spec(options: DataOptions, model: Card | None, notes: Notes, *, by_value: bool) -> Inferred:
    """The spec of the folder `notes.root`, without the pairs that have an error.

    For a `model` it has that model's bands and classes. With `by_value`, the folder's class files are passed over.
    """
    painting = PaintFolder(notes.root)
    labels = (
        _painted(painting, options, notes) if painting.exists() else _find_labels(options, notes, by_value=by_value)
    )
    reader, expected = labels.reader, model.classes if model else None
    codes = labels.drawn.codes if labels.drawn else {}

    scanned = any_left(reader.scan(labels.pairs, codes, None), notes)
    alike = any_left(of_one_kind(scanned.values(), options.spacing, model, notes), notes)
    tell_of_geometry(alike, notes)
    bands = model.bands if model else choose_bands([facts.picture for facts in alike], options.bands, notes)
    scanned = _only(scanned, any_left(locate_bands(alike, bands, notes), notes))

    masks = [facts.mask for facts in scanned.values() if facts.label.is_plain_mask]
    numbered = find_numbered_objects(masks, options, labels.class_files, expected, notes)
    pairs = [_as_numbered(pair, numbered) for pair in scanned] if numbered else list(scanned)
    scanned = any_left(reader.scan(pairs, codes, bands), notes)

    classes, unscored = _classes(scanned.values(), labels, options, expected, notes)
    counts = reader.count(scanned.values(), classes, bands, "Leave them out with --ignore.")
    scanned = _only(scanned, any_left(counts, notes))

    by_image = {one.path: one.label for one in reader.sources(labels.pairs).values() if one.label}
    given = own_splits(
        by_image, [path for path in labels.files if path not in notes.left_out], options.split_lists, notes
    )
    scans = [facts.picture.scan for facts in counts if facts.picture.scan]
    spec = DatasetSpec(
        root=notes.root,
        pairs=tuple(scanned),
        bands=bands,
        classes=classes,
        splits={notes.name(facts.image): given[facts.image] for facts in counts if facts.image in given},
        related=find_groups(list(counts), [given.get(facts.image, "") for facts in counts], options.group, notes),
        spacing=options.spacing,
        ct_bands=find_ct_bands(scans, bands, labels.files, notes) if scans and not model else frozenset(),
    )
    return Inferred(spec, reader, labels.files, unscored)


def _find_labels(options: DataOptions, notes: Notes, *, by_value: bool) -> _Labels:
    files = list_files(notes.root, notes)
    layout = find_layout(files, options, notes)
    class_files = [] if by_value else side_files(files, notes.root)
    drawn = name_drawn_classes(layout.labels.values(), layout.categories, options.class_file, class_files, notes)
    pairs = [_pair(sources, _label_spec(sources.label)) for sources in layout.sources if sources.label]
    return _Labels(pairs, PairReader(notes, options.spacing, layout.shapes), drawn, files, class_files)


def _painted(folder: PaintFolder, options: DataOptions, notes: Notes) -> _Labels:
    """From then on, `notes` names files from the folder of the images."""
    if options.images or options.masks or options.classes or options.objects:
        raise notes.stop(
            "layout",
            "A painting has its own images and classes, and no objects. Leave out --images, --masks, --classes and --objects.",
        )
    reader = PairReader(notes, options.spacing)
    label = LabelSpec(LabelFormat(PAINTING), (LabelFile(folder.folder),))
    pairs = [_pair(sources, label) for sources in reader.painting(folder.folder).values()]
    painting = Painting.load(folder.painting)
    notes.root = folder.images(painting)
    return _Labels(pairs, reader, painted_classes(painting), [], [])


def _pair(sources: Sources, label: LabelSpec) -> Pair:
    band_files = zip(sources.band_names, sources.images, strict=True) if sources.band_names else ()
    return Pair(sources.path, label, tuple(band_files))


def _label_spec(label: Label) -> LabelSpec:
    if label.spec:
        return replace(label.spec, format=replace(label.spec.format, objects=label.are_objects))
    form = label.form
    stated = None if isinstance(form, Layers | Segments | Empty) else form
    settings = LabelFormat(_FORMAT_OF_FORM[type(form)], stated, label.are_objects)
    if isinstance(form, Layers):
        return LabelSpec(settings, tuple(LabelFile(layer.path, layer.name) for layer in form.items))
    return LabelSpec(settings, tuple(map(LabelFile, label.files)))


def _as_numbered(pair: Pair, form: Numbered) -> Pair:
    if pair.label.format.name != "mask":
        return pair
    return replace(pair, label=replace(pair.label, format=LabelFormat("numbered", form, objects=True)))


def _only(scanned: Mapping[Pair, SampleFacts], kept: Collection[SampleFacts]) -> dict[Pair, SampleFacts]:
    return {pair: facts for pair, facts in scanned.items() if facts in kept}


def _classes(
    scanned: Iterable[SampleFacts], labels: _Labels, options: DataOptions, expected: Classes | None, notes: Notes
) -> Aligned:
    labelled = [facts for facts in scanned if not facts.is_empty]
    if not labelled:
        return Aligned(_classes_without_labels(expected, notes), frozenset())
    masks, form = [facts.mask for facts in labelled], labelled[0].label.form
    table = decide_classes(masks, options, labels.class_files, notes, drawn=labels.drawn, expected=expected, form=form)
    return align(table, expected, options, notes) if expected else Aligned(table.classes, frozenset())


def _classes_without_labels(expected: Classes | None, notes: Notes) -> Classes:
    """Images that all hold nothing can still show a model's false alarms."""
    if expected is None:
        raise notes.stop("layout", "No image has a usable label. Add labels, or say where they are with --masks.")
    if expected.background == IGNORE:
        raise notes.stop("layout", "No image has a usable label, and the model has no background class. Add labels.")
    return expected
