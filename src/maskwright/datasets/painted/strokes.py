"""Reading a painting's strokes, and putting each on the image that it was painted on, whatever that is called now."""

from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from maskwright.datasets.painted.fingerprints import ImageFinder, is_in
from maskwright.datasets.painted.folder import PaintFolder, numbered_files
from maskwright.errors import FileError, NewerFormat
from maskwright.schema.painting import Fingerprint, Stroke


@dataclass
class Strokes:
    stored: dict[int, Stroke] = field(default_factory=dict)
    """By their numbers, in the order in which they were painted."""
    images: dict[int, str] = field(default_factory=dict)
    """The image that each lies on now. A stroke whose image was replaced has none."""
    fingerprints: dict[str, Fingerprint] = field(default_factory=dict)
    """The latest under each name."""
    painted_on: dict[int, Fingerprint] = field(default_factory=dict)
    """Of each stroke that has one."""
    warnings: dict[tuple[Path, str], None] = field(default_factory=dict)
    """Each once, with its file."""

    def warn(self, path: Path, text: str) -> None:
        self.warnings[path, text] = None


def read_strokes(folder: PaintFolder, images: Path) -> Strokes:
    found, finder = Strokes(), ImageFinder(images)
    stroke_files, fingerprint_files = numbered_files(folder.strokes), numbered_files(folder.fingerprints)

    @cache
    def name_now(painted: Fingerprint, band_files: tuple[str, ...]) -> str | None:
        files = [images / name for name in band_files or [painted.image]]
        if is_in(files, painted):
            return painted.image
        other = None if band_files else finder.name_of(painted)
        if other:
            found.warn(images / other, f"This image was painted on as {painted.image}. Its strokes follow it.")
        return other or (None if all(map(Path.exists, files)) else painted.image)

    for number in sorted(stroke_files | fingerprint_files):
        stroke = _load_stroke(stroke_files[number], found) if number in stroke_files else None
        if number in fingerprint_files and (painted := _load_fingerprint(fingerprint_files[number], found)):
            found.fingerprints[painted.image] = painted
        elif number in fingerprint_files and stroke:  # The one before the damaged one is of another image.
            found.fingerprints.pop(stroke.image, None)
        if stroke is None:
            continue
        found.stored[number] = stroke
        painted = found.fingerprints.get(stroke.image)
        name = name_now(painted, tuple(stroke.bands.values())) if painted else stroke.image
        if painted:
            found.painted_on[number] = painted
        if name:
            found.images[number] = name
        elif not stroke.undone:
            text = "This file was replaced after it was painted on. The earlier strokes are set aside until the earlier file is back."
            found.warn(images / stroke.image, text)
    return found


def _load_fingerprint(path: Path, found: Strokes) -> Fingerprint | None:
    try:
        return Fingerprint.load(path)
    except NewerFormat:
        raise
    except FileError as error:
        found.warn(path, f"Until this file is restored, strokes are not checked against their image: it {error.cause}")
        return None


def _load_stroke(path: Path, found: Strokes) -> Stroke | None:
    try:
        stroke = Stroke.load(path)
        for patch in stroke.patches:
            patch.unpacked()
    except NewerFormat:
        raise
    except (FileError, ValueError) as error:
        cause = f"it {error.cause}" if isinstance(error, FileError) else f"its {error}."
        found.warn(path, f"This stroke is left out: {cause} Or delete the file, and paint the stroke again.")
        return None
    return stroke
