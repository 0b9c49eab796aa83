"""The mark of masks that a model made. A PNG or TIFF names it as its software, so a copy keeps it and an edit drops it."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from PIL.PngImagePlugin import PngInfo

from maskwright.io.ledger import Ledger
from maskwright.schema.classes import MODEL_MADE
from maskwright.schema.sample import Label

CORRECTED = f"{MODEL_MADE}, and corrected"
_HEADER_BYTES = 4096


def png_info(mark: str) -> PngInfo:
    info = PngInfo()
    if mark:
        info.add_text("Software", mark)
    return info


def _stored_mark(path: Path) -> str:
    header, suffix = b"", path.suffix.lower()
    with suppress(Exception):  # The scan names a damaged file and the cause.
        if suffix in (".png", ".nrrd"):
            with path.open("rb", buffering=0) as stream:
                header = stream.read(_HEADER_BYTES)
        elif suffix in (".tif", ".tiff"):
            from tifffile import TiffFile

            with TiffFile(path) as tiff:
                header = tiff.pages.first.software.encode()
    return next((mark for mark in (CORRECTED, MODEL_MADE) if mark.encode() in header), "")


class MarkReader:
    """Where `predict` wrote a mask, its ledger decides, whatever the format."""

    def __init__(self) -> None:
        self._ledgers: dict[Path, Ledger | None] = {}

    def marked(self, label: Label) -> Label:
        marks = set(map(self._mark, label.files))
        return replace(label, is_model_made=True, is_corrected=marks != {MODEL_MADE}) if any(marks) else label

    def _mark(self, path: Path) -> str:
        ledger = self._ledger(path.parent)
        if ledger and ledger.lists(path):
            return MODEL_MADE if ledger.origins(path) else ""
        return _stored_mark(path)

    def _ledger(self, folder: Path) -> Ledger | None:
        """That in the folder, or in the nearest one above it."""
        if folder not in self._ledgers:
            above = None if folder == folder.parent else self._ledger(folder.parent)
            self._ledgers[folder] = Ledger(folder) if Ledger.is_in(folder) else above
        return self._ledgers[folder]
