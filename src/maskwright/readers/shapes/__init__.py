"""Labels that are drawn shapes. Each format has a file here."""

from maskwright.readers.shapes.drawings import Drawings
from maskwright.readers.shapes.finding import read_drawings

__all__ = ["Drawings", "read_drawings"]
