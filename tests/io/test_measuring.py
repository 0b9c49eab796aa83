"""Areas on the ground."""

import numpy as np
import pytest
import rasterio
from helpers import save_tiff

from maskwright.io.geo import AreaCounter
from maskwright.io.opening import open_raster


@pytest.mark.parametrize(
    ("crs", "transform", "square_metres"),
    [
        ("EPSG:4326", rasterio.Affine(3.6, 0, -180, 0, -1.8, 90), 510.0656e12),  # The whole of the WGS 84 ellipsoid.
        ("EPSG:3857", rasterio.Affine(10, 0, 0, 0, -10, 8399737.9), 1e6 / 4),  # At 60 degrees, lengths are doubled.
        ("EPSG:2263", rasterio.Affine(10, 0, 1e6, 0, -10, 2e5), 1e6 * 0.3048006**2),  # In feet.
    ],
)
def test_areas_are_those_on_the_ground(config, tmp_path, crs, transform, square_metres):
    with open_raster(
        save_tiff(tmp_path / "a.tif", np.zeros((100, 100), np.uint8), crs=crs, transform=transform)
    ) as mask:
        counter = AreaCounter(mask, len(config.classes))
        counter.add(mask.whole, np.zeros((100, 100), np.int16))
        assert counter.areas().sizes.tolist() == [pytest.approx(square_metres, rel=0.005), 0, 0]
