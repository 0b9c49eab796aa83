"""The scan: reading each pair once, checking that its label and bands fit, and counting its pixels by class."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from maskwright.data import notes
from maskwright.data.facts import ImageStatistics, MaskFacts, SampleFacts, VolumeStatistics, as_line, from_line
from maskwright.data.formats.features import fit_to_image, has_map_features
from maskwright.data.listing import spread_over
from maskwright.data.survey import of_whole_slide, survey_of
from maskwright.data.text import fold, whole_number
from maskwright.errors import FileError, count, some
from maskwright.io.codes import lookup
from maskwright.io.combinations import label_indices
from maskwright.io.gdal import mask_side_file
from maskwright.io.geo import MAX_SHIFT, crs_remark, shift_on_map
from maskwright.io.images import (
    Resampled,
    band_count,
    band_positions,
    check_scaling,
    from_side_files,
    open_image,
    value_type,
)
from maskwright.io.opening import PILLOW_SUFFIXES, beside_side_files, content_digest, has_side_file, open_raster
from maskwright.io.pyramid import Pyramid
from maskwright.io.raster import Raster
from maskwright.io.sample_reader import SampleReader
from maskwright.io.volume import VolumeRaster
from maskwright.schema.classes import IGNORE, IGNORE_NAME, MISSING, UNKNOWN, Classes, value_of
from maskwright.schema.sample import Digest, Label, Sources
from maskwright.schema.spec import Bands, Layers
from maskwright.schema.window import blocks
from maskwright.support.cache import LineCache, cache_key
from maskwright.support.codecs import histogram, runs
from maskwright.support.forks import in_forks
from maskwright.support.threads import in_threads

_SOUND_PAIRS_FOR_EACH_BLANK = 40
"""With so many valid pairs for each bad one, a blank mask of the wrong size is only a warning."""
_MAX_STRAY_FRACTION = 0.2
"""If no more of the masks are downscaled, those are errors. If more are, they are upsampled."""
_MAX_OVERHANG = 0.1
_LABELS_MEASURED = 8


class Misfit(FileError):
    """A label does not lie on its image."""

    blank = False
    """Whether it is a mask with nothing in it."""


def check_size(image: Raster, label: Path, height: int, width: int) -> None:
    if (height, width) == (image.height, image.width):
        return
    remedy = "Export the labels again at the image's size."
    if (width, height) == (image.height, image.width):
        remedy = (
            f"The sides are swapped, which points to EXIF rotation (the image's orientation is {image.orientation}). "
            "Save both upright."
        )
    sizes = f"is {height}x{width} (height x width), but its image is {image.height}x{image.width}"
    raise Misfit(label, f"{sizes}. {remedy}")


def check_mask_fits(image: Raster, mask: Raster) -> None:
    try:
        check_size(image, mask.path, mask.height, mask.width)
    except Misfit as misfit:
        misfit.blank = not any(mask.read(window).any() for window in blocks(mask.height, mask.width))
        raise
    check_same_place(image, mask, "image")


def check_same_place(reference: Raster, mask: Raster, role: str) -> None:
    """`role` says what `reference` is to the mask, such as its image. A file without a place fits anywhere."""
    shift = shift_on_map(reference, mask)
    if shift > MAX_SHIFT:
        where = f"lies {shift:,.0f} pixels from its {role} on the map{crs_remark(reference, mask)}"
        raise Misfit(mask.path, f"{where}. Check that they belong together, and warp it to the {role}'s grid.")


def place_features(image: Raster, label: Label) -> Label:
    """The label's map features that lie on this image, in the image's own coordinates."""
    try:
        placed = fit_to_image(label, image)
    except FileError:
        raise
    except Exception as error:  # PROJ's errors have no public type.
        raise Misfit(label.path, f"cannot be moved to its image's CRS ({error}). Check both CRSs.") from None
    if isinstance(image, Pyramid):
        drawn = [shape.data.bounds[2:] for shape in label.shapes or () if shape.name != IGNORE_NAME]
        right, bottom = np.max([(0, 0), *drawn], axis=0)
        if max(right / image.width, bottom / image.height) > 1 + _MAX_OVERHANG:
            sizes = (
                f"reaches to {bottom:.0f}x{right:.0f} (height x width), but its slide is {image.height}x{image.width}"
            )
            raise Misfit(label.path, f"{sizes}. Export the annotations of this very slide, in pixels of level 0.")
    if not placed.shapes:
        raise Misfit(label.path, "has no feature on its image. Check the CRS of both.")
    return placed


@dataclass(frozen=True)
class _Task:
    sources: Sources
    drawn: Mapping[str, int]
    bands: Bands | None
    overlapping: bool

    @property
    def label(self) -> Label:
        assert self.sources.label is not None
        return self.sources.label


class _Scanned(NamedTuple):
    """A pair's facts as they pass between processes."""

    line: str
    key: str | None = None
    """Under which they may be cached."""
    placed: Label | None = None
    """Of map features, those that lie on the image."""


def _rasters(sources: Sources) -> tuple[Path, ...]:
    return sources.files if sources.label and sources.label.shapes is None else sources.images


def scan_samples(
    pairs: Sequence[Sources], drawn: Mapping[str, int], bands: Bands | None, *, overlapping: bool = False
) -> list[SampleFacts]:
    """The facts of the pairs that can be read.

    `drawn` is the code of each name that labels have. Until the `bands` are chosen, a gap in any band is no data.
    """
    lines = LineCache("scans", str(notes.root()))
    with_company = beside_side_files(path for sources in pairs for path in sources.files)

    def scan(sources: Sources) -> _Scanned:
        may_have_side_files = bool(with_company) and not with_company.isdisjoint(sources.files)
        return _scan_or_load(_Task(sources, drawn, bands, overlapping), lines, may_have_side_files=may_have_side_files)

    # GDAL and ITK can keep threads, which a fork would wait for.
    are_plain = all(
        os.fspath(path).lower().endswith(PILLOW_SUFFIXES) for sources in pairs for path in _rasters(sources)
    )
    results: list[SampleFacts | FileError] = []
    try:
        for sources, found in zip(pairs, (in_forks if are_plain else in_threads)("Reading", scan, pairs), strict=True):
            if isinstance(found, FileError):
                results.append(found)
                continue
            results.append(from_line(found.line, replace(sources, label=found.placed) if found.placed else sources))
            if found.key:
                lines.put(found.key, found.line)
    finally:  # What was read before a Ctrl-C is kept.
        lines.save()
    enlarged = [one.mask.path for one in results if isinstance(one, SampleFacts) and one.mask.is_enlarged]
    if len(enlarged) <= _MAX_STRAY_FRACTION * len(pairs):
        results = list(map(_unless_enlarged, results))
    else:
        how = "smaller than the image, with the same aspect ratio, and enlarged by nearest neighbour."
        notes.assume(f"{count(len(enlarged), 'mask')}, such as {notes.name(enlarged[0])}: {how}")
    sound = [result for result in results if isinstance(result, SampleFacts)]
    faults_are_rare = len(sound) >= _SOUND_PAIRS_FOR_EACH_BLANK * (len(pairs) - len(sound))
    for sources, result in zip(pairs, results, strict=True):
        if isinstance(result, Misfit):
            _report_misfit(result, sources, faults_are_rare=faults_are_rare)
        elif isinstance(result, FileError):
            _report_unreadable(result, sources)
    return sound


def _unless_enlarged(result: SampleFacts | FileError) -> SampleFacts | FileError:
    """A few small masks among full-size ones may be those of crops."""
    if isinstance(result, FileError) or not result.mask.is_enlarged:
        return result
    misfit = Misfit(result.mask.path, "is smaller than its image, unlike the others. Export it at the image's size.")
    misfit.blank = not result.mask.visible_codes.any()
    return misfit


def scan_masks(
    labels: Sequence[Label], drawn: Mapping[str, int], *, overlapping: bool = False
) -> dict[Label, MaskFacts]:
    """The facts of the masks that can be read, for masks that come without their images."""
    sound = {}
    results = in_threads("Reading", lambda one: _scan_mask(one, drawn, overlapping=overlapping), labels)
    for label, result in zip(labels, results, strict=True):
        if isinstance(result, FileError):
            notes.unreadable(result)
        else:
            sound[label] = result
    return sound


def _report_misfit(misfit: Misfit, sources: Sources, *, faults_are_rare: bool) -> None:
    """Some tools export an image that nobody labelled as a blank of another size. Leaving that out loses nothing."""
    files = Path(str(misfit.path)), sources.path
    if misfit.blank and faults_are_rare:
        notes.warn("size", f"This label {misfit.cause} It is blank, so the pair is left out.", *files)
    else:
        notes.error("size", f"This label {misfit.cause}", *files)


def _report_unreadable(error: FileError, sources: Sources) -> None:
    """An image that cannot be opened must not hide that its mask cannot be either."""
    notes.unreadable(error)
    if error.path in sources.images and sources.label and sources.label.is_plain_mask:
        try:
            open_raster(sources.label.path).close()
        except FileError as second:
            notes.unreadable(second)


def _scan_mask(label: Label, drawn: Mapping[str, int], *, overlapping: bool) -> MaskFacts:
    with SampleReader.as_stored(Sources((), label), drawn, overlapping=overlapping) as reader:
        survey = survey_of(reader)
        reader = survey.reader
        facts = _uncounted(reader, label)
        for window in survey.windows:
            facts.add(reader.label.codes(window))
        _add_overlaps(facts, reader, Counter())
        survey.complete(facts)
    return facts


def _add_overlaps(facts: MaskFacts, reader: SampleReader, covered: Counter[tuple[int, int]]) -> None:
    """Once all is read. `covered` is that of shapes."""
    label = reader.label
    facts.overlaps = [(*pair, pixels) for pair, pixels in (label.overlay.covered if label.overlay else covered).items()]
    facts.combinations = label.combinations.codes if label.combinations else ()


def _covered(top: np.ndarray, lowest: np.ndarray) -> dict[tuple[int, int], int]:
    places = np.flatnonzero(top.ravel() != lowest.ravel())
    pairs, pixels = histogram(top.ravel()[places].astype(np.int64) << 32 | lowest.ravel()[places])
    return {divmod(pair, 1 << 32): number for pair, number in zip(pairs.tolist(), pixels.tolist(), strict=True)}


def _scan_or_load(task: _Task, lines: LineCache, *, may_have_side_files: bool) -> _Scanned:
    sources, label = task.sources, task.label
    image_digest = label_digest = ""
    side_masks = (
        [path for path in map(mask_side_file, label.files) if os.path.isfile(path)] if may_have_side_files else []
    )
    with suppress(OSError, FileError):  # The scan names the file and the cause.
        image_digest = content_digest(*sources.images)
        if label.shapes is None:
            label_digest = content_digest(*label.files, *side_masks, whole=True) + _meaning(label, task.drawn)
    # Shapes depend on the class list, and GDAL reads side files, so the files' content does not settle their facts.
    if label.shapes is not None or (may_have_side_files and any(map(has_side_file, sources.files))):
        facts = _scan(task, image_digest, label_digest)
        return _Scanned(as_line(facts), placed=None if facts.label is label else facts.label)
    settings = image_digest, label_digest, sources.band_names, sources.spacing, label.are_objects, task.overlapping
    key = cache_key(settings)
    line = lines.get(key)
    if task.bands and not (line and from_line(line, sources).holds_for(task.bands)):
        key = cache_key(settings, task.bands.model_dump_json())
        line = lines.get(key)
    return _Scanned(line or as_line(_scan(task, image_digest, label_digest)), key)


def _meaning(label: Label, drawn: Mapping[str, int]) -> str:
    """All that turns the files of a label into its codes, as text for a hash. It names no path."""
    if label.form is None:
        return ""
    codes = [drawn[name] for name in label.names or ()]
    if isinstance(label.form, Layers):
        return json.dumps(codes)
    # Runs store the hash. Defaults are left out, so that a field added later does not change it.
    settings = {field.name: getattr(label.form, field.name) for field in fields(label.form)}
    defaults = {field.name: field.default for field in fields(label.form)}
    stated = {name: value for name, value in settings.items() if value != defaults[name]}
    return json.dumps([type(label.form).__name__, stated, codes], sort_keys=True, default=int)


def _scan(task: _Task, image_digest: str, label_digest: str) -> SampleFacts:
    sources, label = task.sources, task.label
    if has_map_features(label):
        with open_image(sources.images) as image:
            sources = replace(sources, label=place_features(image, label))
    with SampleReader.as_stored(sources, task.drawn, overlapping=task.overlapping) as reader:
        _check_fit(reader, label)
        full, survey = reader.image, survey_of(reader)
        reader = survey.reader
        mask = _uncounted(reader, label)
        positions = _positions(reader.image, task.bands)
        statistics = ImageStatistics(reader.image, survey.windows)
        volume = VolumeStatistics(reader.image) if isinstance(reader.image, VolumeRaster) else None
        label_hash = hashlib.sha256(f"{label_digest} {from_side_files(reader.image)}".encode())
        code_of_object: dict[int, int] = {}
        object_sizes: Counter[int] = Counter()
        covered: Counter[tuple[int, int]] = Counter()
        for window in survey.windows:
            stored = reader.stored(window, positions)
            statistics.add(window, stored.pixels, stored.missing)
            mask.add(stored.codes)
            if reader.label.lowest:
                covered.update(_covered(stored.codes, reader.label.lowest(window)))
            if volume:
                volume.add(window, stored)
            if label.are_objects:
                numbers = reader.stored_objects(window)
                for number, code, pixels in _object_runs(numbers, stored.codes):
                    code_of_object[number] = code
                    object_sizes[number] += pixels
            if label.shapes is not None:  # One file can label many images, so shapes are hashed as they are drawn.
                label_hash.update(np.ascontiguousarray(stored.whole_label).data)
                if label.are_objects:
                    label_hash.update(np.ascontiguousarray(numbers).data)
        _add_overlaps(mask, reader, covered)
        if mask.combinations and label.shapes is not None:
            label_hash.update(json.dumps(mask.combinations).encode())
        if isinstance(reader.image, VolumeRaster) and np.argmax(reader.image.spacing):
            counted = _counted_across_thick_axis(reader, reader.image, task)
            mask = replace(counted, overlaps=mask.overlaps, combinations=mask.combinations)
        mask.object_codes = np.array(list(code_of_object.values()), np.int64)
        mask.smallest_object = min(object_sizes.values(), default=0)
        mask.is_enlarged = isinstance(reader.label.file, Resampled)
        raster = replace(statistics.facts(), scan=volume.scan(reader) if volume else None)
        survey.complete(mask)
        if isinstance(full, Pyramid):
            raster = of_whole_slide(raster, full)
        if survey.area and label.shapes is not None:  # Not all of them were drawn.
            label_hash.update(
                f"{content_digest(*label.files)} {[task.drawn[name] for name in label.names or ()]}".encode()
            )
    return SampleFacts(sources, raster, mask, str(Digest(image_digest, label_hash.hexdigest()[:16])))


def _positions(image: Raster, bands: Bands | None) -> list[int] | None:
    try:
        return band_positions(band_count(image), image.band_names, value_type(image), bands) if bands else None
    except ValueError:  # `locate_bands` names the file and the cause.
        return None


def _counted_across_thick_axis(reader: SampleReader, image: VolumeRaster, task: _Task) -> MaskFacts:
    """The edges of regions tell how wide they are, which only the plane of the finer axes shows."""
    facts = _uncounted(reader, task.label)
    codes = reader.stored(image.whole, _positions(image, task.bands)).codes.reshape(image.grid.shape)
    for plane in np.moveaxis(codes, int(np.argmax(image.spacing)), 0):
        facts.add(np.ascontiguousarray(plane))
    return facts


def _object_runs(numbers: np.ndarray, codes: np.ndarray) -> list[list[int]]:
    """The number, the code and the length of each run of an object's pixels that have data."""
    starts, lengths = runs(numbers.ravel(), codes.ravel())
    found = np.column_stack([numbers.ravel()[starts], codes.ravel()[starts], lengths]).astype(np.int64)
    return found[(found[:, 0] > 0) & (found[:, 1] != MISSING)].tolist()


def _check_fit(reader: SampleReader, label: Label) -> None:
    """Raises unless the label lies on its image."""
    if label.size:
        check_size(reader.image, label.path, *label.size)
    if reader.label.file:
        check_mask_fits(reader.image, reader.label.file)
    elif isinstance(label.form, Layers) and reader.image.geo:  # Their sizes are checked as they are read.
        for path in label.files:
            with open_raster(path) as layer:
                check_mask_fits(reader.image, layer)


def _uncounted(reader: SampleReader, label: Label) -> MaskFacts:
    file, combinations = reader.label.file, reader.label.combinations
    if combinations:
        return MaskFacts(label.path, combinations=combinations.codes)
    return MaskFacts.of(file) if file and reader.label.is_as_stored else MaskFacts(label.path)


def find_band(text: str, total: int, names: Sequence[str]) -> int | None:
    """The position, from 0, of a band that is numbered from 1 or named: `4` and `NIR` can both be 3."""
    number = whole_number(text)
    if number is not None and 1 <= number <= total:
        return number - 1
    return {fold(name): position for position, name in enumerate(names)}.get(fold(text))


def locate_bands(samples: Sequence[SampleFacts], bands: Bands) -> dict[SampleFacts, list[int]]:
    """Where the chosen bands are in each image. One that lacks them, or scales them otherwise, is left out as an error."""
    positions = {}
    for sample in samples:
        image = sample.raster
        try:
            found = band_positions(image.bands, image.band_names, image.dtype, bands)
            check_scaling(image.scaling, found, bands)
            positions[sample] = found
        except ValueError as error:
            notes.error("bands", f"This image {error}", sample.image)
    return positions


class ClassCounts(NamedTuple):
    """int64, by label index."""

    pixels: np.ndarray
    interior: np.ndarray
    """The pixels that are not on an edge."""


def count_classes(
    samples: Sequence[SampleFacts], classes: Classes, bands: Bands, remedy: str
) -> dict[SampleFacts, ClassCounts]:
    """A mask with a value of no class is an error with this `remedy`, and is left out."""
    if classes.snap:
        results = list(in_threads("Counting", lambda sample: _count_snapped(sample, classes, bands), samples))
    else:
        index_of = cache(lambda code: int(lookup(classes, np.array([code]))[0]))
        results = [_count_stored(sample, classes, index_of, remedy) for sample in samples]
    counted = {}
    for sample, result in zip(samples, results, strict=True):
        if isinstance(result, FileError):
            notes.error("values", f"This mask {result.cause}", sample.mask.path)
        else:
            counted[sample] = result
    return counted


def _count_stored(
    sample: SampleFacts, classes: Classes, index_of: Callable[[int], int], remedy: str
) -> ClassCounts | FileError:
    mask = sample.mask
    if sample.is_empty:
        index = IGNORE if sample.sources.has_image_level_label else classes.empty_label
        return _by_class(mask, np.where(mask.codes == MISSING, IGNORE, index).tolist(), classes)
    if mask.combinations:
        by_number = label_indices(classes, mask.combinations)
        if UNKNOWN in by_number:
            planes = sorted(set().union(*mask.combinations) - classes.table.keys())
            return FileError(mask.path, f"contains planes of no known class: {some(planes)}. {remedy}")
        return _by_class(mask, [by_number[code] if code >= 0 else IGNORE for code in mask.codes.tolist()], classes)
    try:
        codes = sample.codes_as(classes.reading).tolist()
    except ValueError as error:
        return FileError(mask.path, str(error))
    indices = list(map(index_of, codes))
    strays = [value_of(code, classes.reading) for code, index in zip(codes, indices, strict=True) if index == UNKNOWN]
    if strays:
        held = f"{count(len(strays), 'value')} of no known class: {some(strays)}"
        return FileError(mask.path, f"contains {held}. {remedy}")
    return _by_class(mask, indices, classes)


def _count_snapped(sample: SampleFacts, classes: Classes, bands: Bands) -> ClassCounts:
    """Snapping changes which pixels lie on an edge, so a noisy mask is read again."""
    snapped = MaskFacts(sample.mask.path)
    with SampleReader(sample.sources, classes, bands) as reader:
        survey = survey_of(reader)
        for window in survey.windows:
            snapped.add(survey.reader.labels(window))
        survey.complete(snapped, survey.reader.labels)
    return _by_class(snapped, snapped.codes.tolist(), classes)


def _by_class(mask: MaskFacts, indices: list[int], classes: Classes) -> ClassCounts:
    counted = ClassCounts(*np.zeros((2, classes.label_count), np.int64))
    for index, pixels, interior in zip(indices, mask.counts.tolist(), mask.interior.tolist(), strict=True):
        if index >= 0:
            counted.pixels[index] += pixels
            counted.interior[index] += interior
    return counted


def count_objects(samples: Sequence[SampleFacts], classes: Classes) -> int | None:
    """None unless the labels are separate objects."""
    if not any(sample.label.are_objects for sample in samples):
        return None
    indices = lookup(classes, np.concatenate([sample.mask.object_codes for sample in samples]))
    return int(np.count_nonzero((indices >= 0) & (indices != classes.background)))


def thickness(counts: Mapping[SampleFacts, ClassCounts], classes: Classes, bands: Bands) -> tuple[float | None, ...]:
    """By class, about how many pixels wide its regions are: a stripe of width w has two pixels in w on its edges.

    Where classes overlap, the scan has the edges of their combinations, so a few labels are read again.
    """
    totals = classes.by_class(np.sum(list(counts.values()), axis=0))[:, : len(classes)]
    if any(len(members) > 1 for members in classes.combinations or ()):
        labelled = [facts for facts, own in counts.items() if own.pixels[1:].any() and not facts.raster.slide]
        few = spread_over(labelled, _LABELS_MEASURED)
        measured = in_threads("Measuring", lambda facts: _of_whole_classes(facts, classes, bands), few)
        found = sum((one for one in measured if not isinstance(one, FileError)), np.zeros_like(totals))
        totals = np.where(found[0] > 0, found, totals)
    return tuple(2 * area / (area - inside) if area else None for area, inside in totals.T.tolist())


def _of_whole_classes(sample: SampleFacts, classes: Classes, bands: Bands) -> np.ndarray:
    """[2, classes]: each one's pixels, and those that are not on its own edge."""
    counts = np.zeros((2, len(classes)), np.int64)
    with SampleReader(sample.sources, classes, bands) as reader:
        planes: Iterable[np.ndarray] = map(reader.labels, spread_over(reader.blocks(), _LABELS_MEASURED))
        if isinstance(reader.image, VolumeRaster):
            planes = np.moveaxis(reader.all_labels(), int(np.argmax(reader.image.spacing)), 0)
        for plane in planes:
            padded = np.pad(plane, 1, constant_values=IGNORE)
            around = padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]
            edges = np.nonzero(np.any([other != plane for other in around], 0) & (plane > 0))
            is_around = np.all([classes.membership[other[edges]] for other in around], 0)
            labels, pixels = histogram(plane)
            areas = pixels @ classes.membership[labels]
            counts += areas, areas - (classes.membership[plane[edges]] & ~is_around).sum(0)
    return counts
