"""A painting's server in this process, with a client that asks as the page does."""

import http.client
import json
import threading
import uuid
from urllib.parse import quote

import numpy as np
import torch

from maskwright.apps.paint.features import FeatureCache
from maskwright.apps.paint.gallery import Gallery
from maskwright.apps.paint.jobs import Jobs
from maskwright.apps.paint.live_model import Start
from maskwright.apps.paint.loading import numbers_of
from maskwright.apps.paint.routes import Routes
from maskwright.apps.paint.server import Server
from maskwright.apps.paint.store import Store
from maskwright.data.formats.painting import PaintFolder
from maskwright.schema.painting import Patch
from maskwright.schema.window import Window


class Client:
    def __init__(self, images, out, predictor=None, device="cpu"):
        self.gallery, self.out = Gallery(images), out
        self.store = store = Store(PaintFolder(out), self.gallery)
        start = predictor and Start(predictor, numbers_of(predictor.config.classes, store), self.gallery)
        features, jobs = FeatureCache(self.gallery, torch.device(device)), Jobs(store, self.gallery, device, None)
        self.server = Server(0, Routes(store, self.gallery, features, start, jobs).router())
        threading.Thread(target=self.server.serve_forever, daemon=True).start()
        self.image, self.tab = next(iter(self.gallery.sources)), "first"
        self.painting = self.ask("GET /state")["painting"]

    def ask(self, route, headers=None, body=None, **content):
        method, path = route.split()
        text = json.dumps({"image": self.image} | content)
        connection = http.client.HTTPConnection("127.0.0.1", self.server.port)
        headers = {
            "Origin": f"http://127.0.0.1:{self.server.port}",
            "Cookie": f"other=1; {self.server.cookie}={self.server.token}",
        } | (headers or {})
        connection.request(
            method,
            f"{path}?{quote(text)}" if method == "GET" else path,
            body or text if method == "POST" else None,
            headers,
        )
        response = connection.getresponse()
        self.status, self.headers = response.status, response.headers
        return json.loads(response.read()) if "json" in response.headers["Content-Type"] else response.read()

    def act(self, kind, *, sent_as=None, content=None, **action):
        body = {"painting": self.painting, "tab": self.tab, "id": sent_as or uuid.uuid4().hex, "content": content}
        return self.ask("POST /act", **body, action={"kind": kind, **action})

    def stroke(self, number, *points, tool="brush", width=3, **more):
        return self.act("stroke", mark={"tool": tool, "number": number, "points": points, "width": width}, **more)

    def raster(self, route, dtype=np.uint8, **content):
        values = np.frombuffer(self.ask(route, **content), dtype)
        return values.reshape(-1, *map(int, self.headers["Raster-Size"].split()))

    def codes(self, level=0, row=0, column=0):
        return self.raster("GET /ink", "<u4", level=level, row=row, column=column)[0]

    def ink(self, **square):
        return self.codes(**square) % 256

    def objects(self):
        return self.codes() >> 9


def outline_of(bits):
    """As the Click tool gives it."""
    return Patch.of(bits, Window(0, 0, *bits.shape)).model_dump(include={"window", "packed"})
