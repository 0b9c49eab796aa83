"""A world file is known as one, by the listing and by the cache alike."""

import pytest
from helpers import save, stripes, write

from maskwright.datasets.layout.listing import list_files
from maskwright.rasters.raster import has_side_file


@pytest.mark.parametrize(
    ("name", "world"),
    [
        ("a.png", "a.pgw"),
        ("a.jpeg", "a.jpegw"),
        ("a.tif", "a.tfw"),
        ("a.tif", "a.tifw"),
        ("a.tiff", "a.tiffw"),
        ("a.TIF", "a.TFW"),
        ("a.TIF", "a.tfw"),
        ("a.jp2", "a.j2w"),
        ("a.jp2", "a.wld"),
    ],
)
def test_a_world_file_belongs_to_its_picture(tmp_path, name, world):
    picture = save(tmp_path / name, stripes())
    assert not has_side_file(picture)
    write(tmp_path / world, "2\n0\n0\n-2\n100\n200\n")
    assert has_side_file(picture)
    assert list_files(tmp_path) == [picture]
