"""Running `paint`, and using its page in Chromium as a person would. The tests use this too."""

import shutil
import time
from contextlib import contextmanager
from pathlib import Path

from servers import running

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
PATIENCE_MILLISECONDS = 180_000
_ON_SCREEN = """async (points) => {
    const { view, canvas } = await import("/view.js");
    const box = canvas.getBoundingClientRect();
    return points.map(([x, y]) => [box.x + box.width / 2 + (x - view.x) * view.zoom, box.y + box.height / 2 + (y - view.y) * view.zoom]);
}"""


def served(images: Path, out: Path, *, port: int = 0):
    return running("paint", images, "--out", out, "--port", port)


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


def on_screen(page, points):
    """From the image's pixels."""
    return page.evaluate(_ON_SCREEN, [list(map(float, point)) for point in points])


def paint_with_mouse(page, points) -> None:
    first, *rest = on_screen(page, points)
    page.mouse.move(*first)
    page.mouse.down()
    for point in rest:
        page.mouse.move(*point, steps=6)
    page.mouse.up()


def settle(page) -> None:
    """Until all is saved, and the overlay is that of the last stroke."""
    deadline = time.monotonic() + PATIENCE_MILLISECONDS / 1000
    while page.get_attribute("#canvas", "aria-busy") != "false":
        if time.monotonic() > deadline:
            raise TimeoutError(page.inner_text("main"))
        time.sleep(0.01)
