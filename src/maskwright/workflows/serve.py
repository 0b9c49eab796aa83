"""`serve`: load the model, listen, and answer until a signal comes."""

import os
from pathlib import Path

from maskwright import kit
from maskwright.errors import MaskwrightError
from maskwright.prediction.loading import ModelOptions, open_model, say_device
from maskwright.serving.answers import Answerer
from maskwright.serving.app import make_app
from maskwright.serving.gate import is_loopback
from maskwright.support.console import say
from maskwright.support.signals import handling, stop_now
from maskwright.support.web import http_server, listen

TOKEN = "MASKWRIGHT_TOKEN"
_LEAST_TOKEN = 16
_MOST_CONNECTIONS = 512


def serve_model(run: Path, host: str, port: int, options: ModelOptions, device: str) -> None:
    token = os.environ.get(TOKEN) or None
    is_sound = token is not None and len(token) >= _LEAST_TOKEN and token.isascii() and " " not in token
    if not is_sound and (token or not is_loopback(host)):
        raise MaskwrightError(
            f"Beyond loopback the server needs a token. Set {TOKEN} to at least {_LEAST_TOKEN} random letters and digits."
        )
    with handling(stop_now), kit.process_group(device) as local_device:
        predictor = open_model(run, local_device, options).predictor
        say_device(predictor, local_device)
        server = http_server(make_app(Answerer(predictor), token), _MOST_CONNECTIONS)
        with listen(host, port) as listener:
            address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/"
            say(f"Serving at {address} until Ctrl+C. Next: open {address}docs")
            server.run([listener])
