"""Running `paint`, and using its page in a browser as a person would. The tests use this too."""

import shutil
from contextlib import contextmanager
from pathlib import Path

from servers import running

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
PATIENCE_MILLISECONDS = 180_000
VIEW = """
    const canvas = document.getElementById("canvas");
    const view = JSON.parse(sessionStorage[Object.keys(sessionStorage).find((key) => key.startsWith("session"))]).place;
"""
"""Script that reads the view from what the page keeps for a reload. Firefox's driver cannot see the page's modules."""
_ON_SCREEN = (
    f"(points) => {{ {VIEW}"
    + """
    const box = canvas.getBoundingClientRect();
    return points.map(([x, y]) => [box.x + box.width / 2 + (x - view.x) * view.zoom, box.y + box.height / 2 + (y - view.y) * view.zoom]);
}"""
)


def served(images: Path, out: Path, *, port: int = 0):
    return running("paint", images, "--out", out, "--port", port)


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu"])  # An emulated one is slow.


def on_screen(page, points):
    """From the image's pixels."""
    return page.evaluate(_ON_SCREEN, [list(map(float, point)) for point in points])


def paint_with_mouse(page, points, steps: int = 6) -> None:
    first, *rest = on_screen(page, points)
    page.mouse.move(*first)
    page.mouse.down()
    for point in rest:
        page.mouse.move(*point, steps=steps)
    page.mouse.up()


def settle(page) -> None:
    """Until all is saved, and the labels and the prediction are those of the last stroke."""
    page.wait_for_function(
        "() => document.getElementById('canvas').ariaBusy === 'false'", timeout=PATIENCE_MILLISECONDS
    )
