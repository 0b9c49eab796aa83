"""A checksum of a safetensors file's tensors, in its own metadata. The format has none."""

import json
import zlib

_KEY = "maskwright_crc32"
_LENGTH_BYTES = 8
"""The file starts with the length of its JSON header, and the tensors follow that."""


def _header_end(content: bytes) -> int:
    return _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES], "little")


def checksum_metadata(content: bytes) -> dict[str, str]:
    """The metadata to save these same tensors with."""
    return {_KEY: str(zlib.crc32(memoryview(content)[_header_end(content) :]))}


def has_sound_tensors(content: bytes) -> bool:
    """True too for a file without a checksum. Raises ValueError if it has no header."""
    metadata = json.loads(content[_LENGTH_BYTES : _header_end(content)]).get("__metadata__") or {}
    return _KEY not in metadata or metadata[_KEY] == checksum_metadata(content)[_KEY]
