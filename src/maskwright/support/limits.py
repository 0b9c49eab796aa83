"""The server's limit on what an upload decodes to. Readers check it before they decode or resample anything."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from maskwright.errors import TooLarge

MAX_UPLOAD_PIXELS = 64_000_000
_BANDS_AT_MAX = 8
_is_upload = ContextVar("is_upload", default=False)


@contextmanager
def upload_limits() -> Iterator[None]:
    """For what this thread opens in the block."""
    token = _is_upload.set(True)
    try:
        yield
    finally:
        _is_upload.reset(token)


def is_upload() -> bool:
    return _is_upload.get()


def check_upload_size(path: Path, pixels: int, bands: int, unit: str = "pixels") -> None:
    max_values = _BANDS_AT_MAX * MAX_UPLOAD_PIXELS
    if is_upload() and (pixels > MAX_UPLOAD_PIXELS or pixels * bands > max_values):
        limit = f"{MAX_UPLOAD_PIXELS:,}, or {max_values:,} values in all bands"
        raise TooLarge(path, f"has {pixels:,} {unit}, and the limit is {limit}. Cut it, or use `maskwright predict`.")
