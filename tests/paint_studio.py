"""The painting page in a browser, on a server in this process whose models are stand-ins, so that it answers at once."""

import io
import json
import threading
import zipfile

import numpy as np
import torch
from helpers import save
from paint_page import VIEW, on_screen, paint_with_mouse, settle
from PIL import Image

from maskwright.apps.paint.clicks import Clicks
from maskwright.apps.paint.features import FeatureCache
from maskwright.apps.paint.gallery import Gallery
from maskwright.apps.paint.jobs import Jobs
from maskwright.apps.paint.live_model import LiveModel
from maskwright.apps.paint.routes import Routes
from maskwright.apps.paint.server import Server
from maskwright.apps.paint.store import Store
from maskwright.data.formats.painting import PaintFolder
from maskwright.schema.painting import Patch
from maskwright.schema.window import Window

SIZE = 30, 40
GREY = 90
NAMES = "ab"
_COLORS = (
    f"async (points) => {{ await new Promise((resolve) => requestAnimationFrame(resolve)); {VIEW}"
    + """
    const { data, width, height } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    return JSON.parse(points).map(([x, y]) => {
        const at = 4 * (Math.floor(height / 2 + (y - view.y) * view.zoom) * width + Math.floor(width / 2 + (x - view.x) * view.zoom));
        return "#" + [0, 1, 2].map((band) => data[at + band].toString(16).padStart(2, "0")).join("");
    }).join();
}"""
)


def colors_at(page, points):
    """As the canvas shows them."""
    return page.evaluate(_COLORS, json.dumps(np.asarray(points, float).tolist())).split(",")


def middle(*pixels):
    return [(x + 0.5, y + 0.5) for x, y in pixels]


def outline_of(points, box=None, size=SIZE):
    """What stands in for SAM: the box, with a square of 5 pixels added or removed around each click."""
    inside = np.zeros(size, bool)
    if box:
        left, top, right, bottom = np.round(box).astype(int)
        inside[top:bottom, left:right] = True
    for x, y, label in np.array(points, int).reshape(-1, 3):
        inside[max(y - 2, 0) : y + 3, max(x - 2, 0) : x + 3] = label
    return inside


class Studio:
    def __init__(self, folder, context, patch, size=SIZE):
        self.images, self.out, self.port, self.faults = folder / "images", folder / "painted", 0, []
        for name in NAMES:
            pixels = np.full((*size, 3), GREY, np.uint8)
            pixels[0, 0] += NAMES.index(name)
            save(self.images / f"{name}.png", pixels)
        self.is_encoded, self.click, self.predicted = True, {"status": "ready", "advice": ""}, None

        def outline(_, prompt):
            inside = outline_of(prompt.points, prompt.box, size)
            found = Patch.of(inside, Window(0, 0, *size)).model_dump(include={"window", "packed"})
            rings = [[[0, 0], [4, 0], [4, 4], [0, 4]]]
            return {"ready": self.is_encoded, "patch": found if inside.any() else None, "rings": rings}

        patch.setattr(Clicks, "state", lambda _: self.click)
        patch.setattr(Clicks, "view", lambda *_: {"ready": self.is_encoded})
        patch.setattr(Clicks, "outline", outline)
        patch.setattr(LiveModel, "overlay", lambda *_: self.predicted)
        patch.setattr(LiveModel, "prediction", lambda _, key, window: [Patch.of(np.ones(window[2:]), window)])
        self.context = context
        self.start()

    def start(self):
        """From the folder alone, as a new process would."""
        gallery = Gallery(self.images)
        self.store = Store(PaintFolder(self.out), gallery)
        while len(self.store.painting.classes) < 2:
            self.store.add_class()
        features, jobs = FeatureCache(gallery, torch.device("cpu")), Jobs(self.store, gallery, "cpu", None)
        self.server = Server(self.port, Routes(self.store, gallery, features, None, jobs).router())
        self.port, self._thread = self.server.port, threading.Thread(target=self.server.serve_forever, daemon=True)
        self._thread.start()

    def stop(self):
        self.server.http.should_exit = True
        self._thread.join()

    def restart(self):
        """The browser gets the new token, as when the new address is opened."""
        self.start()
        self.context.request.get(self.server.address)

    def open(self):
        page = self.context.new_page()
        page.on("pageerror", self.faults.append)
        page.goto(self.server.address)
        settle(page)
        return page

    def catch_up(self, page):
        """As when the user comes back to a tab. One in the background draws a frame a second."""
        page.bring_to_front()
        page.evaluate("dispatchEvent(new Event('focus'))")
        page.locator("#saved", has_text="All saved").wait_for()
        is_current = "async (version) => (await import('/state.js')).state.server.version === version"
        while not page.evaluate(is_current, self.store.version):
            page.wait_for_timeout(10)
        settle(page)

    def strokes(self):
        """Those that are not undone, in their order."""
        found = {number: one for strokes in self.store.painted().values() for number, one in strokes.items()}
        return [found[number] for number in sorted(found)]

    def class_names(self):
        return [one.name for one in self.store.painting.active]


def masks_in(content):
    """Those in the bytes of labels.zip, by their paths."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        names = [name for name in archive.namelist() if name.endswith((".png", ".tif"))]
        return {name[:-4]: np.array(Image.open(io.BytesIO(archive.read(name)))) for name in names}


def tap(page, *points, **options):
    for point in on_screen(page, points):
        page.mouse.click(*point, **options)


def drag(page, *points):
    paint_with_mouse(page, points, steps=1)


def keys(page, *names):
    for name in names:
        page.keyboard.press(name)


def shown_classes(page):
    return page.locator("#classes input[type=text]").evaluate_all("(fields) => fields.map((one) => one.value)")
