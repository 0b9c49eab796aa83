"""The loader: from a dataset spec to a Catalog. It guesses nothing."""

from collections.abc import Collection, Iterable, Mapping, Sequence, Sized
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import cv2
import numpy as np

from maskwright.data import notes
from maskwright.data.audit import audit, warn_of_implausible_labels
from maskwright.data.facts import SampleFacts
from maskwright.data.formats.base import Candidate
from maskwright.data.formats.painting import Painted, PaintFolder, read_painting
from maskwright.data.formats.shapes import FORMATS, ShapeReader, faults_reported
from maskwright.data.overlaps import settle_overlaps, tell_of_combinations, with_found_combinations
from maskwright.data.scan import ClassCounts, count_classes, count_objects, locate_bands, scan_samples, thickness
from maskwright.data.splits.groups import relations
from maskwright.data.splits.holdout import complete_splits, with_good_for_training
from maskwright.data.splits.leakage import fingerprint
from maskwright.errors import FileError, count, some
from maskwright.io.marks import MarkReader
from maskwright.io.masks import segment_names
from maskwright.io.volume import AS_CHANNELS, IN_TIME, TWO_PLACEMENTS
from maskwright.schema.catalog import Catalog, DataOptions
from maskwright.schema.classes import IGNORE, UNNAMED_OBJECT, Classes
from maskwright.schema.model_config import ModelConfig
from maskwright.schema.sample import Label, Sample, Slide, Sources
from maskwright.schema.spec import (
    Bands,
    DatasetSpec,
    Defective,
    Empty,
    LabelSpec,
    Layer,
    Layers,
    MaskForm,
    Pair,
    Segments,
)
from maskwright.schema.volume import Spacing, show_spacing, slice_axis_of, thick_axes_of, usual_spacing, with_first
from maskwright.schema.window import Window

_FAR_FROM_USUAL = 20
"""Thin and thick slices differ by less. Metres and millimetres differ by more."""
WITHOUT_FILES = {"none": Empty(), "defective": Defective()}
MASK_FORMATS = ("mask", "numbered", "planes", "cutout", "legend", "layers", "segments", *WITHOUT_FILES)
PAINTING = "painting"
"""With the formats of shapes, these are all label formats."""
_Sized = TypeVar("_Sized", bound=Sized)
_APPEARANCE_SIDE = 4


def of_one_kind(
    scanned: Collection[SampleFacts], spacing: Spacing | None, model: ModelConfig | None
) -> list[SampleFacts]:
    """Volumes or 2-D images: those that the model takes, or else those that most are. The others are errors."""
    volumes = [facts for facts in scanned if facts.raster.scan]
    flat = [facts for facts in scanned if not facts.raster.scan]
    takes_volumes = model.model.volume is not None if model else len(volumes) > len(flat)
    others = "the model trained on" if model else "the others are"

    if takes_volumes and flat:
        message = f"These images are 2-D images, but {others} volumes. Save all slices in one file."
        notes.error("bands", message, *(facts.image for facts in flat))
    if not takes_volumes and volumes:
        message = f"These images are volumes, but {others} 2-D images. {AS_CHANNELS}"
        notes.error("bands", message, *(facts.image for facts in volumes))
    if not takes_volumes and spacing:
        raise notes.stop("layout", "--spacing with three sides is for volumes, and these images are 2-D.")
    return volumes if takes_volumes else flat


def tell_of_intensities(ct_bands: frozenset[int], bands: Bands) -> None:
    if not ct_bands:
        notes.assume("Each volume is standardised by its own values, as MRI and microscopy need.")
        return
    which = "The volumes are" if len(bands.chosen) == 1 else f"Band {some(band + 1 for band in sorted(ct_bands))} is"
    notes.assume(f"{which} CT, clipped and standardised by the values under the training labels.")


def _tell_of_slides(slides: Mapping[Path, Slide]) -> None:
    sizes = sorted({f"{slide.microns:.3g}" for slide in slides.values() if slide.microns}, key=float)
    if sizes:
        notes.assume(f"The slides' pixels are {' to '.join(dict.fromkeys((sizes[0], sizes[-1])))} microns wide.")
    if sizes and (unmeasured := [path for path, slide in slides.items() if not slide.microns]):
        message = "These slides state no pixel size, so that of the others is assumed."
        notes.warn("spacing", f"{message} If they are not, export them with their pixel size.", *unmeasured)


def tell_of_geometry(scanned: Collection[SampleFacts]) -> None:
    scans = {facts.image: facts.raster.scan for facts in scanned if facts.raster.scan}
    if not scans:
        _tell_of_slides({facts.image: facts.raster.slide for facts in scanned if facts.raster.slide})
        return
    usual, axes = usual_spacing([*scans.values()]), thick_axes_of([*scans.values()])
    shapes = [with_first(scan.shape, slice_axis_of(scan.spacing, axes)) for scan in scans.values()]
    shape = " x ".join(str(int(side)) for side in np.median(shapes, axis=0))
    unmeasured = [path for path, scan in scans.items() if not scan.is_measured]
    size = "" if len(unmeasured) == len(scans) else f" of {show_spacing(usual)} mm"
    notes.assume(f"The images are volumes, usually {shape} voxels{size} (slices, rows, columns).")
    if unmeasured := [path for path in unmeasured if IN_TIME not in scans[path].warnings]:
        taken = "as large as the others'" if size else "cubes"
        message = f"These volumes have no voxel spacing, so their voxels are assumed to be {taken}."
        notes.warn("spacing", f"{message} If they are not, pass --spacing SLICES,ROWS,COLUMNS in mm.", *unmeasured)

    ratios = {path: np.divide(sorted(scan.spacing), sorted(usual)) for path, scan in scans.items() if scan.is_measured}
    far = [path for path, ratio in ratios.items() if np.abs(np.log(ratio)).max() > np.log(_FAR_FROM_USUAL)]
    if far:
        message = (
            f"These volumes' voxels are over {_FAR_FROM_USUAL} times as large or as small as usual. Fix their headers."
        )
        notes.warn("spacing", message, *far)
    unplaced = [path for path, scan in scans.items() if not scan.is_placed]
    if 0 < len(unplaced) < len(scans):
        notes.warn(
            "orientation",
            "These volumes have no orientation in their headers, so their axes are used as stored.",
            *unplaced,
        )

    resampled = sum(scan.label_was_resampled for scan in scans.values())
    if resampled:
        notes.assume(f"Resampled {count(resampled, 'label')} from another grid, by position.")
    tell_of_headers({path: scan.warnings for path, scan in scans.items()})


def tell_of_headers(warnings: Mapping[Path, Collection[str]]) -> None:
    for text in dict.fromkeys(text for texts in warnings.values() for text in texts):
        report = notes.stop_new_runs if text == TWO_PLACEMENTS else notes.warn
        report("geometry", text, *(path for path, texts in warnings.items() if text in texts))


class PairReader:
    """Reads each file once, however often it is asked. Inference asks first, so that loading then costs nothing.

    A pair that cannot be read becomes an error in the notes, and is left out of the answer.
    """

    def __init__(
        self, spacing: Spacing | None, shapes: ShapeReader | None = None, *, overlapping: bool = False
    ) -> None:
        self.overlapping = overlapping
        self.shapes = shapes or ShapeReader()
        self._spacing = spacing
        self._sources: dict[Pair, Sources | None] = {}
        self._broken: set[Path] = set()
        self._marks = MarkReader()
        self._paintings: dict[Path, Painted] = {}
        self._facts: dict[Pair, SampleFacts | None] = {}
        self._scanned_with: dict[Pair, Bands | None] = {}
        self._counts: dict[SampleFacts, ClassCounts] = {}
        self._counted_with: Classes | None = None

    def sources(self, pairs: Iterable[Pair]) -> dict[Pair, Sources]:
        found = {}
        for pair in pairs:
            if pair not in self._sources:
                self._sources[pair] = None
                if self._can_parse(pair.label):
                    with faults_reported(next((file.path for file in pair.label.files), pair.image)):
                        self._sources[pair] = self._open(pair)
            if sources := self._sources[pair]:
                found[pair] = sources
        return found

    def painting(self, folder: Path) -> Painted:
        if folder not in self._paintings:
            self._paintings[folder] = read_painting(PaintFolder(folder))
        return self._paintings[folder]

    def scan(self, pairs: Iterable[Pair], drawn: Mapping[str, int], bands: Bands | None) -> dict[Pair, SampleFacts]:
        """`drawn` is the code of each name that labels have. It must be the same in every call."""
        sources = self.sources(pairs)
        new = [pair for pair in sources if self._needs_scan(pair, bands)]
        if new:
            found = scan_samples([sources[pair] for pair in new], drawn, bands, overlapping=self.overlapping)
            scanned = {facts.image: facts for facts in found}
            self._facts |= {pair: scanned.get(pair.image) for pair in new}
            self._scanned_with |= dict.fromkeys(new, bands)
        return {pair: facts for pair in sources if (facts := self._facts[pair])}

    def count(
        self, scanned: Collection[SampleFacts], classes: Classes, bands: Bands, remedy: str
    ) -> dict[SampleFacts, ClassCounts]:
        """`remedy` is that for a mask with a value of no class."""
        if classes != self._counted_with or not self._counts.keys() >= set(scanned):
            self._counts, self._counted_with = count_classes(list(scanned), classes, bands, remedy), classes
        return {facts: self._counts[facts] for facts in scanned if facts in self._counts}

    def _needs_scan(self, pair: Pair, bands: Bands | None) -> bool:
        if pair not in self._facts:
            return True
        facts = self._facts[pair]
        return facts is not None and bands != self._scanned_with[pair] and not facts.holds_for(bands)

    def _can_parse(self, label: LabelSpec) -> bool:
        """A broken file that labels many images is reported once."""
        for path, _ in label.files if label.format.name in FORMATS else ():
            if path in self._broken:
                return False
            self._broken.add(path)
            with faults_reported(path):
                self.shapes.file(Candidate(path), label.format)
                self._broken.remove(path)
        return self._broken.isdisjoint(path for path, _ in label.files)

    def _open(self, pair: Pair) -> Sources:
        if pair.label.format.name == PAINTING:
            painted = self.painting(pair.label.files[0].path).sources.get(pair.image)
            if painted is None or painted.label is None:
                raise FileError(pair.image, "has no strokes in the painting. Take it out of the spec.")
            return replace(painted, label=replace(painted.label, are_objects=pair.label.format.objects))
        if not pair.band_files:
            return Sources((pair.image,), self._label(pair), spacing=self._spacing)
        names, files = zip(*pair.band_files, strict=True)
        return Sources(files, self._label(pair), names, pair.image, self._spacing)

    def _label(self, pair: Pair) -> Label:
        settings, files = pair.label.format, pair.label.files
        if settings.name in FORMATS:
            return self.shapes.label(pair.label, pair.image)
        if not files:
            return Label(pair.image, form=WITHOUT_FILES.get(settings.name, Empty()))
        path, *others = (file.path for file in files)
        form: MaskForm | None = settings.form
        if settings.name == "layers":
            form = Layers(tuple(Layer(file.path, file.class_name or UNNAMED_OBJECT) for file in files))
        elif settings.name == "segments":
            names = segment_names(path)
            if names is None:
                raise FileError(path, "names no segments. If it contains numbers, its format in the spec is `mask`.")
            form = Segments(names)
        return self._marks.marked(Label(path, others=tuple(others), form=form, are_objects=settings.objects))


def load(
    spec: DatasetSpec,
    reader: PairReader,
    data: Path,
    options: DataOptions,
    model: ModelConfig | None,
    split: str | None,
) -> Catalog:
    """Read and check every pair. What is wrong goes to the notes. `data` is what the user named.

    Some images are held out for validation, unless the data is read for a `model` or has the `split` that is wanted.
    """
    positions = usable_images(spec, reader, model)
    classes, bands = with_found_combinations(spec.classes, (facts.mask for facts in positions)), spec.bands
    counts = any_left(reader.count(positions, classes, bands, _remedy_for_strays(spec)))
    scanned = list(counts)
    pixels = np.sum([one.pixels for one in counts.values()], axis=0)
    if classes.overlap and model is None:
        tell_of_combinations(classes, pixels, scanned)
    elif model is None and not options.anomaly:
        has_objects = options.objects or (spec.places and any(facts.label.are_objects for facts in scanned))
        may_ask = spec.overlapping is None and options.overlapping is None and not has_objects
        settle_overlaps(
            [(facts.label, facts.mask, one.pixels) for facts, one in counts.items()], classes, may_ask=may_ask
        )

    samples = [
        _as_partial(one, classes) if one.name in spec.partial_labels else one for one in _samples(counts, spec, classes)
    ]
    if model is None and split not in ("all", *spec.splits.values()):
        samples = (with_good_for_training if options.anomaly else complete_splits)(samples, classes, bands)
    training = {facts: counts[facts] for facts, one in zip(scanned, samples, strict=True) if one.split == "train"}
    catalog = Catalog(
        root=data,
        options=options,
        spec=spec,
        samples=tuple(samples),
        classes=classes,
        unscored=frozenset(),
        bands=bands,
        moments={notes.name(facts.image): facts.raster.moments[:, positions[facts]] for facts in scanned},
        thumbnails={sample.name: facts.thumbnail for facts, sample in zip(scanned, samples, strict=True)},
        thickness=thickness(training or counts, classes, bands),
        objects=count_objects(scanned, classes),
        own_validation=_has_own_validation(samples, spec.splits),
        labelled_pixels=int(pixels.sum() if classes.overlap else sum(sample.pixels.sum() for sample in samples)),
    )
    if model is None:
        if catalog.has_volumes:
            tell_of_intensities(spec.ct_bands, bands)
        audit(catalog, scanned)
    warn_of_implausible_labels(catalog, for_training=model is None)
    return catalog


def _remedy_for_strays(spec: DatasetSpec) -> str:
    if not spec.places:
        return "Leave them out with --ignore."
    place = spec.places["classes"]
    if spec.classes.drawn and 0 not in spec.classes.table:
        return f"That is what no shape covers. In {place}, add `{{name: background, value: 0}}`, or `ignore: [background]`."
    return f"List them under `classes` or `ignore` in {place}."


def usable_images(spec: DatasetSpec, reader: PairReader, model: ModelConfig | None) -> dict[SampleFacts, list[int]]:
    """The facts of the pairs that can be read and have the spec's bands, each with where those lie in its files."""
    scanned = any_left(reader.scan(spec.pairs, spec.classes.drawn, spec.bands))
    alike = any_left(of_one_kind(scanned.values(), spec.spacing, model))
    return any_left(locate_bands(alike, spec.bands))


def any_left(samples: _Sized) -> _Sized:
    if not samples:
        raise notes.stop("layout", "No pair of image and label is usable.")
    return samples


def _samples(counts: Mapping[SampleFacts, ClassCounts], spec: DatasetSpec, classes: Classes) -> list[Sample]:
    names = [notes.name(facts.image) for facts in counts]
    return [
        Sample(
            name=name,
            sources=facts.sources,
            window=Window(0, 0, facts.raster.height, facts.raster.width),
            split=spec.splits.get(name, ""),
            digest=facts.digest + "-defective" * facts.sources.has_image_level_label,
            pixels=classes.by_class(counts[facts].pixels),
            appearance=_appearance(facts.thumbnail),
            group=relation.group,
            bands=facts.raster.bands,
            smallest_object=facts.mask.smallest_object,
            scan=facts.raster.scan,
            slide=facts.raster.slide,
            membership=relation.membership,
            fingerprint=fingerprint(facts.thumbnail),
            footprint=relation.footprint,
        )
        for facts, name, relation in zip(counts, names, relations(list(counts), names, spec.related), strict=True)
    ]


def _as_partial(sample: Sample, classes: Classes) -> Sample:
    if classes.background == IGNORE:
        raise notes.stop("layout", "--partial-labels needs a background class. Leave those images out.")
    assert sample.sources.label is not None
    sources = replace(sample.sources, label=replace(sample.sources.label, is_partial=True))
    pixels = sample.pixels * (np.arange(len(classes)) != classes.background)
    return replace(sample, sources=sources, digest=f"{sample.digest}-partial", pixels=pixels)


def _appearance(thumbnail: np.ndarray) -> np.ndarray:
    return cv2.resize(
        thumbnail.astype(np.float32), (_APPEARANCE_SIDE, _APPEARANCE_SIDE), interpolation=cv2.INTER_AREA
    ).ravel()


def _has_own_validation(samples: Sequence[Sample], stated: Mapping[str, str]) -> bool:
    """A split `val` that holds all of the data is no validation split."""
    kept_for_validation = any(sample.split == "val" == stated.get(sample.name) for sample in samples)
    return kept_for_validation and len({stated.get(sample.name) for sample in samples}) > 1
