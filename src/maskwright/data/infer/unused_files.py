"""A reason for each file that is not used, and what to export in place of labels that are not read."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from maskwright.data import notes
from maskwright.data.formats import base
from maskwright.data.infer import path_words
from maskwright.data.infer.roles import appearance_of_files
from maskwright.data.listing import is_raster, spread_over
from maskwright.data.text import read_start
from maskwright.schema.catalog import DataOptions
from maskwright.schema.sample import Sample

_START_BYTES = 16 << 10
"""Enough to get past the list of classes and the settings that most exports start with."""
_MASKS = "a PNG or TIFF mask for each image"
_VECTORS = "save the layer as GeoPackage or GeoJSON, as QGIS or ogr2ogr can"
_NIFTI = "save it as NIfTI or NRRD, as 3D Slicer can"
_BOXES = "boxes do not outline objects, so export polygons or masks"
_FILES_LOOKED_AT = 3


class Unread(NamedTuple):
    what: str
    remedy: str

    def __str__(self) -> str:
        return f"This is {self.what}, which is not read: {self.remedy}."


_BY_ENDING = {
    ("_seg.npy",): Unread("a Cellpose session, stored as a Python pickle", "save the masks as PNG or TIFF in Cellpose"),
    (".mat",): Unread("a MATLAB file", f"if it contains labels, save {_MASKS} with imwrite"),
    (".qpdata", ".qpproj"): Unread("QuPath's own data", "export the annotations as GeoJSON"),
    (".ilp",): Unread("an ilastik project", "export its labels or its simple segmentation as TIFF"),
    (".h5", ".hdf5", ".hdf"): Unread("an HDF5 file, as ilastik writes", f"if it contains labels, export {_MASKS}"),
    (".npz",): Unread("an archive of NumPy arrays", "if it contains labels, save each mask as a .npy file"),
    (".kml", ".kmz"): Unread("Google Earth's KML", _VECTORS),
    (".gml", ".fgb", ".dxf", ".mif", ".gdbtable", ".topojson", ".geojsonl", ".geojsons", ".geoparquet"): Unread(
        "a vector file other than GeoJSON, a shapefile or a GeoPackage", _VECTORS
    ),
    (".dbf", ".shx"): Unread("a part of a shapefile without its .shp file", "copy all of its files together"),
    (".img.gz", ".mgz", ".mgh", ".mnc", ".mrc", ".gipl"): Unread("a volume in a rarer format", _NIFTI),
    (".psd", ".psb"): Unread("a Photoshop document", "export the image and the layer of labels as two PNG files"),
    (".xcf", ".kra", ".ora"): Unread("a painting in layers", "export the image and the labels as two PNG files"),
    (".svg",): Unread("an SVG drawing", f"if it contains labels, export {_MASKS}, without smoothing"),
    (".ndpa",): Unread("a file of NDP.view annotations", "export them as GeoJSON, as QuPath can"),
    (".labeling",): Unread("a Labkit labelling", "export it as a TIFF"),
    (".tfrecord", ".tfrecords"): Unread("a TensorFlow record file", "export COCO JSON, or masks"),
}

_Signs = dict[tuple[str, ...], Unread]
_JSON: _Signs = {
    (r'"geometryType"|"classTitle"', r'"objects"|"figures"'): Unread(
        "Supervisely's JSON", "export COCO JSON, or masks"
    ),
    (r'"imgHeight"|"imgWidth"', r'"objects"'): Unread("Cityscapes' polygon JSON", "use its `labelIds` masks"),
    (r'"schema_ref"|"slot_names"|darwin\.v7labs',): Unread("V7 Darwin's JSON", "export COCO JSON, or semantic masks"),
    (r'"data_row"|"DataRow ID"|"Labeled Data"',): Unread("a Labelbox export", "convert it to COCO JSON, or masks"),
    (r'"vid_list"|"data_format_version": ?"3', r'"project"'): Unread("a VIA 3 project", "convert it to COCO JSON"),
    (r'"segments_info"',): Unread("COCO's panoptic JSON", "convert it to COCO's detection format, or to class masks"),
    (r'"poly2d"',): Unread("Scalabel's or BDD100K's JSON", "convert it to masks, or to COCO JSON"),
    (r'"geometryType": ?"esri|"rings"',): Unread("Esri's JSON", _VECTORS),
    (r'"type": ?"Topology"',): Unread("TopoJSON", _VECTORS),
    (r'"label_id"', r'"items"'): Unread("Datumaro's JSON", "export COCO JSON, or CVAT for images"),
    (r'(?i)"(polygons?|points|vertices|segmentation|contours?|coordinates|rle|regions|shapes)": ?[\[{]',): Unread(
        "JSON with shapes in an unknown layout", f"convert it to COCO JSON, or to {_MASKS}"
    ),
    (r'(?i)"(bbox|bounding_?box|boxes|xmin)"',): Unread("JSON with boxes", _BOXES),
}
_XML: _Signs = {
    (r"<annotations>", r"<track\b|<mode>interpolation"): Unread(
        "CVAT's XML for video, with tracks", 'export the task as "CVAT for images 1.1"'
    ),
    (r"<ASAP_Annotations",): Unread("ASAP's XML", "convert it to GeoJSON in pixels, or to masks"),
    (r"<Annotations?\b", r"<Vert(ex|ices)\b"): Unread("Aperio's XML", "convert it to GeoJSON in pixels, or to masks"),
    (r"<annotation\b", r"<polygon>"): Unread("XML with polygons, as the LabelMe web tool writes", "export masks"),
    (r"<annotation\b", r"<bndbox>"): Unread("Pascal VOC's XML of boxes", _BOXES),
    (r"<kml\b",): Unread("Google Earth's KML", _VECTORS),
    (r"<CellCounter_Marker_File",): Unread("ImageJ's list of counted points", "outline the objects, and save a RoiSet"),
    (r"(?i)<[\w:]*(polygon|points?|vertex|contour|coords)\b",): Unread(
        "XML with shapes in an unknown layout", f"convert it to COCO JSON, or to {_MASKS}"
    ),
}
_TABLES: _Signs = {
    (r"(?i)\A.*\b(multi)?polygon ?(z ?)?\(\(|\n.*\b(multi)?polygon ?(z ?)?\(\(",): Unread(
        "a table of WKT polygons", _VECTORS
    ),
    (r"(?i)\A.*(polygon|points|vertices|contour|segmentation|shape.attributes|encoded.?pixels|\brle\b)",): Unread(
        "a table with shapes in an unknown layout", f"convert it to COCO JSON, or to {_MASKS}"
    ),
    (r"(?i)\A.*(x_?min|bbox)",): Unread("a table of boxes", _BOXES),
    (r"(?i)\A(?=.*\bx\d?\b)(?=.*\by\d?\b)",): Unread("a table of points", f"if they are labels, export {_MASKS}"),
}
_LISTS: _Signs = {
    (r"(?m)^(-?[\d.]+[ ,]){8}[^\W\d]",): Unread("a list of rotated boxes, as in DOTA", _BOXES),
    (r"\A(\d+,\d+,){4,}",): Unread("a list of outlines, as Cellpose writes", "save the masks as PNG or TIFF"),
}
_BY_CONTENT = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson", ".geojson", ".manifest"), _JSON),
    **dict.fromkeys((".xml", ".annotations"), _XML),
    **dict.fromkeys((".csv", ".tsv"), _TABLES),
    ".txt": _LISTS,
}
"""By suffix: patterns that must all occur in the file's start. The first entry that fits counts."""

_ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz", ".7z", ".rar")
_ARCHIVE = Unread("an archive that seems to contain labels", "unpack it")
_WEIGHTS = re.compile("model|weights|checkpoint|unet")
"""Keras stores a model as HDF5."""


def describe_unread(path: Path) -> str | None:
    """One sentence on what the file is and what to export in its place. None if it plainly holds no labels."""
    name = path.name.lower()
    if name.endswith((".h5", ".hdf5")) and _WEIGHTS.search(name):
        return None
    for endings, unread in _BY_ENDING.items():
        if name.endswith(endings):
            return str(unread)
    if name.endswith(_ARCHIVES):
        return str(_ARCHIVE) if _archive_may_hold_labels(path) else None
    if path.suffix.lower() not in _BY_CONTENT:
        return None
    start = read_start(path, _START_BYTES)
    for patterns, unread in _BY_CONTENT[path.suffix.lower()].items():
        if all(re.search(pattern, start) for pattern in patterns):
            return str(unread)
    return None


def _archive_may_hold_labels(path: Path) -> bool:
    """By a word such as `masks` in its name, or in the names of a zip's members."""
    names = {path.name, *(part for name in base.member_names(path) for part in name.parts)}
    return any(path_words.LABEL.intersection(path_words.all_words(name)) for name in names)


def account_for_files(files: Sequence[Path], samples: Sequence[Sample], options: DataOptions) -> None:
    """Note a reason for each file that no sample uses."""
    used = {path for sample in samples for path in sample.sources.files}
    unexplained = [path for path in files if path not in used and path not in notes.current().consulted]
    unexplained = notes.not_left_out(unexplained)
    in_problems = {name for problem in notes.current().problems for name in problem.files}
    notes.leave_out("file(s) with a problem, as named below", *(p for p in unexplained if notes.name(p) in in_problems))
    unexplained = notes.not_left_out(unexplained)

    rasters = [path for path in unexplained if is_raster(path)]
    others = [path for path in unexplained if not is_raster(path)]
    if options.images or options.masks:
        notes.leave_out("image(s) that --images or --masks does not name", *rasters)
    notes.leave_out("file(s) whose image or label is left out", *rasters)
    for description, paths in unread_labels(others, notes.root()).items():
        notes.leave_out("label(s) in a form that is not used", *paths)
        if not options.masks:
            notes.warn("unsupported", description, *paths)
    notes.leave_out("other file(s), neither image nor label", *others)


def unread_labels(files: Iterable[Path], root: Path) -> dict[str, list[Path]]:
    """The files that look like labels in a format that is not read, by what they are and what to export instead.

    Of many files of one type in like folders, a few are looked at.
    """
    families = defaultdict(list)
    for path in files:
        families[path_words.folder_pattern(path, root), path.suffix.lower()].append(path)
    found: dict[str, list[Path]] = defaultdict(list)
    for paths in families.values():
        looked_at = {path: describe_unread(path) for path in spread_over(paths, _FILES_LOOKED_AT)}
        descriptions = set(looked_at.values())
        for path in paths:
            is_like_the_rest = len(descriptions) == 1 and len(paths) > 4 * _FILES_LOOKED_AT
            description = next(iter(descriptions)) if is_like_the_rest else describe_unread(path)
            if description:
                found[description].append(path)
    return found


def warn_of_masks_among_images(unlabelled: Sequence[Path]) -> None:
    """Files that were taken for images, got no label, and look like masks themselves."""
    by_folder = defaultdict(list)
    for path in unlabelled:
        by_folder[path_words.folder_pattern(path, notes.root()), path.suffix.lower()].append(path)
    for paths in spread_over(list(by_folder.values()), 4 * _FILES_LOOKED_AT):
        if appearance_of_files(paths) == "mask":
            message = "These images look like masks, and are not used. If they are the labels, name them with --masks."
            notes.warn("unused-labels", message, *paths)
