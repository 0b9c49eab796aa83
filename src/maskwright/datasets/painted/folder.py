"""The files of a painting. Each is replaced whole or not at all, and no stroke is ever removed."""

import os
from pathlib import Path

from maskwright.errors import FileError
from maskwright.schema.painting import Painting
from maskwright.support.shell import command_line


class PaintFolder:
    def __init__(self, folder: Path) -> None:
        self.folder = Path(os.path.abspath(folder))
        self.painting = self.folder / "painting.json"
        self.strokes = self.folder / "strokes"
        self.fingerprints = self.folder / "fingerprints"
        self.runs = self.folder / "runs"

    def exists(self) -> bool:
        return self.painting.is_file() and self.strokes.is_dir()

    def images(self, painting: Painting) -> Path:
        found = Path(os.path.normpath(self.folder.resolve() / painting.images))
        if not found.is_dir():
            remedy = f"If they have moved, run: {command_line('paint', 'IMAGES', out=self.folder)}"
            raise FileError(self.painting, f"is of the images in {found}, which is not there. {remedy}")
        return found

    def stroke_file(self, number: int) -> Path:
        return self.strokes / f"{number:06}.json"

    def fingerprint_file(self, number: int) -> Path:
        """Of the image of that stroke. It holds for that name's later strokes too, until there is another."""
        return self.fingerprints / f"{number:06}.json"


def numbered_files(folder: Path) -> dict[int, Path]:
    """In the order of their numbers."""
    return dict(sorted((int(path.stem), path) for path in folder.glob("*.json") if path.stem.isdecimal()))
