"""Files that look like labels, but are not read."""

import zipfile

import pytest
from helpers import write

from maskwright.data.infer.unused_files import describe_unread

LABELS = {
    "annotations.xml": ('<annotations><track id="0"><polygon frame="0"/></track></annotations>', "CVAT for images"),
    "voc.xml": ("<annotation><object><bndbox></bndbox></object></annotation>", "Pascal VOC"),
    "slide.xml": ('<Annotations><Annotation><Vertices><Vertex X="1"/>', "Aperio"),
    "asap.xml": ("<ASAP_Annotations><Annotations>", "ASAP"),
    "other.xml": ("<page><Coords points='1,2'/></page>", "unknown layout"),
    "a.png.json": ({"size": {}, "objects": [{"classTitle": "cat", "points": {}}]}, "Supervisely"),
    "a_polygons.json": ({"imgHeight": 1, "objects": [{"polygon": []}]}, "Cityscapes"),
    "darwin.json": ({"version": "2.0", "schema_ref": ""}, "Darwin"),
    "export.ndjson": ({"data_row": {}}, "Labelbox"),
    "mine.json": ([{"file": "a", "polygon": [[1, 2]]}], "unknown layout"),
    "boxes.json": ({"a": {"bbox": []}}, "export polygons"),
    "wkt.csv": ('id,shape\n1,"POLYGON ((0 0, 1 1))"', "WKT"),
    "clicks.csv": ("image,x,y\na,1,2", "points"),
    "a.mat": (b"MATLAB", "MATLAB"),
    "a.qpdata": (b"", "GeoJSON"),
    "a.ilp": (b"", "ilastik"),
    "a.KMZ": (b"", "KML"),
    "a_seg.npy": (b"", "Cellpose"),
    "a.mgz": (b"", "save it as NIfTI"),
    "a.psd": (b"", "Photoshop"),
}
OTHERS = {
    "README.md": "The polygons and points are in labels/.",
    "LICENSE": "MIT",
    "notes.txt": "polygons",
    "train.py": "points = []",
    "settings.json": {"task": "segmentation", "points": 3},
    "metadata.csv": "image,age\na,3",
    "unet_weights.h5": b"",
    "broken.json": b"\0\0\xff",
    "broken.zip": b"PK",
}


@pytest.mark.parametrize("name", LABELS)
def test_an_unread_label_file_is_described_without_its_path(tmp_path, name):
    content, expected = LABELS[name]
    sentence = describe_unread(write(tmp_path / name, content))
    assert expected in sentence
    assert name not in sentence


@pytest.mark.parametrize("name", OTHERS)
def test_other_files_are_no_labels(tmp_path, name):
    assert describe_unread(write(tmp_path / name, OTHERS[name])) is None


def test_an_archive_of_masks_is_to_be_unpacked(tmp_path):
    with zipfile.ZipFile(tmp_path / "download.zip", "w") as archive:
        archive.writestr("masks/a.png", "")
    assert "unpack it" in describe_unread(tmp_path / "download.zip")
