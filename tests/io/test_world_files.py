"""A world file is known as one, by the listing and by the cache alike."""

import pytest
from helpers import save, stripes, write

from maskwright.data.listing import list_files
from maskwright.errors import FileError
from maskwright.io.opening import has_side_file, open_raster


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


@pytest.mark.parametrize("lines", ["nan 0 0 -2 100 200", "2 0 0 -2 inf 200", "0 0 0 0 100 200", "2 2 2 2 100 200"])
def test_a_world_file_that_places_nothing_is_named(tmp_path, lines):
    write(tmp_path / "a.pgw", lines.replace(" ", "\n"))
    with pytest.raises(FileError, match=r"a\.pgw: is no world file"):
        open_raster(save(tmp_path / "a.png", stripes()))


def test_a_tiff_that_is_placed_nowhere_is_named(tmp_path):
    write(tmp_path / "a.tfw", "nan\n0\n0\n-2\n100\n200\n")
    with pytest.raises(FileError, match=r"a\.t(if|fw): .*finite"):
        open_raster(save(tmp_path / "a.tif", stripes()))
