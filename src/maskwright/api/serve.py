"""`serve`: a model behind HTTP."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from maskwright.api.devices import model_device
from maskwright.apps.serve.answers import Answerer
from maskwright.apps.serve.app import make_app
from maskwright.apps.serve.gate import is_loopback
from maskwright.apps.web import http_server, listen
from maskwright.errors import MaskwrightError
from maskwright.inference.model import ModelOptions, open_model, say_device
from maskwright.inference.postprocessing import PostProcessing
from maskwright.schema.plan import PredictionPrecision
from maskwright.support.console import say
from maskwright.support.files import PathLike
from maskwright.support.signals import handling, stop_now

if TYPE_CHECKING:
    from torch import nn

TOKEN = "MASKWRIGHT_TOKEN"
_MIN_TOKEN = 16
_MAX_CONNECTIONS = 512


def serve(
    run: PathLike,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    threshold: float | None = None,
    min_size: int | None = None,
    mpp: float | None = None,
    tta: bool = False,
    device: str = "auto",
    precision: PredictionPrecision = "auto",
    module: "nn.Module | None" = None,
) -> None:
    """Answer `POST /predict` until Ctrl+C or SIGTERM. The options are those of `predict`.

    Beyond loopback, the environment variable MASKWRIGHT_TOKEN must hold a token. `port` 0 takes any that is free.
    """

    model_options = ModelOptions(precision, tta, module, PostProcessing(threshold, min_size), mpp)
    token = os.environ.get(TOKEN) or None
    is_sound = token is not None and len(token) >= _MIN_TOKEN and token.isascii() and " " not in token
    if not is_sound and (token or not is_loopback(host)):
        raise MaskwrightError(
            f"Beyond loopback the server needs a token. Set {TOKEN} to at least {_MIN_TOKEN} random letters and digits."
        )
    with handling(stop_now), model_device(Path(run), device, shares_work=False) as local_device:
        predictor = open_model(Path(run), local_device, model_options).predictor
        say_device(predictor, local_device)
        server = http_server(make_app(Answerer(predictor), token), _MAX_CONNECTIONS)
        with listen(host, port) as listener:
            address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/"
            say(f"Serving at {address} until Ctrl+C. Open it to try an image.")
            server.run([listener])
