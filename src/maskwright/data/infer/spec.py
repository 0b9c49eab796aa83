"""Inference: from a folder to a dataset spec. `infer_spec` has the steps in order."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from maskwright.data import notes
from maskwright.data.align import Aligned, align, as_anomalies
from maskwright.data.facts import ImageFacts, SampleFacts
from maskwright.data.formats.painting import Painted, PaintFolder
from maskwright.data.infer.class_files import side_files
from maskwright.data.infer.class_names import Drawn, name_drawn_classes, painted_classes
from maskwright.data.infer.classes import decide_classes
from maskwright.data.infer.globs import select_all
from maskwright.data.infer.groups import find_groups
from maskwright.data.infer.instances import find_numbered_objects
from maskwright.data.infer.layout import find_layout
from maskwright.data.infer.mask_forms import offer_folder_classes
from maskwright.data.infer.regions import Regions, classes_of_regions, find_regions
from maskwright.data.infer.splits import own_splits
from maskwright.data.listing import list_data
from maskwright.data.loader import PAINTING, PairReader, any_left, of_one_kind, tell_of_geometry
from maskwright.data.overlaps import (
    align_overlapping,
    as_overlapping,
    follows_model,
    is_scored_class,
    with_found_combinations,
)
from maskwright.data.scan import find_band, locate_bands
from maskwright.data.text import fold, parse_tree, read_text, whole_number
from maskwright.errors import count, some
from maskwright.io.images import PLAIN
from maskwright.schema.catalog import DataOptions
from maskwright.schema.classes import BACKGROUNDS, IGNORE, IGNORE_NAME, Classes, is_background
from maskwright.schema.model_config import ModelConfig
from maskwright.schema.painting import Painting
from maskwright.schema.sample import Label, Sources
from maskwright.schema.spec import (
    Bands,
    Cutout,
    DatasetSpec,
    Defective,
    Empty,
    LabelFile,
    LabelFormat,
    LabelSpec,
    Layers,
    Legend,
    Numbered,
    Pair,
    Planes,
    Segments,
)
from maskwright.schema.volume import AIR, Scan

_MAX_SETS_OF_NAMES = 2
"""The bands' names, and none. With more, the descriptions are dates or file names, and no guide to the bands."""
_NAMES_OF_CT = ("ct", "hu", "computed tomography")
_FORMAT_OF_FORM = {
    type(None): "mask",
    Numbered: "numbered",
    Planes: "planes",
    Cutout: "cutout",
    Legend: "legend",
    Layers: "layers",
    Segments: "segments",
    Empty: "none",
    Defective: "defective",
}


def choose_bands(images: Sequence[ImageFacts], wanted: Sequence[str]) -> Bands:
    """The commonest kind of image, with the bands that `--bands` asks for."""
    dtype = Counter(image.dtype for image in images).most_common(1)[0][0]
    images = [image for image in images if image.dtype == dtype]
    total = _usual_band_count(images)
    images = [image for image in images if image.bands == total]
    names = _usual_band_names(images)
    chosen = []
    for text in wanted:
        position = find_band(text, total, names)
        if position is None:
            choices = f"1 to {total}" + (f", or {', '.join(names)}" if names else "")
            raise notes.stop("bands", f"--bands {text} is not a band of these images. Choose from {choices}.")
        chosen.append(position)
    scaling = _usual_scaling(images, names)
    bands = Bands(count=total, dtype=dtype, names=names, chosen=tuple(chosen or range(total)), scaling=scaling)
    if images[0].scan and total > 1:
        notes.assume(f"Volumes have {count(total, 'band')}; {len(bands.chosen)} used.")
    elif not images[0].scan and (chosen or not bands.is_photo):
        held = f"{count(total, 'band')} of {dtype}"
        notes.assume(f"Images have {held}; {len(bands.chosen)} used, normalised from the data.")
    return bands


def _usual_band_count(images: Sequence[ImageFacts]) -> int:
    counts = Counter(image.bands for image in images)
    if images[0].dtype == "uint8" and counts[1] and counts[3]:
        notes.assume(f"{count(counts[1], 'grey image')} among colour ones are read as colour.")
        counts[3] += counts.pop(1)
    return counts.most_common(1)[0][0]


def _usual_band_names(images: Sequence[ImageFacts]) -> tuple[str, ...]:
    orders = Counter(image.band_names for image in images)
    if len({frozenset(names) for names in orders}) > _MAX_SETS_OF_NAMES:
        notes.assume("Band descriptions differ from file to file, so bands are taken by position.")
        return ()
    names = next((names for names, _ in orders.most_common() if names), ())
    if names and len(orders) > 1:
        notes.assume(f"Bands are put in the order {', '.join(names)}, by their descriptions where files have them.")
    return names


def _usual_scaling(images: Sequence[ImageFacts], names: tuple[str, ...]) -> tuple[tuple[float, float], ...] | None:
    in_order = [image for image in images if not names or image.band_names in ((), names)]
    stated = Counter(tuple(map(tuple, image.scaling.tolist())) for image in in_order if image.scaling is not None)
    if not stated:
        return None
    usual = max(stated, key=stated.__getitem__)
    return () if set(usual) == {PLAIN} else usual


def find_ct_bands(scans: Sequence[Scan], bands: Bands, files: Sequence[Path]) -> frozenset[int]:
    """Positions among the files' bands. nnU-Net's `dataset.json` decides, or else the headers, or else the values.

    A name such as `CTA`, `contrast CT` or `nonCT` does not decide.
    """
    declared = _declared(files)

    def is_ct(band: int) -> bool:
        words = re.findall(r"[^\W\d_]+", fold(declared.get(band, "")))
        name = " ".join(words)
        if name in _NAMES_OF_CT or (name and "ct" not in name):
            return name in _NAMES_OF_CT
        votes = [scan.modality == "CT" if scan.modality and band == 0 else scan.lows[band] <= AIR for scan in scans]
        return bool(np.mean(votes) > 0.5)

    return frozenset(filter(is_ct, bands.chosen))


def _declared(files: Sequence[Path]) -> dict[int | None, str]:
    """The name of each band's modality."""
    for path in files:
        if fold(path.name) == "dataset.json":
            tree = parse_tree(path, read_text(path))
            names = isinstance(tree, Mapping) and (tree.get("channel_names") or tree.get("modality"))
            if isinstance(names, Mapping | list):
                notes.consult(path)
                pairs = names.items() if isinstance(names, Mapping) else enumerate(names)
                return {whole_number(band): str(name) for band, name in pairs}
    return {}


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
    regions: Regions | None = None


def infer_spec(options: DataOptions, model: ModelConfig | None, *, by_value: bool) -> Inferred:
    """The spec of the notes' root, without the pairs that have an error.

    For a `model` it has that model's bands and classes. With `by_value`, the folder's class files are passed over.
    """
    options = options.replace(objects=False) if options.anomaly else options
    expected, is_stated = model.classes if model else None, bool(options.overlapping)
    options = follows_model(options, expected)
    painting = PaintFolder(notes.root())
    labels = _painted(painting, options) if painting.exists() else _find_labels(options, model, by_value=by_value)
    if labels.regions:
        options, labels = _with_regions(options, labels, labels.regions)
    if options.overlapping:
        options = options.replace(objects=False)
    reader = labels.reader
    codes = labels.drawn.codes if labels.drawn else {}

    scanned = any_left(reader.scan(labels.pairs, codes, None))
    alike = any_left(of_one_kind(scanned.values(), options.spacing, model))
    tell_of_geometry(alike)
    bands = model.bands if model else choose_bands([facts.raster for facts in alike], options.bands)
    scanned = _only(scanned, any_left(locate_bands(alike, bands)))

    masks = [facts.mask for facts in scanned.values() if facts.label.is_plain_mask]
    numbered = find_numbered_objects(masks, options, labels.class_files, expected)
    pairs = [_as_numbered(pair, numbered) for pair in scanned] if numbered else list(scanned)
    scanned = any_left(reader.scan(pairs, codes, bands))

    sampled = _partly_annotated(scanned.values(), options)
    if sampled and len(sampled) == len(scanned) and (not model or model.classes.background == IGNORE):
        options, sampled = options.replace(ignore=(*options.ignore, BACKGROUNDS[0])), []
    if options.overlapping:
        classes, unscored = _overlapping_classes(scanned.values(), labels, options, expected, is_stated=is_stated)
    else:
        classes, unscored = _classes(scanned.values(), labels, options, expected)
    if len(classes) == 2 and not (model or numbered or options.anomaly or options.overlapping):
        offer_folder_classes(masks)
    classes = with_found_combinations(classes, (facts.mask for facts in scanned.values()))
    counts = reader.count(scanned.values(), classes, bands, "Leave them out with --ignore.")
    scanned = _only(scanned, any_left(counts))

    by_image = {one.path: one.label for one in reader.sources(labels.pairs).values() if one.label}
    stated = own_splits(by_image, notes.not_left_out(labels.files), options.split_lists, anomaly=options.anomaly)
    scans = [facts.raster.scan for facts in counts if facts.raster.scan]
    images = [pair.image for pair in scanned]
    partial = select_all(notes.root(), images, options.partial_labels, "--partial-labels")
    spec = DatasetSpec(
        root=notes.root(),
        pairs=tuple(scanned),
        bands=bands,
        classes=classes,
        splits={notes.name(facts.image): stated[facts.image] for facts in counts if facts.image in stated},
        related=find_groups(list(counts), [stated.get(facts.image, "") for facts in counts], options.group),
        spacing=options.spacing,
        ct_bands=find_ct_bands(scans, bands, labels.files) if scans and not model else frozenset(),
        partial_labels=frozenset(map(notes.name, {*partial, *sampled} & set(images))),
        overlapping=options.overlapping,
    )
    return Inferred(spec, reader, labels.files, unscored)


def _partly_annotated(scanned: Iterable[SampleFacts], options: DataOptions) -> list[Path]:
    """The slides of which only what is drawn has a label. People often outline a few examples, so this is never guessed."""
    drawn = [one for one in scanned if one.raster.slide and one.label.shapes is not None and not one.label.is_bounded]
    if not drawn or options.unannotated == "background" or any(map(is_background, options.ignore)):
        return []
    if not options.unannotated:
        message = (
            "No Region* says how much of these slides is annotated. If everything is outlined (on the whole slide, or "
            "inside its unclassified rectangles), pass --unannotated background. If only examples are, pass --unannotated "
            "skip, which needs a second class. Or in QuPath, give the class Region* to boxes that are fully annotated."
        )
        raise notes.stop("ambiguous", message, *(one.label.path for one in drawn))
    if options.overlapping:
        message = (
            "With classes that overlap, no shape says which are absent. In QuPath, draw boxes of the class Region*."
        )
        raise notes.stop("classes", message, *(one.label.path for one in drawn))
    if any(map(_draws_background, drawn)):
        message = "With --unannotated skip, shapes called background would be skipped too. Call their class Other."
        raise notes.stop("classes", message, *(one.label.path for one in drawn if _draws_background(one)))
    notes.assume(f"On {count(len(drawn), 'slide')} with no region, only what is drawn has a label.")
    return [one.image for one in drawn]


def _draws_background(facts: SampleFacts) -> bool:
    return any(map(is_background, facts.label.names or ()))


def _find_labels(options: DataOptions, model: ModelConfig | None, *, by_value: bool) -> _Labels:
    files = list_data(notes.root())
    layout = find_layout(files, options, for_model=model is not None)
    class_files = [] if by_value else side_files(files, notes.root())
    are_label_maps = all(label.is_plain_mask or not label.files for label in layout.labels.values())
    regions = find_regions([options.class_file] if options.class_file else class_files) if are_label_maps else None
    drawn = name_drawn_classes(layout.labels.values(), layout.categories, options.class_file, class_files)
    if drawn:
        colors = {drawn.codes[name]: color for name, color in layout.shapes.colors().items() if name in drawn.codes}
        for code, entry in drawn.entries.items():
            drawn.entries[code] = replace(entry, color=colors.get(code)) if entry.color is None else entry
    pairs = [_pair(sources, _label_spec(sources.label)) for sources in layout.sources if sources.label]
    reader = PairReader(options.spacing, layout.shapes, overlapping=bool(options.overlapping))
    return _Labels(pairs, reader, drawn, files, class_files, regions)


def _with_regions(options: DataOptions, labels: _Labels, regions: Regions) -> tuple[DataOptions, _Labels]:
    """They are the classes, unless a flag asks for the masks' own values."""
    if options.overlapping or (options.overlapping is None and not (options.anomaly or options.objects)):
        return follows_model(options.replace(overlapping=True), None), labels
    notes.assume(f"The regions of {notes.name(regions.path)} are not used: each value of the masks is a class.")
    options = options.replace(classes=None, ignore=(*options.ignore, *map(str, regions.ignored)))
    others = [path for path in labels.class_files if path.name != regions.path.name]
    return options, labels._replace(class_files=others, regions=None)


def _painted(folder: PaintFolder, options: DataOptions) -> _Labels:
    """From then on, the notes name files from the folder of the images."""
    if options.images or options.masks or options.classes:
        raise notes.stop(
            "layout", "A painting has its own images and classes. Leave out --images, --masks and --classes."
        )
    if options.overlapping:
        raise notes.stop("layout", "A painting has one class in each pixel, so it is no data for classes that overlap.")
    reader = PairReader(options.spacing)
    painted, painting = reader.painting(folder.folder), Painting.load(folder.painting)
    are_objects = painted.has_objects and _has_instances(painted, painting, options)
    label = LabelSpec(LabelFormat(PAINTING, objects=are_objects), (LabelFile(folder.folder),))
    pairs = [_pair(sources, label) for sources in painted.sources.values()]
    notes.current().root = folder.images(painting)
    return _Labels(pairs, reader, painted_classes(painting), [], [])


def _has_instances(painted: Painted, painting: Painting, options: DataOptions) -> bool:
    if options.objects is not None:
        return options.objects
    if not painted.are_objects:
        notes.assume("What is outlined is read as regions of its classes. If each is an object, pass --objects.")
    elif not painting.background:
        notes.warn(
            "objects",
            "The painting's objects are read as regions of their classes, since no class is the background. "
            "To tell apart those that touch, paint what lies around them with a class named `background`.",
        )
    else:
        notes.assume(
            "The painting's objects are instances. What is painted outside of them has its class, and is not counted. "
            "If they are only regions of their classes, pass --no-objects."
        )
    return painted.are_objects and bool(painting.background)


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
    scanned: Iterable[SampleFacts], labels: _Labels, options: DataOptions, expected: Classes | None
) -> Aligned:
    labelled = [facts for facts in scanned if not facts.is_empty]
    if not labelled:
        classes = as_anomalies(None, expected) if options.anomaly else _classes_without_labels(expected)
        return Aligned(classes, frozenset())
    masks, form = [facts.mask for facts in labelled], labelled[0].label.form
    if options.anomaly:
        table = decide_classes(masks, options, labels.class_files, drawn=labels.drawn, expected=None, form=form)
        return Aligned(as_anomalies(table.classes, expected), frozenset())
    table = decide_classes(masks, options, labels.class_files, drawn=labels.drawn, expected=expected, form=form)
    return align(table, expected, options) if expected else Aligned(table.classes, frozenset())


def _overlapping_classes(
    scanned: Iterable[SampleFacts], labels: _Labels, options: DataOptions, expected: Classes | None, *, is_stated: bool
) -> Aligned:
    """For a model, `--ignore` with one of its classes only says that this is not scored."""
    labelled = [facts for facts in scanned if not facts.is_empty]
    if not labelled:
        return Aligned(_classes_without_labels(expected), frozenset())
    ignore = tuple(text for text in options.ignore if not (expected and is_scored_class(text, expected)))
    if labels.regions:
        classes = classes_of_regions(labels.regions, ignore)
    else:
        masks, label = [facts.mask for facts in labelled], labelled[0].label
        table = decide_classes(
            masks, options.replace(ignore=ignore), labels.class_files, drawn=labels.drawn, form=label.form
        )
        classes = as_overlapping(table.classes, is_label_map=label.is_plain_mask)
        if not label.is_plain_mask and (dropped := [one.name for one in table.dropped if one.name != IGNORE_NAME]):
            notes.assume(
                f"Where {some(filter(None, dropped)) or 'what is ignored'} is on top, no class has a label. "
                "To go on without a class instead, move it to `background` with --classes."
            )
    if expected is None:
        return Aligned(classes, frozenset())
    return align_overlapping(classes, expected, labelled, options.ignore, is_stated=is_stated or bool(labels.regions))


def _classes_without_labels(expected: Classes | None) -> Classes:
    """Images that all hold nothing can still show a model's false alarms."""
    if expected is None:
        raise notes.stop("layout", "No image has a usable label. Add labels, or say where they are with --masks.")
    if expected.empty_label == IGNORE:
        raise notes.stop("layout", "No image has a usable label, and the model has no background class. Add labels.")
    return expected
