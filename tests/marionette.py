"""A stock Firefox behind the few methods of Playwright's page that the tests use. Playwright drives only its own build."""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager

FIREFOX = shutil.which("firefox-esr") or shutil.which("firefox")
_PATIENCE_SECONDS = 90
_SETTINGS = {"marionette.port": 0, "network.dns.disabled": "true", "network.proxy.type": 0}
"""Any free port, and no way to reach the services that Firefox calls by itself."""


def _wait_until(is_so):
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not is_so():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class Page:
    """Marionette's messages are JSON, after their length and a colon."""

    def __init__(self, stream):
        self._stream = stream
        self._receive()
        self._send("NewSession")

    def _receive(self):
        length = b"".join(iter(lambda: self._stream.read(1) or b":", b":"))
        return json.loads(self._stream.read(int(length)))

    def _send(self, command, **parameters):
        message = json.dumps([0, 1, f"WebDriver:{command}", parameters]).encode()
        self._stream.write(b"%d:%s" % (len(message), message))
        self._stream.flush()
        *_, error, result = self._receive()
        assert not error, error
        return (result or {}).get("value")

    def goto(self, address):
        self._send("Navigate", url=address)

    def reload(self):
        self._send("Refresh")

    def evaluate(self, function, argument=None):
        return self._send("ExecuteScript", script=f"return ({function})(arguments[0])", args=[argument])

    def wait_for_function(self, function, timeout=None):
        _wait_until(lambda: self.evaluate(function))

    def inner_text(self, selector):
        return self.evaluate("(selector) => document.querySelector(selector).innerText", selector)

    def drag(self, *places):
        first, *rest = ({"type": "pointerMove", "x": round(x), "y": round(y), "duration": 0} for x, y in places)
        actions = [first, {"type": "pointerDown", "button": 0}, *rest, {"type": "pointerUp", "button": 0}]
        self._send("PerformActions", actions=[{"type": "pointer", "id": "mouse", "actions": actions}])

    def click(self, selector):
        self.wait_for_function(f"() => document.querySelector({json.dumps(selector)}).matches(':enabled')")
        (found,) = self._send("FindElement", using="css selector", value=selector).values()
        self._send("ElementClick", id=found)

    def type(self, text):
        actions = [{"type": kind, "value": key} for key in text for kind in ("keyDown", "keyUp")]
        self._send("PerformActions", actions=[{"type": "key", "id": "keyboard", "actions": actions}])


@contextmanager
def firefox(profile):
    profile.mkdir()
    (profile / "user.js").write_text("".join(f'user_pref("{name}", {value});\n' for name, value in _SETTINGS.items()))
    port = profile / "MarionetteActivePort"
    command = [FIREFOX, "--headless", "--marionette", "--no-remote", "--profile", profile]
    with subprocess.Popen(command, env=os.environ | {"HOME": str(profile)}) as process:
        try:
            _wait_until(lambda: port.exists() and port.read_text())
            with socket.create_connection(("127.0.0.1", int(port.read_text())), _PATIENCE_SECONDS) as connection:
                yield Page(connection.makefile("rwb"))
        finally:
            process.terminate()
