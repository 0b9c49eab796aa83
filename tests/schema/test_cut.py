"""Grids that are stored as text."""

import numpy as np
import pytest
from helpers import write

from maskwright.errors import FileError
from maskwright.schema.splits import PackedGrid

VALUES = np.arange(-1, 11).reshape(3, 4)
GRID = PackedGrid.of(VALUES)


def test_a_grid_reads_back(tmp_path):
    GRID.save(tmp_path / "grid.json")
    assert np.array_equal(PackedGrid.load(tmp_path / "grid.json").unpacked(), VALUES)


@pytest.mark.parametrize("packed", ["AAAA" + GRID.packed[4:], GRID.packed[:12], GRID.packed[:13], ""])
def test_a_damaged_grid_is_an_error_that_names_its_file(tmp_path, packed):
    file = write(tmp_path / "grid.json", GRID.model_dump() | {"format": 1, "packed": packed})
    with pytest.raises(FileError, match=r"grid\.json.*damaged"):
        PackedGrid.load(file).unpacked()
