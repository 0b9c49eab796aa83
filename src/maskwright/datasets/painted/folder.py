"""The files of a painting. Each is replaced whole or not at all, and no stroke is ever removed."""

import os
from pathlib import Path

from maskwright.errors import FileError
from maskwright.schema.painting import Painting, Stroke
from maskwright.support.shell import command_line


class PaintFolder:
    def __init__(self, folder: Path) -> None:
        self.folder = Path(os.path.abspath(folder))
        self.painting = self.folder / "painting.json"
        self.strokes = self.folder / "strokes"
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

    def read_strokes(self) -> dict[int, Stroke]:
        """By their numbers, in the order in which they were painted."""
        numbers = sorted(int(path.stem) for path in self.strokes.glob("*.json") if path.stem.isdecimal())
        return {number: Stroke.load(self.stroke_file(number)) for number in numbers}
