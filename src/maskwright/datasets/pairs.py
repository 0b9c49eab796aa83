"""Reading the pairs of a spec: their labels, their facts and their pixels by class."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from maskwright.datasets.classes.counting import ClassCounts, count_classes
from maskwright.datasets.painted.folder import PaintFolder
from maskwright.datasets.painted.layout import read_painting
from maskwright.datasets.scan.facts import SampleFacts
from maskwright.datasets.scan.samples import scan_samples
from maskwright.datasets.shapes.base import Candidate
from maskwright.datasets.shapes.formats import FORMATS, ShapeReader, faults_reported
from maskwright.errors import FileError
from maskwright.rasters.volume_labels import segment_names
from maskwright.schema.bands import Bands
from maskwright.schema.catalog import Notes
from maskwright.schema.classes import UNNAMED_OBJECT, Classes
from maskwright.schema.mask_forms import Empty, Layer, Layers, MaskForm, Segments
from maskwright.schema.sample import Label, Sources
from maskwright.schema.spec import LabelSpec, Pair
from maskwright.schema.volume import Spacing

MASK_FORMATS = ("mask", "numbered", "planes", "cutout", "legend", "layers", "segments", "none")
PAINTING = "painting"
"""With the formats of shapes, these are all label formats."""


class PairReader:
    """Reads each file once, however often it is asked. Inference asks first, so that loading then costs nothing.

    A pair that cannot be read becomes an error in `notes`, and is left out of the answer.
    """

    def __init__(self, notes: Notes, spacing: Spacing | None, shapes: ShapeReader | None = None) -> None:
        self.notes, self.shapes = notes, shapes or ShapeReader(notes)
        self._spacing = spacing
        self._sources: dict[Pair, Sources | None] = {}
        self._broken: set[Path] = set()
        self._paintings: dict[Path, dict[Path, Sources]] = {}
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
                    with faults_reported(next((file.path for file in pair.label.files), pair.image), self.notes):
                        self._sources[pair] = self._open(pair)
            if sources := self._sources[pair]:
                found[pair] = sources
        return found

    def painting(self, folder: Path) -> dict[Path, Sources]:
        """By image."""
        if folder not in self._paintings:
            self._paintings[folder] = {one.path: one for one in read_painting(PaintFolder(folder), self.notes)}
        return self._paintings[folder]

    def scan(self, pairs: Iterable[Pair], drawn: Mapping[str, int], bands: Bands | None) -> dict[Pair, SampleFacts]:
        """`drawn` is the code of each name that labels have. It must be the same in every call."""
        sources = self.sources(pairs)
        new = [pair for pair in sources if self._needs_scan(pair, bands)]
        if new:
            scanned = {
                facts.image: facts for facts in scan_samples([sources[p] for p in new], drawn, bands, self.notes)
            }
            self._facts |= {pair: scanned.get(pair.image) for pair in new}
            self._scanned_with |= dict.fromkeys(new, bands)
        return {pair: facts for pair in sources if (facts := self._facts[pair])}

    def count(
        self, scanned: Collection[SampleFacts], classes: Classes, bands: Bands, remedy: str
    ) -> dict[SampleFacts, ClassCounts]:
        """`remedy` is that for a mask with a value of no class."""
        if classes != self._counted_with or not self._counts.keys() >= set(scanned):
            self._counts, self._counted_with = count_classes(list(scanned), classes, bands, remedy, self.notes), classes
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
            with faults_reported(path, self.notes):
                self.shapes.file(Candidate(path), label.format)
                self._broken.remove(path)
        return self._broken.isdisjoint(path for path, _ in label.files)

    def _open(self, pair: Pair) -> Sources:
        if pair.label.format.name == PAINTING:
            painted = self.painting(pair.label.files[0].path).get(pair.image)
            if painted is None:
                raise FileError(pair.image, "has no strokes in the painting. Take it out of the spec.")
            return painted
        if not pair.band_files:
            return Sources((pair.image,), self._label(pair), spacing=self._spacing)
        names, files = zip(*pair.band_files, strict=True)
        return Sources(files, self._label(pair), names, pair.image, self._spacing)

    def _label(self, pair: Pair) -> Label:
        settings, files = pair.label.format, pair.label.files
        if settings.name in FORMATS:
            return self.shapes.label(pair.label, pair.image)
        if not files:
            return Label(pair.image, form=Empty())
        path, *others = (file.path for file in files)
        form: MaskForm | None = settings.form
        if settings.name == "layers":
            form = Layers(tuple(Layer(file.path, file.class_name or UNNAMED_OBJECT) for file in files))
        elif settings.name == "segments":
            names = segment_names(path)
            if names is None:
                raise FileError(path, "names no segments. If it holds numbers, its format in the spec is `mask`.")
            form = Segments(names)
        return Label(path, others=tuple(others), form=form, are_objects=settings.objects)
