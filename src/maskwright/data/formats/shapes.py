"""The formats of shapes. To add one, write a `ShapeFormat` in a file beside this one, and list it in `FORMATS`."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from maskwright.data import notes
from maskwright.data.formats.base import Candidate, DrawnShape, ShapeFile, ShapeFormat, class_names, small_over_large
from maskwright.data.formats.coco import COCO
from maskwright.data.formats.cvat import CVAT
from maskwright.data.formats.imagej import IMAGEJ
from maskwright.data.formats.label_studio import LABEL_STUDIO
from maskwright.data.formats.labelme import LABELME
from maskwright.data.formats.run_lengths import RUN_LENGTHS
from maskwright.data.formats.vectors import VECTORS
from maskwright.data.formats.via import VIA
from maskwright.data.formats.yolo import YOLO
from maskwright.errors import FileError, some
from maskwright.schema.sample import Label
from maskwright.schema.spec import LabelFile, LabelFormat, LabelSpec

FORMATS: dict[str, ShapeFormat] = {
    "vectors": VECTORS,
    "labelme": LABELME,
    "coco": COCO,
    "label-studio": LABEL_STUDIO,
    "via": VIA,
    "cvat": CVAT,
    "imagej": IMAGEJ,
    "run-lengths": RUN_LENGTHS,
    "yolo": YOLO,
}
"""By their names in a spec. In a folder, the first that claims a file reads it."""

_SIGNS_OF_A_MALFORMED_FILE = (
    KeyError,
    IndexError,
    TypeError,
    ValueError,
    AttributeError,
    OverflowError,
    RecursionError,
)


class ShapeReader:
    """Reads labels of shapes as a spec states them, and parses each file once."""

    def __init__(self) -> None:
        self._files: dict[tuple[Path, LabelFormat], ShapeFile] = {}
        self._by_image: dict[tuple[tuple[LabelFile, ...], LabelFormat], dict[str | None, list[DrawnShape]]] = {}

    def file(self, file: Candidate, settings: LabelFormat) -> ShapeFile:
        key = file.path, replace(settings, class_field=(), objects=False)
        if key not in self._files:
            self._files[key] = FORMATS[settings.name].read(file, settings)
        return self._files[key]

    def colors(self) -> dict[str, int]:
        """0xRRGGBB, by the name of a class, as far as the files that were read say."""
        return {name: color for file in self._files.values() for name, color in file.colors.items()}

    def label(self, spec: LabelSpec, image: Path = Path()) -> Label:
        files = [self.file(Candidate(one.path), spec.format) for one in spec.files]
        first = files[0]
        if first.images is None:
            regions, size = _named_regions(files, spec, image), first.size
        elif spec.key in first.images:
            regions, size = self._regions_by_image(files, spec)[spec.key], first.images[spec.key]
        else:
            cause = f"lists no image {spec.key!r}, but {some(map(repr, first.images), 3)}"
            raise FileError(first.path, f"{cause}. In the spec, give its name there as `key`, or `exclude` the image.")
        regions = [*regions, *(region for file in files for region in file.unlabelled)]
        return Label(
            first.path,
            small_over_large((region.shape, region.area) for region in regions),
            size,
            others=tuple(file.path for file in files[1:]),
            are_objects=spec.format.objects,
            is_model_made=any(file.is_model_made for file in files),
            spec=spec,
            is_bounded=any(file.is_bounded for file in files),
        )

    def _regions_by_image(self, files: list[ShapeFile], spec: LabelSpec) -> dict[str | None, list[DrawnShape]]:
        key = spec.files, replace(spec.format, objects=False)
        if key not in self._by_image:
            self._by_image[key] = defaultdict(list)
            for region in _named_regions(files, spec, Path()):
                self._by_image[key][region.image].append(region)
        return self._by_image[key]


def _named_regions(files: list[ShapeFile], spec: LabelSpec, image: Path) -> list[DrawnShape]:
    """The class that the spec gives a whole file comes before that of a field, and that before the shape's own."""
    regions = [(region, one.class_name) for file, one in zip(files, spec.files, strict=True) for region in file.regions]
    tables = FORMATS[spec.format.name].tables
    if tables:
        names = [name for found in class_names(tables(files, image), spec.format.class_field) for name in found]
    else:
        names = [region.shape.name for region, _ in regions]
    return [
        region
        if (of_file or name) == region.shape.name
        else region._replace(shape=replace(region.shape, name=of_file or name))
        for (region, of_file), name in zip(regions, names, strict=True)
    ]


@contextmanager
def faults_reported(path: Path) -> Iterator[None]:
    try:
        yield
    except FileError as error:
        notes.error("unreadable", f"This file {error.cause}", path)
    except _SIGNS_OF_A_MALFORMED_FILE as error:
        notes.error(
            "unreadable", f"These shapes are not valid: {_cause(error)}. Fix the file or export it again.", path
        )


def _cause(error: Exception) -> str:
    if isinstance(error, KeyError):
        return f"the field {error} is missing"
    if isinstance(error, RecursionError):
        return "the file nests deeper than can be read"
    return str(error)
