"""Compact forms of data: run lengths, bytes packed as text, and the checksum of a safetensors file."""

import base64
import json
import zlib
from mmap import mmap

import numpy as np

_KEY = "maskwright_crc32"
_LENGTH_BYTES = 8
"""The file starts with the length of its JSON header, and the tensors follow that."""


def _header_end(content: bytes | mmap) -> int:
    return _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES], "little")


def checksum_metadata(content: bytes | mmap) -> dict[str, str]:
    """The metadata to save these same tensors with."""
    return {_KEY: str(zlib.crc32(memoryview(content)[_header_end(content) :]))}


def has_sound_tensors(content: bytes | mmap) -> bool:
    """True too for a file without a checksum. Raises ValueError if it has no header."""
    metadata = json.loads(content[_LENGTH_BYTES : _header_end(content)]).get("__metadata__") or {}
    return _KEY not in metadata or metadata[_KEY] == checksum_metadata(content)[_KEY]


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


def runs(*arrays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Starts and lengths of the stretches over which all of these flat, non-empty arrays are constant."""
    size = arrays[0].size
    change = np.empty(size + 1, dtype=bool)
    change[0] = change[size] = True
    inner = change[1:size]
    np.not_equal(arrays[0][1:], arrays[0][:-1], out=inner)
    for array in arrays[1:]:
        inner |= array[1:] != array[:-1]
    edges = change.nonzero()[0]
    return edges[:-1], edges[1:] - edges[:-1]


def histogram(array: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sorted distinct values of an integer array, and their int64 counts."""
    flat = array.ravel()
    if not flat.size:
        return np.zeros(0, np.int64), np.zeros(0, np.int64)
    starts, lengths = runs(flat)
    values, counts = totals(flat[starts], lengths)
    return values, counts


def totals(values: np.ndarray, counts: np.ndarray, *more: np.ndarray) -> list[np.ndarray]:
    """int64: the sorted distinct values, and the sum of each one's `counts`, which are above 0, and of any `more`."""
    if values.dtype == np.uint8:
        distinct, places = np.arange(256), values.astype(np.intp)
    else:
        distinct, places = np.unique(values, return_inverse=True)
    sums = [np.bincount(places, weights, len(distinct)) for weights in (counts, *more)]
    present = sums[0] > 0
    return [column[present].astype(np.int64) for column in (distinct, *sums)]
