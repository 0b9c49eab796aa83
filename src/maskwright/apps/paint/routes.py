"""The painting page's routes. Each takes JSON: a POST in its body, and a GET as its whole query."""

import json
import re
import tempfile
import zipfile
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Annotated, Any, TypeVar
from urllib.parse import unquote_to_bytes

import numpy as np
from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse, StreamingResponse
from pydantic import Field

from maskwright.apps.paint.actions import Act, Actions
from maskwright.apps.paint.clicks import Clicks, Prompt, View
from maskwright.apps.paint.features import FeatureCache
from maskwright.apps.paint.gallery import Gallery
from maskwright.apps.paint.ink import Ink
from maskwright.apps.paint.jobs import Jobs, Result, Task
from maskwright.apps.paint.live_model import LiveModel, Start
from maskwright.apps.paint.rendering import DisplaySettings, Renderer, Square
from maskwright.apps.paint.store import Store
from maskwright.errors import MaskwrightError
from maskwright.schema.painting import Coordinate, Patch
from maskwright.schema.record import Record
from maskwright.schema.window import Window

R = TypeVar("R", bound=Record)
Endpoint = Callable[[Request], Awaitable[Response]]
_BYTES = "application/octet-stream"
_CHUNK_BYTES = 1 << 20
_TOKEN_FIELD = re.compile(rb"(^|&)token=\w*&?")
_REPORT_POLICY = (
    "sandbox allow-scripts; default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'unsafe-inline'"
)
_MAX_SECONDS = 24 * 3600


class _Image(Record):
    image: str = ""
    """The one that the page shows."""


class _ImageSquare(Square):
    display: DisplaySettings = DisplaySettings()


class _Tile(_Image):
    tile: Annotated[int, Field(ge=0)]
    step: Annotated[int, Field(ge=1, le=64)] = 1


class _Tab(_Image):
    tab: str = ""


class _Point(_Image):
    x: Coordinate
    y: Coordinate


class _Job(_Tab):
    task: Task
    seconds: Annotated[float, Field(ge=1, le=_MAX_SECONDS)] = 60


class Routes:
    def __init__(self, store: Store, gallery: Gallery, features: FeatureCache, start: Start | None, jobs: Jobs) -> None:
        self._store, self._gallery, self._features, self._jobs = store, gallery, features, jobs
        self._renderer, self._ink = Renderer(gallery), Ink(store, gallery)
        self._model = LiveModel(store, self._ink, features, start)
        self._clicks = Clicks(gallery, self._renderer, features.device)
        self._has_start = start is not None
        self._actions = Actions(store, gallery, self._ink, self._renderer, self._prediction)
        self._model_thread = ThreadPoolExecutor(1)
        self._job_thread = ThreadPoolExecutor(1)

    def router(self) -> APIRouter:
        router = APIRouter()
        routes = [
            ("GET", "/state", _taking(_Tab, self._state)),
            ("GET", "/images", _taking(_Image, self._images)),
            ("GET", "/image", _taking(_Image, self._image)),
            ("GET", "/square", _taking(_ImageSquare, self._square)),
            ("GET", "/thumbnail", _taking(_Image, self._thumbnail)),
            ("GET", "/ink", _taking(Square, lambda ask: _raster(self._ink.square(ask).astype("<u4")))),
            ("GET", "/overlay", _taking(_Tile, self._overlay)),
            ("GET", "/report", _taking(_Image, self._report)),
            ("GET", "/masks.zip", _taking(_Image, self._masks)),
            ("GET", "/model.onnx", _taking(_Image, self._onnx)),
            ("GET", "/object", _taking(_Point, lambda ask: _json(self._actions.objects.at(ask.image, ask.x, ask.y)))),
            ("GET", "/labels.zip", _taking(_Image, self._labels)),
            ("POST", "/act", _taking(Act, lambda act: self._state(act, made=self._actions.do(act)))),
            ("POST", "/click/view", _taking(View, lambda ask: _json(self._clicks.view(ask)))),
            ("POST", "/click/outline", _taking(Prompt, lambda ask: _json(self._clicks.outline(ask)))),
            ("POST", "/spot", _taking(_Image, self._spot)),
            ("POST", "/job", self._changing(_Job, self._start_job)),
            ("POST", "/cancel", self._changing(_Tab, lambda _: self._job_thread.submit(self._jobs.cancel).result())),
        ]
        for method, path, endpoint in routes:
            router.add_api_route(path, endpoint, methods=[method])
        return router

    def _changing(self, form: type[R], change: Callable[[Any], object]) -> Endpoint:
        """An endpoint that makes a change, and answers with the new state."""

        def changed(ask: Any) -> Response:
            change(ask)
            return self._state(ask)

        return _taking(form, changed)

    def _state(self, ask: _Tab | Act, **more: object) -> Response:
        return _json(
            {
                **self._actions.state(ask.image, ask.tab),
                "hasStart": self._has_start,
                "click": self._clicks.state(),
                **self._jobs.state(),
                **more,
            }
        )

    def _images(self, _: _Image) -> Response:
        gallery = self._gallery
        gallery.look_again()
        images = [{"key": key, "name": gallery.name(key)} for key in gallery.sources]
        return _json({"folder": str(gallery.folder), "images": images})

    def _image(self, ask: _Image) -> Response:
        content = self._gallery.fingerprint(ask.image)
        size, bands = self._gallery.size(ask.image), self._gallery.traits.bands
        self._gallery.pixels(ask.image, size.whole.centre(1))  # Checks the bands.
        return _json(
            {
                **size._asdict(),
                "content": content.pixels or content.files,
                "tiles": [piece.window for piece in self._features.pieces(ask.image)],
                "thumbnail": self._renderer.thumbnail_window(ask.image),
                "bands": [] if bands.is_photo else self._gallery.band_names(ask.image),
                "shown": self._renderer.usual_bands(),
            }
        )

    def _square(self, ask: _ImageSquare) -> Response:
        return Response(self._renderer.square(ask, ask.display), media_type="image/png")

    def _thumbnail(self, ask: _Image) -> Response:
        return Response(self._renderer.thumbnail(ask.image), media_type="image/jpeg")

    def _overlay(self, ask: _Tile) -> Response:
        pieces = self._features.pieces(ask.image)
        if ask.tile >= len(pieces):
            raise MaskwrightError("That tile lies outside the image.")
        planes = self._model_thread.submit(self._model.overlay, pieces[ask.tile]).result()
        return _raster(np.zeros((3, 0, 0), np.uint8) if planes is None else planes[:, :: ask.step, :: ask.step])

    def _prediction(self, key: str, window: Window) -> list[Patch]:
        return self._model_thread.submit(self._model.prediction, key, window).result()

    def _labels(self, _: _Image) -> Response:
        with tempfile.TemporaryDirectory() as folder:
            self._actions.export(Path(folder))
            return _zipped(Path(folder))

    def _spot(self, _: _Image) -> Response:
        return _json(self._model_thread.submit(self._model.next_spot).result()._asdict())

    def _start_job(self, ask: _Job) -> None:
        if not self._store.painted():
            raise MaskwrightError("Paint a stroke of two classes first.")
        self._job_thread.submit(self._jobs.start, ask.task, ask.seconds).result()

    def _result(self) -> Result:
        result = self._jobs.latest()
        if result is None:
            raise MaskwrightError("Train a model first.")
        return result

    def _report(self, _: _Image) -> Response:
        return FileResponse(self._result().run.report, headers={"Content-Security-Policy": _REPORT_POLICY})

    def _onnx(self, _: _Image) -> Response:
        if not self._result().onnx.is_file():
            raise MaskwrightError("Export the ONNX file first.")
        return FileResponse(self._result().onnx, media_type=_BYTES)

    def _masks(self, _: _Image) -> Response:
        with tempfile.TemporaryDirectory() as folder:
            self._jobs.export_masks(self._result(), Path(folder))
            return _zipped(Path(folder))


def _taking(form: type[R], answer: Callable[[R], Response]) -> Endpoint:
    """An endpoint that validates the request as a `form`, and runs `answer` on a worker thread."""

    async def endpoint(request: Request) -> Response:
        query = unquote_to_bytes(_TOKEN_FIELD.sub(b"", request.scope["query_string"]))
        content = await request.body() if request.method == "POST" else query
        return await run_in_threadpool(answer, form.model_validate_json(content or "{}"))

    return endpoint


def _json(content: object) -> Response:
    """Unlike JSONResponse, this escapes a file name that is not Unicode."""
    return Response(json.dumps(content), media_type="application/json")


def _raster(values: np.ndarray) -> Response:
    height, width = values.shape[-2:]
    return Response(values.tobytes(), headers={"Raster-Size": f"{height} {width}"}, media_type=_BYTES)


def _zipped(folder: Path) -> Response:
    stream = tempfile.TemporaryFile()  # noqa: SIM115
    with zipfile.ZipFile(stream, "w") as archive:
        for path in sorted(folder.rglob("[!.]*")):
            archive.write(path, path.relative_to(folder))
    headers = {"Content-Length": str(stream.tell())}
    return StreamingResponse(_chunks(stream), headers=headers, media_type="application/zip")


def _chunks(stream: IO[bytes]) -> Iterator[bytes]:
    with stream:
        stream.seek(0)
        while chunk := stream.read(_CHUNK_BYTES):
            yield chunk
