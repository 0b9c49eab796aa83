"""A painting's server in this process, with a client that asks as the page does."""

import http.client
import json
import threading
import uuid
from urllib.parse import quote

import numpy as np
import torch

from maskwright.apps.paint.gallery import Gallery
from maskwright.apps.paint.jobs import Jobs
from maskwright.apps.paint.live_model import FeatureCache, Start
from maskwright.apps.paint.server import Routes, Server
from maskwright.apps.paint.store import Store, numbers_of
from maskwright.data.formats.painting import PaintFolder


class Client:
    def __init__(self, images, out, predictor=None, device="cpu"):
        self.gallery, self.out = Gallery(images), out
        self.store = store = Store(PaintFolder(out), self.gallery)
        start = predictor and Start(predictor, numbers_of(predictor.config.classes, store), self.gallery)
        features, jobs = FeatureCache(self.gallery, torch.device(device)), Jobs(store, self.gallery, device, None)
        self.server = Server(0, Routes(store, self.gallery, features, start, jobs).router())
        threading.Thread(target=self.server.serve_forever, daemon=True).start()
        self.image = next(iter(self.gallery.sources))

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

    def stroke(self, number, *points, tool="brush", width=3, name=None):
        mark = {"id": name or uuid.uuid4().hex, "tool": tool, "number": number, "points": points, "width": width}
        return self.ask("POST /stroke", painting=self.ask("GET /state")["painting"], mark=mark)

    def raster(self, route, dtype=np.uint8, **content):
        values = np.frombuffer(self.ask(route, **content), dtype)
        return values.reshape(-1, *map(int, self.headers["Raster-Size"].split()))

    def ink(self, level=0, row=0, column=0):
        return self.raster("GET /ink", "<u2", level=level, row=row, column=column)[0] % 256
