"""Listening on a port."""

import socket

from maskwright.errors import MaskwrightError


def listen(host: str, port: int) -> socket.socket:
    """Unlike `http.server`, `create_server` leaves SO_REUSEADDR off on Windows, where it lets two programs bind one port."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise MaskwrightError(f"Cannot listen on {host} at port {port} ({error}). Choose another --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
