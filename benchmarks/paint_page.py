"""Running `paint`, and using its page in Chromium as a person would. The tests use this too."""

import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
PATIENCE_MILLISECONDS = 180_000
_ON_SCREEN = """async (points) => {
    const { view, canvas } = await import("/view.js");
    const box = canvas.getBoundingClientRect();
    return points.map(([x, y]) => [box.x + box.width / 2 + (x - view.x) * view.zoom, box.y + box.height / 2 + (y - view.y) * view.zoom]);
}"""


class Served(NamedTuple):
    process: subprocess.Popen
    address: str

    @property
    def port(self) -> int:
        return int(self.address.strip("/").rpartition(":")[2])


@contextmanager
def served(images: Path, out: Path, *flags: object, port: int = 0) -> Iterator[Served]:
    arguments = map(str, ("paint", images, "--out", out, "--port", port, *flags))
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        process = subprocess.Popen([sys.executable, "-m", "maskwright", *arguments], stderr=log)
        try:
            while not (found := re.search(r"http://\S+/", Path(log.name).read_text())):
                if process.poll() is not None:
                    raise RuntimeError(Path(log.name).read_text())
                time.sleep(0.05)
            yield Served(process, found.group())
        finally:
            process.terminate()
            process.wait()
            sys.stderr.write(Path(log.name).read_text())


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
