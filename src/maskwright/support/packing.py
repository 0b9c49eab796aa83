"""Bytes as short text for a JSON file, through zlib and base64."""

import base64
import zlib


def pack(content: bytes) -> str:
    return base64.b64encode(zlib.compress(content)).decode()


def unpack(packed: str, size: int) -> bytes:
    """The `size` bytes that were packed, and never more. ValueError if there are fewer, or the text is damaged."""
    try:
        content = zlib.decompressobj().decompress(base64.b64decode(packed), size)
    except (zlib.error, ValueError) as error:
        raise ValueError(f"packed values are damaged ({error})") from None
    if len(content) < size:
        raise ValueError("packed values are damaged (they are cut short)")
    return content
