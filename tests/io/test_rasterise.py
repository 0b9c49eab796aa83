"""Shapes that are drawn onto one canvas have the pixels that their own tools give each alone."""

import numpy as np
import pytest
from PIL import Image, ImageDraw
from pycocotools import mask

from maskwright.io.rasterise import draw
from maskwright.schema.sample import Shape
from maskwright.schema.window import Window

HEIGHT, WIDTH = 37, 52


def random_shape(rng, kind):
    """With its pixels. It may lie partly or wholly outside."""
    corners = rng.uniform(-15, 60, 2) + rng.uniform(-1, 1, (rng.integers(3, 7), 2)) * rng.choice([1, 10, 90])
    points = list(map(tuple, corners.tolist()))
    alone = Image.new("1", (WIDTH, HEIGHT))
    pen = ImageDraw.Draw(alone)
    if kind == "coco":
        data = [corners.ravel().tolist()]
        return Shape("", kind, data), mask.decode(mask.frPyObjects(data, HEIGHT, WIDTH))[..., 0] > 0
    if kind == "polygon":
        pen.polygon(data := points, fill=1, outline=1)
    elif kind == "ellipse":
        pen.ellipse(data := [tuple(corners.min(0)), tuple(corners.max(0))], fill=1, outline=1)
    elif kind == "line":
        data = points, int(rng.integers(1, 12))
        pen.line(points, fill=1, width=data[1])
    else:
        data = *map(int, points[0]), rng.random((9, 14)) > 0.5
        alone.paste(Image.fromarray(data[2]), data[:2])
    return Shape("", kind, data), np.asarray(alone)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("kind", ["coco", "polygon", "ellipse", "line", "bitmap"])
def test_each_kind_among_others_with_any_codes(kind):
    rng = np.random.default_rng(0)
    for _ in range(100):
        expected, coded = np.zeros((HEIGHT, WIDTH), np.int32), []
        for one in (kind, rng.choice(["coco", "polygon"]), kind):
            shape, inside = random_shape(rng, one)
            expected[inside] = code = int(rng.choice([-1, 0, 3, 300, 70_000]))
            coded.append((shape, code))
        np.testing.assert_array_equal(draw(coded, Window(0, 0, HEIGHT, WIDTH)), expected)


@pytest.mark.parametrize("counts", [[6], [0, 6], [5, 1], [0, 1, 5], [2, 0, 4], [1, 2, 1, 2]])
def test_runs_at_the_very_ends(counts):
    expected = np.repeat(np.arange(len(counts)) % 2, counts).reshape(3, 2).T
    shape = Shape("", "coco", {"size": [2, 3], "counts": counts})
    np.testing.assert_array_equal(draw([(shape, 1)], Window(0, 0, 2, 3)), expected)
