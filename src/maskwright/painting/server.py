"""HTTP on loopback, for one page alone. Other sites that the browser has open, and the machine's other users, are refused."""

import hmac
import json
import re
import secrets
import shutil
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO
from typing import IO, Any, NamedTuple
from urllib.parse import parse_qs, unquote_to_bytes

from pydantic import ValidationError

from maskwright.errors import MaskwrightError
from maskwright.schema.record import explain
from maskwright.support.console import say
from maskwright.support.sockets import listen

LOOPBACK = "127.0.0.1"
_MOST_BODY_BYTES = 1 << 20
_MOST_CONNECTIONS = 64
_MOST_REQUESTS_A_SECOND = 1000
_IDLE_SECONDS = 60
_TOKEN_FIELD = re.compile(r"(^|&)token=\w*&?")
_OPEN_THE_ADDRESS = "Open the address that `maskwright paint` has printed, with its token."
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class Reply(NamedTuple):
    content: bytes | IO[bytes]
    kind: str
    headers: Mapping[str, str] = {}
    status: HTTPStatus = HTTPStatus.OK

    @classmethod
    def json(cls, content: object, status: HTTPStatus = HTTPStatus.OK) -> "Reply":
        return cls(json.dumps(content).encode(), "application/json", status=status)


Route = Callable[[bytes], Reply]
"""It is given a POST's body or a GET's query, both of which are JSON."""


class _Refused(Exception):
    """With a status and a message."""


class Server(ThreadingHTTPServer):
    def __init__(self, port: int, routes: Mapping[str, Route]) -> None:
        """A route is named as in `GET /state`."""
        super().__init__((LOOPBACK, port), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket = listen(LOOPBACK, port)
        self.routes = routes
        self.port = self.socket.getsockname()[1]
        self.token = secrets.token_hex(24)
        """New at each start, since a page that is left open sends its cookie to whoever takes the port next."""
        self.cookie = f"maskwright-{self.port}"
        self.address = f"http://{LOOPBACK}:{self.port}/?token={self.token}"
        self.hosts = {f"{name}:{self.port}" for name in (LOOPBACK, "localhost")}
        self._connections = threading.BoundedSemaphore(_MOST_CONNECTIONS)
        self._second, self._requests = 0, 0

    def verify_request(self, *_: Any) -> bool:
        return self._connections.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            with suppress(ConnectionError):
                super().finish_request(request, client_address)
        finally:
            self._connections.release()

    def is_overrun(self) -> bool:
        second = int(time.monotonic())
        self._second, self._requests = second, self._requests + 1 if second == self._second else 1
        return self._requests > _MOST_REQUESTS_A_SECOND


class _Handler(BaseHTTPRequestHandler):
    server: Server
    protocol_version = "HTTP/1.1"
    timeout = _IDLE_SECONDS
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        self._send(self._answer())

    do_POST = do_GET

    def log_message(self, *_: Any) -> None:
        pass

    def _answer(self) -> Reply:
        try:
            return self._route()
        except _Refused as refusal:
            self.close_connection = True
            status, message = refusal.args
        except ValidationError as error:
            status, message = HTTPStatus.BAD_REQUEST, f"That is not possible: {explain(error)}."
        except MaskwrightError as error:
            status, message = HTTPStatus.BAD_REQUEST, str(error)
        except OSError as error:
            status, message = HTTPStatus.INSUFFICIENT_STORAGE, f"{error}. Check the free space and the permissions."
        except Exception as error:
            say(traceback.format_exc())
            status, message = HTTPStatus.INTERNAL_SERVER_ERROR, f"This is a fault in Maskwright: {error!r}"
        return Reply.json({"error": message}, status)

    def _route(self) -> Reply:
        host, origin = self.headers.get("Host"), self.headers.get("Origin")
        is_from_elsewhere = origin != f"http://{host}" and (origin is not None or self.command == "POST")
        path, _, query = self.path.partition("?")
        is_embedded = self.headers.get("Sec-Fetch-Site") in ("cross-site", "same-site") and path != "/"
        if host not in self.server.hosts or is_from_elsewhere or is_embedded:
            raise _Refused(HTTPStatus.FORBIDDEN, _OPEN_THE_ADDRESS)
        if not self._has_token(query):
            raise _Refused(HTTPStatus.UNAUTHORIZED, _OPEN_THE_ADDRESS)
        if self.server.is_overrun():
            raise _Refused(HTTPStatus.TOO_MANY_REQUESTS, "There are too many requests. Try again in a second.")
        route = self.server.routes.get(f"{self.command} {path}")
        if route is None:
            raise _Refused(HTTPStatus.NOT_FOUND, "There is no such page.")
        reply = route(self._body() if self.command == "POST" else unquote_to_bytes(_TOKEN_FIELD.sub("", query)))
        if path == "/":
            return reply._replace(
                headers={"Set-Cookie": f"{self.server.cookie}={self.server.token}; HttpOnly; SameSite=Lax"}
            )
        return reply

    def _has_token(self, query: str) -> bool:
        """In the printed address, or in the cookie that opening it has set."""
        cookies = (cookie.strip().partition("=") for cookie in self.headers.get("Cookie", "").split(";"))
        given = [
            *parse_qs(query).get("token", ()),
            *(value for name, _, value in cookies if name == self.server.cookie),
        ]
        return any(hmac.compare_digest(token.encode(), self.server.token.encode()) for token in given)

    def _body(self) -> bytes:
        length = self.headers.get("Content-Length", "")
        if not length.isdecimal() or len(length) > len(str(_MOST_BODY_BYTES)) or int(length) > _MOST_BODY_BYTES:
            raise _Refused(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"A request may have {_MOST_BODY_BYTES:,} bytes.")
        return self.rfile.read(int(length))

    def _send(self, reply: Reply) -> None:
        with BytesIO(reply.content) if isinstance(reply.content, bytes) else reply.content as stream:
            length = stream.seek(0, 2)
            stream.seek(0)
            self.send_response(reply.status)
            headers = {**_HEADERS, "Content-Type": reply.kind, "Content-Length": str(length), **reply.headers}
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            shutil.copyfileobj(stream, self.wfile)
