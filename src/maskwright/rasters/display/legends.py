"""A legend in the corner of an image."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

_LEAST_TEXT = 10
"""In pixels."""
_LINES_PER_SIDE = 40
_LINE_SPACING = 1.4
_MOST_CHARACTERS = 28
_MAX_FRACTION = 0.45
"""Of the image's height, and of its width."""


def with_legend(rgb: np.ndarray, entries: Sequence[tuple[str, Sequence[int]]]) -> np.ndarray:
    """Names and colours, as many of the first as fit. The image keeps its size, so a tiny one gets none."""
    height, width, _ = rgb.shape
    size = max(_LEAST_TEXT, min(height, width) // _LINES_PER_SIDE)
    font, line = ImageFont.load_default(size), round(_LINE_SPACING * size)
    margin, room = size // 2, int(_MAX_FRACTION * height) // line
    if len(entries) > room > 1:
        entries = [*entries[: room - 1], (f"and {len(entries) - room + 1} more", (255, 255, 255))]
    texts = [" ".join(name.split())[:_MOST_CHARACTERS] for name, _ in entries]
    box_width = 2 * margin + line + max(map(font.getlength, texts), default=0)
    if not 0 < len(entries) <= room or box_width > 2 * _MAX_FRACTION * width:
        return rgb

    image = Image.fromarray(rgb)
    draw = ImageDraw.Draw(image)
    top = height - len(entries) * line - margin
    draw.rectangle((0, top - margin, box_width, height), fill="white")
    for text, (_, color) in zip(texts, entries, strict=True):
        draw.rectangle((margin, top + 1, margin + size, top + size + 1), fill=tuple(color[:3]))
        draw.text((margin + line, top), text, fill="black", font=font)
        top += line
    return np.asarray(image)
