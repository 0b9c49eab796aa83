"""The routes of `serve`."""

import asyncio
import json
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http import HTTPStatus
from importlib import resources
from pathlib import PurePosixPath
from typing import Annotated, Any
from urllib.parse import quote

import jinja2
from fastapi import Depends, FastAPI, HTTPException, Query, Request, Response, UploadFile
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi.security import HTTPBearer
from pydantic import BaseModel, Field

from maskwright.apps.serve.answers import Answerer, Figures, Kind
from maskwright.apps.serve.gate import MAX_UPLOAD_BYTES, MAX_WAITING, add_gate
from maskwright.apps.web import error_response
from maskwright.errors import FileError, MaskwrightError, TooLarge, some
from maskwright.inference.postprocessing import PostProcessing
from maskwright.schema.classes import Class, Value
from maskwright.schema.spec import Bands
from maskwright.schema.volume import parse_spacing
from maskwright.support.files import stem_of
from maskwright.support.memory import MAX_UPLOAD_PIXELS

_AT_ONCE = 3
"""Images that are open: one at the model, one being decoded and one being encoded."""
_SIDE = r"([1-9][0-9]{0,8}(\.[0-9]{1,9})?|0\.[0-9]{0,8}[1-9][0-9]{0,8})"
_OF_UPLOAD = {"multipart/form-data": {"encoding": {"image": {"contentType": "image/png, image/jpeg, image/tiff"}}}}
_OPTIONS = ("output", "threshold", "min_size", "spacing")
_MAX_NAME = 200
_BYTES = "application/octet-stream"
_KINDS = {
    ".png": "image/png",
    ".tif": "image/tiff",
    ".jpg": "image/jpeg",
    ".geojson": "application/geo+json",
    ".zip": "application/zip",
}


class Fault(BaseModel):
    detail: str = Field(description="The cause, and what to do.")


class Health(BaseModel):
    status: str


class Limits(BaseModel):
    upload_bytes: int = MAX_UPLOAD_BYTES
    pixels: int = MAX_UPLOAD_PIXELS
    queue: int = MAX_WAITING


class About(BaseModel):
    classes: list[Class]
    void: Value = Field(description="What a mask contains where the image has no data.")
    bands: Bands
    volumes: bool
    overlapping: bool = Field(description="Whether classes overlap. Masks then come as a zip, with one for each class.")
    threshold: float | None
    thresholds: list[float] | None = Field(description="Where classes overlap: the threshold that holds for each.")
    min_size: int
    limits: Limits


def _faults(**by_name: str) -> dict[int | str, dict[str, Any]]:
    return {HTTPStatus[name].value: {"model": Fault, "description": text} for name, text in by_name.items()}


_OF_PREDICT = {
    200: {
        "model": Figures,
        "description": "The file, or the figures.",
        "content": {kind: {} for kind in (*_KINDS.values(), _BYTES)},
    }
} | _faults(
    BAD_REQUEST="The body is no form.",
    REQUEST_TIMEOUT="The upload stalled.",
    REQUEST_ENTITY_TOO_LARGE="The upload or the image is past a limit.",
    UNPROCESSABLE_ENTITY="The image or an option cannot be used.",
    SERVICE_UNAVAILABLE="The queue is full.",
)


def make_app(answerer: Answerer, token: str | None) -> FastAPI:
    faults = (
        _faults(UNAUTHORIZED="The token is wrong.")
        if token
        else _faults(FORBIDDEN="The host is not loopback, or the request comes from another site.")
    )
    app = FastAPI(title="Maskwright", version="1", docs_url=None, redoc_url=None, responses=faults)
    add_gate(app, token)
    guarded = [Depends(HTTPBearer())] if token else []  # For the description. The gate checks the token.
    workers, config, usual = ThreadPoolExecutor(_AT_ONCE), answerer.config, answerer.postprocessing
    sides = f"{_SIDE}(,{_SIDE}){{2}}" if config.model.volume else f"{_SIDE}(,{_SIDE})?"

    @app.exception_handler(RequestValidationError)
    async def explain(_: Request, error: RequestValidationError) -> Response:
        causes = some(f"{fault['loc'][-1]}: {fault['msg']}" for fault in error.errors())
        return error_response(HTTPStatus.UNPROCESSABLE_ENTITY, f"{causes}. See /docs.")

    @app.get("/health")
    async def health() -> Health:
        """The model is loaded, and the server answers."""
        return Health(status="ok")

    @app.get("/model", dependencies=guarded)
    async def model() -> About:
        """The model's classes and bands, and the server's settings."""
        return About(
            classes=list(config.classes.items),
            void=(config.classes.binary(0) if config.classes.overlap else config.classes).void,
            overlapping=config.classes.overlap,
            thresholds=usual.thresholds(config),
            bands=config.bands,
            volumes=config.model.volume is not None,
            threshold=usual.settings(config).threshold,
            min_size=usual.settings(config).min_size,
            limits=Limits(),
        )

    @app.post(
        "/predict",
        dependencies=guarded,
        response_class=JSONResponse,
        responses=_OF_PREDICT,
        openapi_extra={"requestBody": {"content": _OF_UPLOAD}},
    )
    async def predict(
        request: Request,
        image: UploadFile,
        output: Annotated[
            Kind | None, Query(description="The default is mask, or json with `Accept: application/json`.")
        ] = None,
        threshold: Annotated[
            float | None, Query(ge=0, le=1, description="How sure a pixel must be to leave the background.")
        ] = None,
        min_size: Annotated[
            int | None, Query(ge=0, le=MAX_UPLOAD_PIXELS, description="The fewest pixels in a region.")
        ] = None,
        spacing: Annotated[
            str,
            Query(
                max_length=100,
                pattern=f"^({sides})?$",
                description="A pixel's size or its height and width; or a voxel's Z,Y,X.",
            ),
        ] = "",
    ) -> Response:
        """The file that `maskwright predict` would write for the multipart field `image`, or its areas, objects and verdict."""
        in_form = (await request.form()).keys() & set(_OPTIONS)
        if in_form:
            raise HTTPException(
                HTTPStatus.UNPROCESSABLE_ENTITY, f"Put {some(sorted(in_form))} in the address, after a `?`."
            )
        unknown = request.query_params.keys() - set(_OPTIONS)
        if unknown:
            raise HTTPException(
                HTTPStatus.UNPROCESSABLE_ENTITY,
                f"{some(sorted(unknown))} is no option. Choose from {', '.join(_OPTIONS)}.",
            )
        name = image.filename or "image"
        kind: Kind = output or ("json" if request.headers.get("accept") == "application/json" else "mask")
        try:
            postprocessing = PostProcessing(
                usual.threshold if threshold is None else threshold, usual.min_size if min_size is None else min_size
            )
            with _watching(request) as client_left:
                voxel = parse_spacing(spacing or None)
                work = workers.submit(answerer.answer, image.file, name, kind, postprocessing, voxel, client_left)
                answer = await asyncio.wrap_future(work)
        except MaskwrightError as error:
            status = (
                HTTPStatus.REQUEST_ENTITY_TOO_LARGE if isinstance(error, TooLarge) else HTTPStatus.UNPROCESSABLE_ENTITY
            )
            detail = f"{error.path} {error.cause}" if isinstance(error, FileError) else str(error)
            return error_response(status, detail)
        if isinstance(answer, Figures):
            return JSONResponse(answer.model_dump(by_alias=True))
        stem = quote(stem_of(PurePosixPath(name[-_MAX_NAME:])) or "image", safe="", errors="replace")
        headers = {"Content-Disposition": f"attachment; filename*=UTF-8''{stem}{answer.suffix}"}
        if answer.warnings:
            headers["Maskwright-Warnings"] = json.dumps(answer.warnings)
        return Response(
            answer.content, headers=headers, media_type=_KINDS.get(answer.suffix.removeprefix(".ome"), _BYTES)
        )

    @app.get("/", include_in_schema=False)
    @app.get("/docs", include_in_schema=False)
    async def docs() -> HTMLResponse:
        template = jinja2.Template((resources.files(__package__) / "docs.html").read_text("utf-8"), autoescape=True)
        return HTMLResponse(
            template.render(
                api=app.openapi(), has_token=bool(token), classes=config.classes.names, overlap=config.classes.overlap
            )
        )

    return app


@contextmanager
def _watching(request: Request) -> Iterator[threading.Event]:
    """Yield an event that is set if the client leaves. After the body, that is the only message that can come."""
    client_left = threading.Event()
    watch = asyncio.ensure_future(request.receive())
    watch.add_done_callback(lambda _: client_left.set())
    try:
        yield client_left
    finally:
        watch.cancel()
